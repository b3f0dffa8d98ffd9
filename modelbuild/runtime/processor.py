"""This machine's processor: its architecture, instruction sets and usable cores. Standard library only."""

import os

from modelbuild.runtime.cgroups import cpu_quota

#: The instruction sets that generated code may use, by LLVM's name, each with its flag in /proc/cpuinfo.
INSTRUCTION_SETS = {
    "x86_64": {
        **{
            name: name for name in ("ssse3", "sse4a", "popcnt", "movbe", "bmi2", "f16c", "fma", "fma4", "xop")
        },
        **{name: name for name in ("avx", "avx2", "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")},
        **{name: name for name in ("avx512ifma", "avx512vbmi", "gfni")},
        **{f"avx512{name}": f"avx512_{name}" for name in ("vnni", "bf16", "fp16", "vbmi2", "bitalg")},
        "avx512vpopcntdq": "avx512_vpopcntdq",
        "avxvnni": "avx_vnni",
        "sse3": "pni",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "bmi": "bmi1",
        "lzcnt": "abm",
    },
    "aarch64": {
        **{name: name for name in ("i8mm", "bf16", "sha3", "sve", "sve2", "sme")},
        "neon": "asimd",
        "dotprod": "asimddp",
        "fullfp16": "asimdhp",
        "fp16fml": "asimdfhm",
        "rdm": "asimdrdm",
        "lse": "atomics",
    },
}


def architecture() -> str:
    return os.uname().machine


def _first_cpu() -> dict[str, str]:
    fields = {}
    with open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in lines:
            if not line.strip():
                break
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    return fields


def model() -> str:
    cpu = _first_cpu()
    names = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
    return " ".join(cpu[name] for name in names if name in cpu)


def features() -> set[str]:
    """The members of `INSTRUCTION_SETS` that this processor has."""
    cpu = _first_cpu()
    flags = set(cpu.get("flags", cpu.get("Features", "")).split())
    return {name for name, flag in INSTRUCTION_SETS.get(architecture(), {}).items() if flag in flags}


def cores() -> int:
    """The CPUs that this process may run on, within its container's quota.

    A part of a CPU counts for none, since a thread that is throttled holds up those that wait for it.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(allowed, int(cpu_quota() or allowed)))
