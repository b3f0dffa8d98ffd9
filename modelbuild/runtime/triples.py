"""The systems that a library can be for. Probes import this on every build, so it stays light."""

from typing import NamedTuple

STATIC_FILE = "libmodel.a"


class Triple(NamedTuple):
    """An architecture with an operating system and its C library."""

    #: As build files and manifests give it.
    name: str
    architecture: str
    system: str
    #: LLVM's name for it, and zig's.
    llvm: str
    zig: str
    #: The name of a shared library's file, and of those that come with it beside the header.
    library: str = "model.so"
    companions: tuple[str, ...] = ()

    @property
    def baseline_cpu(self) -> str:
        """LLVM's name for the processor that every such device can stand in for."""
        return "x86-64" if self.architecture == "x86_64" else "generic"

    @property
    def has_tvm(self) -> bool:
        """Whether TVM publishes its runtime for it, which boards, tuning and stock TVM need."""
        return self in (X86_LINUX, ARM_LINUX)


X86_LINUX = Triple("x86_64-linux-gnu", "x86_64", "Linux", "x86_64-linux-gnu", "x86_64-linux-gnu")
ARM_LINUX = Triple("aarch64-linux-gnu", "aarch64", "Linux", "aarch64-linux-gnu", "aarch64-linux-gnu")
_MUSL = "Linux with musl"

TRIPLES = {
    triple.name: triple
    for triple in (
        ARM_LINUX,
        X86_LINUX,
        Triple(
            "armv7-linux-gnueabihf", "armv7", "Linux", "armv7-unknown-linux-gnueabihf", "arm-linux-gnueabihf"
        ),
        Triple("aarch64-linux-musl", "aarch64", _MUSL, "aarch64-unknown-linux-musl", "aarch64-linux-musl"),
        Triple("x86_64-linux-musl", "x86_64", _MUSL, "x86_64-unknown-linux-musl", "x86_64-linux-musl"),
        Triple(
            "armv7-linux-musleabihf", "armv7", _MUSL, "armv7-unknown-linux-musleabihf", "arm-linux-musleabihf"
        ),
        # zig has no Bionic, so the C is compiled with glibc's headers.
        Triple(
            "aarch64-linux-android", "aarch64", "Android", "aarch64-unknown-linux-android24", ARM_LINUX.zig
        ),
        Triple(
            "aarch64-apple-darwin",
            "aarch64",
            "macOS",
            "aarch64-apple-macosx11.0.0",
            "aarch64-macos.11.0",
            "model.dylib",
        ),
        Triple(
            "x86_64-windows-gnu",
            "x86_64",
            "Windows",
            "x86_64-w64-windows-gnu",
            "x86_64-windows-gnu",
            "model.dll",
            ("model.lib",),
        ),
        Triple(
            "wasm32-wasi",
            "wasm32",
            "WebAssembly",
            "wasm32-unknown-wasi",
            "wasm32-wasi",
            "model.wasm",
            ("model.mjs",),
        ),
    )
}
LIBRARY_FILES = frozenset({STATIC_FILE, *(triple.library for triple in TRIPLES.values())})

_ARCHITECTURES = {"arm64": "aarch64", "arm": "armv7", "armv7a": "armv7", "armv7l": "armv7"}


def find_triple(spelling: str) -> Triple | None:
    """Tools add a vendor, leave the C library out, or have another name for the architecture."""
    architecture, *rest = spelling.split("-")
    if rest[:1] in (["unknown"], ["pc"], ["none"], ["alpine"], ["w64"]):
        del rest[0]
    name = "-".join([_ARCHITECTURES.get(architecture, architecture), *rest])
    return TRIPLES.get(name) or TRIPLES.get(f"{name}-gnu")


def linux_on(architecture: str) -> Triple:
    """The triple of a build machine, or of an emulator's guest."""
    return next(t for t in TRIPLES.values() if (t.architecture, t.system) == (architecture, "Linux"))
