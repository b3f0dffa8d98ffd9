"""Runs a library through its C interface."""

import _ctypes
import ctypes
import math
import weakref
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from modelbuild.runtime.linker import unseen_path
from modelbuild.runtime.manifest import Manifest
from modelbuild.runtime.parameters import ParameterFile
from modelbuild.runtime.request import Request
from modelbuild.runtime.signature import ModelError, sizes_of

_FUNCTIONS = ("open", "run", "close", "error", "set_dim", "output_shape")
_OF_STATE = ("reset",)
_OF_GENERATION = ("start", "next", "reused_tokens")


class _Options(ctypes.Structure):
    _fields_ = (
        ("threads", c_int),
        ("arena", c_void_p),
        ("arena_bytes", c_size_t),
        ("params_path", c_char_p),
        ("params_data", c_void_p),
        ("params_bytes", c_size_t),
        ("reserved", c_void_p * 4),
    )


class _Code:
    """A library's functions. It is unloaded when no instance is left."""

    def __init__(self, path: Path, symbol: str, more: Sequence[str]) -> None:
        with unseen_path(path) as alias:
            try:
                library = ctypes.CDLL(str(alias))
                self.open, self.run, self.close, self._error, self.set_dim, self.output_shape = (
                    library[f"{symbol}_{name}"] for name in _FUNCTIONS
                )
                self.more = {name: library[f"{symbol}_{name}"] for name in more}
            except (OSError, AttributeError) as error:
                raise ModelError(
                    f"{path} cannot be loaded: {str(error).replace(str(alias), path.name)}"
                ) from None
        self.close.restype, self._error.restype = None, c_char_p
        self.set_dim.argtypes = c_void_p, c_int, c_int64
        self.output_shape.restype = ctypes.POINTER(c_int64)
        self._path = path
        unload = getattr(_ctypes, "dlclose", None) or _ctypes.FreeLibrary  # type: ignore[attr-defined]
        weakref.finalize(self, unload, library._handle).atexit = False

    def check(self, code: int) -> None:
        if code:
            raise ModelError(f"{self._path}: {self._error(code).decode()}")


class _Instance:
    def __init__(self, code: _Code, threads: int, parameters: ParameterFile | None) -> None:
        options = _Options(threads=threads)
        if parameters:
            options.params_data, options.params_bytes = parameters.data.ctypes.data, parameters.data.size
        self.handle = c_void_p()
        code.check(code.open(ctypes.byref(self.handle), ctypes.byref(options)))
        # At exit another thread may still be running it.
        weakref.finalize(self, _close, code, self.handle, parameters).atexit = False


def _close(code: _Code, handle: c_void_p, parameters: ParameterFile | None) -> None:
    """The code and the parameters are arguments so that they outlive the instance."""
    code.close(handle)


class NativeLibrary:
    """It serves one call at a time."""

    def __init__(self, library: Path, manifest: Manifest, threads: int) -> None:
        assert manifest.symbol
        more = _OF_STATE * manifest.stateful + _OF_GENERATION * bool(manifest.context)
        self._code, self._threads = _Code(library, manifest.symbol, more), threads
        self._manifest, self._is_ranged = manifest, manifest.is_ranged
        self._outputs = [(tensor.shape, np.dtype(tensor.dtype)) for tensor in manifest.outputs]

    def open(self, parameters: ParameterFile | None) -> None:
        self._instance = _Instance(self._code, self._threads, parameters)

    def reset(self) -> None:
        self._code.check(self._code.more["reset"](self._instance.handle))

    def start(self, request: Request) -> int:
        """Gives how many of the prompt's tokens were in the cache."""
        self._code.check(self._code.more["start"](self._instance.handle, ctypes.byref(request)))
        return self._code.more["reused_tokens"](self._instance.handle)

    def next_token(self) -> int | None:
        token = c_int64()
        self._code.check(self._code.more["next"](self._instance.handle, ctypes.byref(token)))
        return token.value if token.value >= 0 else None

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        inputs = [array if array.flags.aligned else array.copy() for array in inputs]
        code, handle, manifest = self._code, self._instance.handle, self._manifest
        if not self._is_ranged:
            outputs = [np.empty(shape, dtype) for shape, dtype in self._outputs]
            code.check(code.run(handle, _addresses(inputs), _addresses(outputs)))
            return outputs
        for dim, size in enumerate(sizes_of(manifest.dims, manifest.inputs, inputs)):
            code.check(code.set_dim(handle, dim, size))
        # Before a run a shape is the room that an output needs. After it, one that depends on values shrinks.
        shapes = [code.output_shape(handle, position) for position in range(len(self._outputs))]
        rooms = [
            np.empty(shape[: len(most)] if manifest.dims else most, dtype)
            for shape, (most, dtype) in zip(shapes, self._outputs, strict=True)
        ]
        code.check(code.run(handle, _addresses(inputs), _addresses(rooms)))
        return [_cut(room, tuple(shape[: room.ndim])) for room, shape in zip(rooms, shapes, strict=True)]


def _cut(room: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return room if room.shape == shape else room.reshape(-1)[: math.prod(shape)].reshape(shape).copy()


def _addresses(arrays: Sequence[np.ndarray]) -> Any:
    return (c_void_p * len(arrays))(*[array.ctypes.data for array in arrays])
