"""Finds qemu-user and the system libraries of an emulated architecture. Probes import it, so it is light."""

import os
from collections.abc import Iterable

from modelbuild.runtime.api import linux_on, processor


def install_command(architecture: str) -> str:
    debian = linux_on(architecture).debian
    return f"sudo apt-get install qemu-user libc6-{debian}-cross libstdc++6-{debian}-cross"


def can_emulate(instruction_sets: Iterable[str]) -> bool:
    return not any(name.startswith(("avx512", "avxvnni", "gfni", "fma4", "xop")) for name in instruction_sets)


def find(architecture: str) -> list[str] | None:
    """The start of a command that runs a program of this architecture, if this machine has what it takes."""
    names = (f"qemu-{architecture}", f"qemu-{architecture}-static")
    candidates = (os.path.join(folder, name) for folder in os.get_exec_path() for name in names)
    qemu = next((path for path in candidates if os.access(path, os.X_OK)), None)
    if qemu and architecture == processor.architecture():
        return [qemu]
    guest = linux_on(architecture)
    root = os.environ.get("QEMU_LD_PREFIX") or f"/usr/{guest.name}"
    libraries = ("lib", "lib64", "usr/lib64", f"usr/lib/{guest.name}")
    has_cxx = any(os.path.exists(os.path.join(root, folder, "libstdc++.so.6")) for folder in libraries)
    has_c = os.path.exists(os.path.join(root, guest.loader))
    return [qemu, "-L", root] if qemu and has_c and has_cxx else None
