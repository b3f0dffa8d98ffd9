"""Finds what runs another system's programs here: qemu, musl's loader, Wine or Node.

Probes import it on every build, so it is light.
"""

import os
from collections.abc import Iterable

from modelbuild.runtime.api import Triple, linux_on, processor

#: By architecture: its name in Debian and in qemu, glibc's loader, and musl's.
_GUESTS = {
    "x86_64": ("amd64", "x86_64", "lib64/ld-linux-x86-64.so.2", "lib/ld-musl-x86_64.so.1"),
    "aarch64": ("arm64", "aarch64", "lib/ld-linux-aarch64.so.1", "lib/ld-musl-aarch64.so.1"),
    "armv7": ("armhf", "arm", "lib/ld-linux-armhf.so.3", "lib/ld-musl-armhf.so.1"),
}
_MUSL = "Linux with musl"


def sibling(target: Triple) -> Triple | None:
    """Linux with glibc on the same architecture, for which the same kernels can be built."""
    return linux_on(target.architecture) if target.architecture in _GUESTS else None


def runs_natively(target: Triple) -> bool:
    """Whether this machine starts such a program with no help."""
    if target.architecture != processor.architecture():
        return False
    return os.path.exists(f"/{_loader(target)}") if target.system == _MUSL else target.system == "Linux"


def find(target: Triple) -> list[str] | None:
    """The start of a command that runs a program for `target`, if this machine has what it takes."""
    if target.system == "WebAssembly":
        return _program("node", "nodejs")
    if target.system == "Windows":
        return _program("wine64", "wine") if target.architecture == processor.architecture() else None
    if target.system not in ("Linux", _MUSL):
        return None
    name = f"qemu-{_GUESTS[target.architecture][1]}"
    if not (qemu := _program(name, f"{name}-static")) or runs_natively(target):
        return qemu
    given = os.environ.get("QEMU_LD_PREFIX")
    roots = [given] if given else [f"/usr/{target.zig}", "/"]
    return next(([*qemu, "-L", root] for root in roots if os.path.exists(f"{root}/{_loader(target)}")), None)


def install_command(target: Triple) -> str:
    """For Debian and Ubuntu. `target` is one that `find` can find something for."""
    if target.system in ("WebAssembly", "Windows"):
        return f"sudo apt-get install {'wine wine64' if target.system == 'Windows' else 'nodejs'}"
    debian = _GUESTS[target.architecture][0]
    if target.system != _MUSL:
        return f"sudo apt-get install qemu-user libc6-{debian}-cross"
    if target.architecture == processor.architecture():
        return "sudo apt-get install musl"
    foreign = f"sudo dpkg --add-architecture {debian} && sudo apt-get update"
    return f"{foreign} && sudo apt-get install qemu-user musl:{debian}"


def can_emulate(instruction_sets: Iterable[str]) -> bool:
    return not any(name.startswith(("avx512", "avxvnni", "gfni", "fma4", "xop")) for name in instruction_sets)


def _loader(target: Triple) -> str:
    return _GUESTS[target.architecture][3 if target.system == _MUSL else 2]


def _program(*names: str) -> list[str] | None:
    paths = (os.path.join(folder, name) for folder in os.get_exec_path() for name in names)
    return next(([path] for path in paths if os.access(path, os.X_OK)), None)
