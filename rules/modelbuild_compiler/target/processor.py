"""The few facts about a machine's processor that schedule rules go by."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache

from modelbuild_compiler.target.llvm import enabled_features
from modelbuild_compiler.target.machine import Machine

#: In bytes.
CACHE_LINE = 64
#: How far ahead weights that are read once are fetched. A processor's own prefetching stops at each page.
STREAM_AHEAD = 4096


@dataclass(frozen=True)
class Processor:
    """`integer_dot` names the way that 8-bit products are summed: see `dot`."""

    vector_bytes: int
    registers: int
    cores: int
    integer_dot: str
    #: What one core can count on keeping in its second-level cache.
    cache_bytes: int
    #: Whether an instruction widens a vector of float16.
    converts_halves: bool = False
    #: Whether it multiplies and adds vectors of float16, twice as many at a time as of float32.
    multiplies_halves: bool = False
    #: Whether a multiplication can take an operand from one element of a register.
    by_element: bool = False
    #: Whether its fastest products of bytes are added in pairs in 16 bits, where they may saturate.
    sums_byte_pairs: bool = False
    #: Whether it adds as many vectors of floats as it multiplies, at the same time.
    adds_beside: bool = False

    @property
    def lanes(self) -> int:
        """Of 32 bits."""
        return self.vector_bytes // 4

    def broadcasting(self) -> "Processor":
        """The same, for kernels that load each step's data by itself."""
        dot = "sdot" if self.integer_dot == "smmla" else self.integer_dot
        return replace(self, integer_dot=dot, by_element=False)


#: Its code needs no instruction of any one processor.
PORTABLE = Processor(16, 16, 1, "smlal", 192 << 10)


@cache
def processor_of(machine: Machine) -> Processor:
    features = enabled_features(machine)
    halves = machine.triple.startswith("aarch64") or "f16c" in features
    processor = _by_instructions(machine, features)
    pairs = processor.integer_dot == "pmaddwd" and "avx2" in features
    return replace(
        processor, converts_halves=halves, sums_byte_pairs=pairs, adds_beside=_adds_beside(features)
    )


def _adds_beside(features: Collection[str]) -> bool:
    """Only AMD's have SSE4a. With AVX2 they have the adders too, but cannot issue enough instructions."""
    return "avx512bw" in features and "sse4a" in features


def _by_instructions(machine: Machine, features: Collection[str]) -> Processor:
    if machine.triple.startswith("aarch64"):
        dot = "smlal" if "dotprod" not in features else "smmla" if "i8mm" in features else "sdot"
        halves = "fullfp16" in features
        return Processor(16, 32, machine.cores, dot, 256 << 10, multiplies_halves=halves, by_element=True)
    if machine.triple.startswith("armv7"):
        return Processor(16, 16, machine.cores, "smlal", 128 << 10)
    if machine.triple.startswith("wasm32"):
        # The engine allots registers. On x86 it has 16, keeps two for itself and needs one for each product.
        return Processor(16, 13, machine.cores, "wasm_dot" if "simd128" in features else "smlal", 256 << 10)
    if "avx512bw" in features:
        return Processor(64, 32, machine.cores, "vnni" if "avx512vnni" in features else "pmaddwd", 768 << 10)
    if "avx2" in features:
        return Processor(32, 16, machine.cores, "vnni" if "avxvnni" in features else "pmaddwd", 384 << 10)
    return Processor(16, 16, machine.cores, "pmaddwd", 192 << 10)
