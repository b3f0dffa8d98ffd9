"""This machine's NVIDIA GPU, and what else a CUDA library needs in order to run. Standard library only."""

import ctypes
import importlib.util
import os

_DRIVER = "libcuda.so.1"
#: The one that TVM's wheel is linked against.
_CUDA_RUNTIME = "libcudart.so.13"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
#: The versions of CUDA that a driver must be for: that of NVRTC's wheel, and that of TVM's.
_FOR_CUBIN, _FOR_SOURCE = 12, 13


def architecture() -> str | None:
    """The first visible GPU's architecture, such as `sm_90`."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    )
    return None if failed else f"sm_{major.value}{minor.value}"


def compiler() -> str | None:
    """What can turn a library's CUDA source into machine code here: `nvcc` or `nvrtc`."""
    if any(os.access(os.path.join(folder, "nvcc"), os.X_OK) for folder in os.get_exec_path()):
        return "nvcc"
    has_bindings = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
    # TVM looks for NVRTC's headers in these two places.
    has_headers = "CUDA_PATH" in os.environ or os.path.exists("/usr/local/cuda/bin/nvcc")
    return "nvrtc" if has_bindings and has_headers else None


def obstacle(wanted: str, as_source: bool = False) -> str | None:
    """Why this machine cannot run a library for the architecture `wanted`, if it cannot."""
    found = architecture()
    if found is None:
        return "it needs an NVIDIA GPU, and this machine has none"
    if int(found.removeprefix("sm_")) < int(wanted.removeprefix("sm_")):
        return f"it needs a GPU of {wanted} or later, and this machine's is {found}"
    version, needed = ctypes.c_int(), _FOR_SOURCE if as_source else _FOR_CUBIN
    ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    if version.value < 1000 * needed:
        present = f"{version.value // 1000}.{version.value % 1000 // 10}"
        return f"it needs an NVIDIA driver for CUDA {needed} or later, and this machine's is for {present}"
    if not as_source:
        return None
    try:
        ctypes.CDLL(_CUDA_RUNTIME)
    except OSError:
        return f"it needs {_CUDA_RUNTIME}, from the CUDA 13 toolkit"
    return None if compiler() else "it needs nvcc on PATH, or the package cuda-bindings and CUDA_PATH"
