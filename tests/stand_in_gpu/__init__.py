"""A stand-in for NVIDIA's driver, which runs a library's kernels on this processor. See `driver.cpp`.

It shows that the calls keep the documented rules, and that the kernels' logic is right. It is no GPU: the
cubin does not run, and its arithmetic is this processor's.
"""

import ctypes
import hashlib
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from harness import require
from modelbuild_rules.shared.toolchain.folder import writable_tools_folder

HERE = Path(__file__).parent


def _compile(*arguments, source=None):
    require(shutil.which("g++"), "g++")
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", f"-I{HERE}", *arguments]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert not done.returncode, done.stderr[:4000]


@cache
def driver_file():
    sources = [HERE / name for name in ("driver.cpp", "threads.cpp", "kernels.h", "threads.h")]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    path = writable_tools_folder() / f"stand-in-gpu-{digest}" / "libcuda.so.1"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        own = path.with_name(f"{id(path)}.so")
        _compile("-O1", "-U_FORTIFY_SOURCE", "-Wl,-soname,libcuda.so.1", "-o", own, *sources[:2])
        own.replace(path)
    return path


@cache
def driver():
    """From now on this process has a driver, though no GPU unless its environment says so."""
    return ctypes.CDLL(str(driver_file()))


def machine_for(library, optimize="-O0"):
    """The environment in which the CUDA library in this folder runs."""
    source = (library / "kernels.cu").read_text()
    found = re.findall(r"__launch_bounds__\((\d+), \d+\) (\w+)", source)
    source = source[source.index("/* What formulas are written in.") :]
    source += "".join(f"KERNEL({name}, {threads})\n" for threads, name in found)
    kernels = library / f"kernels-{hashlib.sha256(source.encode()).hexdigest()[:16]}.so"
    # A load from an address that is not aligned for its type is an error on a GPU.
    flags = [
        optimize,
        "-fwrapv",
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
        "-Wl,-Bsymbolic",
    ]
    _compile(
        *flags, "-include", "kernels.h", "-o", kernels, "-xc++", "-", "-xnone", driver_file(), source=source
    )
    return {
        "GPU_ARCHITECTURE": "80",
        "GPU_KERNELS": str(kernels),
        "LD_LIBRARY_PATH": str(driver_file().parent),
    }
