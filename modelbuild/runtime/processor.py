"""This machine's processor: its architecture, instruction sets and usable cores. Standard library only."""

import os
import sys

from modelbuild.runtime.cgroups import cpu_quota
from modelbuild.runtime.instructions import INSTRUCTION_SETS

#: Other names for the architectures of `triples`.
_SYNONYMS = {"amd64": "x86_64", "arm64": "aarch64", "armv7l": "armv7", "armv8l": "armv7"}


def architecture() -> str:
    """That of this process, which on ARM may be narrower than the kernel's."""
    name = os.uname().machine if hasattr(os, "uname") else os.environ.get("PROCESSOR_ARCHITECTURE", "")
    name = _SYNONYMS.get(name.lower(), name)
    return "armv7" if name == "aarch64" and sys.maxsize < 2**32 else name


def system() -> str:
    """As `Triple.system` names it."""
    if hasattr(sys, "getandroidapilevel"):
        return "Android"
    if sys.platform == "linux":
        try:
            os.confstr("CS_GNU_LIBC_VERSION")
        except (OSError, ValueError):
            return "Linux with musl"
        return "Linux"
    return {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)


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
    """The members of `INSTRUCTION_SETS` that this processor has. Only Linux tells."""
    cpu = _first_cpu()
    flags = set(cpu.get("flags", cpu.get("Features", "")).split())
    return {name for name, (flag, *_) in INSTRUCTION_SETS.get(architecture(), {}).items() if flag in flags}


def cores() -> int:
    """The CPUs that this process may run on, within its container's quota.

    A part of a CPU counts for none, since a thread that is throttled holds up those that wait for it.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(allowed, int(cpu_quota() or allowed)))
