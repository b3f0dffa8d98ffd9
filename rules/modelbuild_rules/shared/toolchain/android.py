"""Links for Android without its SDK, against stubs that name what Bionic has at API 24.

A library that needs any other name fails to link, rather than failing on the phone.
"""

from collections.abc import Sequence
from pathlib import Path

from modelbuild.runtime.api import Device
from modelbuild_rules.shared.toolchain import zig

#: Android keeps x18 for itself, and has neither glibc's stack guard nor all that LLVM calls in its place.
C_FLAGS = ("-ffixed-x18", "-fno-stack-protector", "-fno-builtin")
PAGE_BYTES = 16384

_C = """
calloc clock_gettime close free getauxval getpid lseek madvise malloc memcmp memcpy memmove memset mmap munmap
open pthread_attr_destroy pthread_attr_init pthread_attr_setstacksize pthread_cond_broadcast
pthread_cond_destroy pthread_cond_init pthread_cond_wait pthread_create pthread_join pthread_mutex_destroy
pthread_mutex_init pthread_mutex_lock pthread_mutex_unlock pthread_sigmask read sched_getaffinity sched_yield
sigfillset strcat strchr strcpy strlen strrchr strstr
"""
_MATHS = """
acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf exp exp2 expm1 floor fma fmax fmin fmod
hypot ldexp log log10 log1p log2 nearbyint nextafter pow rint round sin sincos sinh sqrt tan tanh trunc
"""
#: By the name of each system library.
NAMES = {
    "libc.so": _C.split(),
    "libm.so": [name + suffix for name in _MATHS.split() for suffix in ("", "f")],
    "libdl.so": ["dladdr"],
}


def soname(symbol: str) -> str:
    """An app holds only libraries that are called lib*.so, each under the name that it gives itself."""
    return f"lib{symbol}.so"


def link(objects: Sequence[str], flags: Sequence[str], output: Path, device: Device, scratch: Path) -> None:
    for library, names in NAMES.items():
        (scratch / "stub.s").write_text(
            "".join(f".globl {n}\n.type {n}, %function\n{n}: ret\n" for n in names)
        )
        zig.cc(["-c", "stub.s", "-o", "stub.o"], device, scratch)
        zig.run(["ld.lld", "-shared", "-soname", library, "stub.o", "-o", library], scratch)
    hardening = [
        "-z",
        "now",
        "-z",
        "relro",
        "-z",
        "noexecstack",
        "-z",
        "defs",
        "-z",
        f"max-page-size={PAGE_BYTES}",
    ]
    options = ["-shared", "-s", "--gc-sections", "--eh-frame-hdr", "--hash-style=both", *hardening, *flags]
    zig.run(["ld.lld", *options, *objects, "--as-needed", *NAMES, "-o", output], scratch)
