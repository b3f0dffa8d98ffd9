"""Runs a library with no C interface, one of CUDA source or of format version 1, in TVM's virtual machine.

That is driven through tvm_ffi alone, since importing `tvm` loads the whole compiler.
"""

import ctypes
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from modelbuild.runtime import gpu
from modelbuild.runtime.linker import unseen_path
from modelbuild.runtime.manifest import Manifest
from modelbuild.runtime.parameters import ParameterFile
from modelbuild.runtime.signature import ModelError, Tensor
from modelbuild.runtime.torchless import without_torch

with without_torch():
    import tvm_ffi

_TVM = metadata.distribution("apache-tvm")
_RUNTIME = ctypes.CDLL(str(_TVM.locate_file("tvm/lib/libtvm_runtime.so")), ctypes.RTLD_GLOBAL)

_CPU, _CUDA = 1, 2
_POOLED_ALLOCATOR = 2
_SHARE_THESE_CORES = -3

_allocate = tvm_ffi.get_global_func("runtime.TVMTensorAllocWithScope")
_copy_in = tvm_ffi.get_global_func("runtime.TVMTensorCopyFromBytes")
_copy_out = tvm_ffi.get_global_func("runtime.TVMTensorCopyToBytes")
_configure_pool = tvm_ffi.get_global_func("runtime.config_threadpool")

#: TVM keeps one pool for each calling thread.
_pool = threading.local()


def _use_threads(count: int) -> None:
    if getattr(_pool, "threads", None) != count:
        _configure_pool(_SHARE_THESE_CORES, count, [str(core) for core in sorted(os.sched_getaffinity(0))])
        _pool.threads = count


def _after_fork() -> None:
    """A forked child inherits its thread's pool without the workers, so a new thread must make its calls."""
    if hasattr(_pool, "threads"):
        _pool.deputy = ThreadPoolExecutor(1)


os.register_at_fork(after_in_child=_after_fork)


def enable_cuda() -> None:
    """Importing TVM loads its CUDA runtime, which calls back into Python to compile a library's source."""
    with without_torch():
        from tvm.support import nvcc
        from tvm.target import Target

    def to_cubin(source: str) -> bytearray:
        # These undo the rest of TVM's fast math, and find CCCL's headers in pip's wheels too.
        options = [
            "--ftz=false",
            "--prec-div=true",
            "--prec-sqrt=true",
            f"-I{nvcc.find_cuda_path()}/include/cccl",
        ]
        with Target({"kind": "cuda", "arch": gpu.architecture()}):
            return nvcc.compile_cuda(source, "cubin", gpu.architecture(), options, compiler=gpu.compiler())

    tvm_ffi.register_global_func("tvm_callback_cuda_compile", to_cubin, override=True)


def initialization(on_gpu: bool) -> list[int]:
    """The arguments of `vm_initialization`. The CPU comes last, because shapes are always computed there."""
    kinds = [_CUDA, _CPU] if on_gpu else [_CPU]
    return [value for kind in kinds for value in (kind, 0, _POOLED_ALLOCATOR)]


class VirtualMachine:
    """One loaded library. It serves one call at a time."""

    def __init__(self, library: Path, manifest: Manifest, threads: int) -> None:
        if manifest.tvm != _TVM.version:
            raise ModelError(f"{library} needs apache-tvm {manifest.tvm}, but {_TVM.version} is installed")
        on_gpu = bool(manifest.device.cuda)
        if on_gpu:
            enable_cuda()
        self._manifest, self._threads = manifest, threads
        self._device = tvm_ffi.device("cuda" if on_gpu else "cpu")
        with unseen_path(library) as alias:
            try:
                self._library = tvm_ffi.load_module(alias, keep_module_alive=False)
                self._machine = self._library["vm_load_executable"]()
            except (RuntimeError, AttributeError) as error:
                reason = str(error).replace(str(alias), library.name)
                raise ModelError(f"{library} cannot be loaded: {reason}") from None
        self._machine["vm_initialization"](*initialization(on_gpu))
        self._functions: dict[str, Any] = {}
        self._inputs = [self._allocate(tensor) for tensor in manifest.inputs]
        self._transformed: list[Any] = []

    def open(self, parameters: ParameterFile | None) -> None:
        if parameters:
            given = [_write(self._allocate(t), parameters.arrays[t.name]) for t in self._manifest.parameters]
            self._transformed = self._call("transform_params", given)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        given = [_write(target, array) for target, array in zip(self._inputs, inputs, strict=True)]
        results = self._call("main", given + self._transformed)
        return [_read(result, tensor) for result, tensor in zip(results, self._manifest.outputs, strict=True)]

    def _allocate(self, tensor: Tensor) -> Any:
        return _allocate(tvm_ffi.Shape(tensor.shape), tvm_ffi.dtype(tensor.dtype), self._device, None)

    def _call(self, function: str, arguments: list[Any]) -> list[Any]:
        """The function's results, whether it returns one or a tuple."""
        if hasattr(_pool, "deputy"):
            return _pool.deputy.submit(self._call, function, arguments).result()
        _use_threads(self._threads)
        if function not in self._functions:
            self._functions[function] = self._machine[function]
        returned = self._functions[function](*arguments)
        return list(returned) if isinstance(returned, tvm_ffi.Array) else [returned]


def _write(target: Any, dense: np.ndarray) -> Any:
    _copy_in(target, ctypes.c_void_p(dense.ctypes.data), dense.nbytes)
    return target


def _read(source: Any, tensor: Tensor) -> np.ndarray:
    array = np.empty(tensor.shape, tensor.dtype)
    _copy_out(source, ctypes.c_void_p(array.ctypes.data), array.nbytes)
    return array
