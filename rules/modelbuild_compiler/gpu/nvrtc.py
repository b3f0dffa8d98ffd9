"""NVIDIA's compiler, from its wheel. It needs no GPU, no toolkit and no headers."""

import ctypes
import re
from dataclasses import dataclass
from functools import cache
from importlib import metadata

PACKAGE = "nvidia-cuda-nvrtc-cu12"
#: Without `--no-cache` it would start any driver that it finds, and use that driver's cache.
_FLAGS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    "--no-cache",
    "--ptxas-options=-v",
    "--diag-suppress=177,186",
)


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    #: For GPUs of later generations, whose driver compiles it.
    ptx: bytes
    #: What ptxas says of each kernel's registers and memory.
    report: str

    @property
    def spilled(self) -> list[str]:
        """The kernels whose values do not fit in registers."""
        found = re.findall(r"Function properties for (\w+)\n.* (\d+) bytes spill stores", self.report)
        return [name for name, count in found if int(count)]


def is_installed() -> bool:
    return any(metadata.distributions(name=PACKAGE))


@cache
def _library() -> ctypes.CDLL:
    """NVRTC opens its built-in functions by name, and so finds them once they are loaded."""
    files = metadata.files(PACKAGE) or []
    builtins, compiler = (
        next(str(file.locate()) for file in files if file.name.startswith(start))
        for start in ("libnvrtc-builtins.so", "libnvrtc.so")
    )
    ctypes.CDLL(builtins)
    return ctypes.CDLL(compiler)


def version() -> str:
    """A driver compiles its PTX only if it is for this version of CUDA or a later one."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def compile_source(source: str, architecture: str) -> Binary:
    nvrtc, program = _library(), ctypes.c_void_p()
    flags = [f"--gpu-architecture={architecture}", *_FLAGS]

    def result(kind: str) -> bytes:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{kind}"](program, data)
        return data.raw

    if code := nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None):
        raise RuntimeError(f"NVRTC did not start: error {code}")
    try:
        code = nvrtc.nvrtcCompileProgram(
            program, len(flags), (ctypes.c_char_p * len(flags))(*map(str.encode, flags))
        )
        report = result("ProgramLog").rstrip(b"\0").decode()
        if code:
            raise RuntimeError(f"NVRTC failed with error {code}:\n{report}")
        return Binary(result("CUBIN"), result("PTX"), report)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
