"""The instruction sets that generated code may use, and how a processor says that it has them."""

from collections.abc import Iterable

# The words of an x86 processor's description, as a library numbers them: EAX to EDX of the CPUID leaves 1,
# 7, 7.1 and 0x80000001, then XCR0. On ARM they are Linux's two words of capabilities.
_ECX_1, _EBX_7, _ECX_7, _EDX_7, _EAX_7_1, _ECX_EXTENDED, _XCR0 = 2, 5, 6, 7, 8, 14, 16
_HWCAP, _HWCAP2 = 0, 1

#: By architecture and LLVM's name: the flag in /proc/cpuinfo, the word and the bit.
INSTRUCTION_SETS: dict[str, dict[str, tuple[str, int, int]]] = {
    "x86_64": {
        "sse3": ("pni", _ECX_1, 0),
        "ssse3": ("ssse3", _ECX_1, 9),
        "fma": ("fma", _ECX_1, 12),
        "sse4.1": ("sse4_1", _ECX_1, 19),
        "sse4.2": ("sse4_2", _ECX_1, 20),
        "movbe": ("movbe", _ECX_1, 22),
        "popcnt": ("popcnt", _ECX_1, 23),
        "avx": ("avx", _ECX_1, 28),
        "f16c": ("f16c", _ECX_1, 29),
        "bmi": ("bmi1", _EBX_7, 3),
        "avx2": ("avx2", _EBX_7, 5),
        "bmi2": ("bmi2", _EBX_7, 8),
        "avx512f": ("avx512f", _EBX_7, 16),
        "avx512dq": ("avx512dq", _EBX_7, 17),
        "avx512ifma": ("avx512ifma", _EBX_7, 21),
        "avx512cd": ("avx512cd", _EBX_7, 28),
        "avx512bw": ("avx512bw", _EBX_7, 30),
        "avx512vl": ("avx512vl", _EBX_7, 31),
        "avx512vbmi": ("avx512vbmi", _ECX_7, 1),
        "avx512vbmi2": ("avx512_vbmi2", _ECX_7, 6),
        "gfni": ("gfni", _ECX_7, 8),
        "avx512vnni": ("avx512_vnni", _ECX_7, 11),
        "avx512bitalg": ("avx512_bitalg", _ECX_7, 12),
        "avx512vpopcntdq": ("avx512_vpopcntdq", _ECX_7, 14),
        "avx512fp16": ("avx512_fp16", _EDX_7, 23),
        "avxvnni": ("avx_vnni", _EAX_7_1, 4),
        "avx512bf16": ("avx512_bf16", _EAX_7_1, 5),
        "lzcnt": ("abm", _ECX_EXTENDED, 5),
        "sse4a": ("sse4a", _ECX_EXTENDED, 6),
        "xop": ("xop", _ECX_EXTENDED, 11),
        "fma4": ("fma4", _ECX_EXTENDED, 16),
    },
    "aarch64": {
        "neon": ("asimd", _HWCAP, 1),
        "lse": ("atomics", _HWCAP, 8),
        "fullfp16": ("asimdhp", _HWCAP, 10),
        "rdm": ("asimdrdm", _HWCAP, 12),
        "sha3": ("sha3", _HWCAP, 17),
        "dotprod": ("asimddp", _HWCAP, 20),
        "sve": ("sve", _HWCAP, 22),
        "fp16fml": ("asimdfhm", _HWCAP, 23),
        "sve2": ("sve2", _HWCAP2, 1),
        "i8mm": ("i8mm", _HWCAP2, 13),
        "bf16": ("bf16", _HWCAP2, 14),
        "sme": ("sme", _HWCAP2, 23),
    },
    "armv7": {
        "neon": ("neon", _HWCAP, 12),
        "vfp4": ("vfpv4", _HWCAP, 16),
        "hwdiv-arm": ("idiva", _HWCAP, 17),
        "fullfp16": ("asimdhp", _HWCAP, 23),
        "dotprod": ("asimddp", _HWCAP, 24),
    },
    "wasm32": {},
}
#: Wider registers are of use only if the operating system saves them.
_SAVED = {"avx": (1, 2), "avx512f": (5, 6, 7)}


def required_bits(architecture: str, names: Iterable[str]) -> list[tuple[int, int]]:
    """The words and bits that a library tests before it runs these instruction sets."""
    bits = []
    for name in names:
        bits += [INSTRUCTION_SETS[architecture][name][1:], *((_XCR0, bit) for bit in _SAVED.get(name, ()))]
    return bits
