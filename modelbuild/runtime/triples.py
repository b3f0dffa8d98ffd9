"""The systems that a library can be for. Probes import this on every build, so it stays light."""

from typing import NamedTuple


class Triple(NamedTuple):
    """An architecture with an operating system and its C library."""

    #: LLVM's and zig's name for it, as manifests store it.
    name: str
    #: As `uname -m` gives it.
    architecture: str
    #: LLVM's name for the processor that every such device can stand in for.
    baseline_cpu: str
    #: Debian's name for the architecture.
    debian: str
    #: The dynamic loader, from the root of the system.
    loader: str


X86_LINUX = Triple("x86_64-linux-gnu", "x86_64", "x86-64", "amd64", "lib64/ld-linux-x86-64.so.2")
ARM_LINUX = Triple("aarch64-linux-gnu", "aarch64", "generic", "arm64", "lib/ld-linux-aarch64.so.1")

TRIPLES = {triple.name: triple for triple in (ARM_LINUX, X86_LINUX)}


def find_triple(spelling: str) -> Triple | None:
    """Tools add a vendor, or leave the C library out."""
    architecture, *rest = spelling.split("-")
    if rest[:1] in (["unknown"], ["pc"], ["none"]):
        del rest[0]
    name = "-".join([architecture, *rest])
    return TRIPLES.get(name) or TRIPLES.get(f"{name}-gnu")


def linux_on(architecture: str) -> Triple:
    """The triple of a build machine, or of an emulator's guest."""
    return TRIPLES[f"{architecture}-linux-gnu"]
