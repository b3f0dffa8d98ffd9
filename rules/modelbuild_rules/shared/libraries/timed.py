"""Runs the twin of a library, which tells how long each of its steps took."""

import ctypes
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from modelbuild.api import ActionError

if TYPE_CHECKING:
    from modelbuild_compiler.emit.library import LibraryCode


class Timings(NamedTuple):
    """For each step of a run, its seconds and its calls. Then the size of each of the plan's symbols."""

    seconds: np.ndarray
    calls: np.ndarray
    sizes: np.ndarray


class TimedLibrary:
    """It is never closed, so it belongs in a process that ends. `code` may have other schedules."""

    def __init__(
        self, path: Path, code: "LibraryCode", steps: int, threads: int, parameters: Path | None
    ) -> None:
        self._library, self._code, self._steps = ctypes.CDLL(str(path.absolute())), code, steps
        self._outputs = [np.zeros(spec.shape, spec.dtype) for spec in code.declared.outputs]
        self._handle = c_void_p()
        self._call("open_timed", ctypes.byref(self._handle), threads, parameters and bytes(parameters))

    def reset(self) -> None:
        if self._code.plan.keeps_state:
            self._call("reset", self._handle)

    def run(self, inputs: Sequence[np.ndarray]) -> Timings:
        declared = self._code.declared
        pairs = zip(declared.inputs, inputs, strict=True)
        given = {dim: n for spec, array in pairs for dim, n in zip(spec.dims, array.shape, strict=False)}
        for number, dim in enumerate(declared.dims):
            self._call("set_dim", self._handle, number, c_int64(given[dim]))
        sides = (np.array([a.ctypes.data for a in side], np.uintp).ctypes for side in (inputs, self._outputs))
        self._call("run", self._handle, *sides)
        lengths = self._steps, self._steps, len(self._code.plan.symbols)
        nanoseconds, calls, sizes = found = [np.empty(length, np.int64) for length in lengths]
        self._call("timings", self._handle, *(array.ctypes for array in found))
        return Timings(nanoseconds / 1e9, calls, sizes)

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, f"{self._code.symbol}_{name}")(*arguments):
            explain = self._library[f"{self._code.symbol}_error"]
            explain.restype = c_char_p
            raise ActionError(explain(code).decode())
