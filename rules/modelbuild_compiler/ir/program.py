"""A list of kernels in the order that they run, and the operations that append to it."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

import numpy as np

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.formula import Formula, Function, Value
from modelbuild_compiler.ir.kernel import Assembly, Core, FallbackKernel, Kernel, Pointwise
from modelbuild_compiler.ir.view import Buffer, Shape, View

#: An axis shorter than this is not worth keeping innermost.
_SHORT_AXIS = 8


class Program:
    """`inputs`, `parameters` and `outputs` are dense. Asking twice for one result appends one kernel."""

    def __init__(self, first_number: int = 0) -> None:
        self.inputs: list[View] = []
        self.parameters: list[View] = []
        self.outputs: list[View] = []
        self.constants: dict[Buffer, np.ndarray] = {}
        self.kernels: list[Kernel | FallbackKernel] = []
        #: Static matrices [K, N], and the panels [N / width, K / group, width, group] that products read.
        self.packed: dict[View, View] = {}
        self._next_number = first_number
        self._results: dict[object, View] = {}

    def allocate(self, shape: Sequence[int], dtype: str, static: bool) -> View:
        self._next_number += 1
        return View.dense(Buffer(self._next_number - 1, prod(shape), dtype, static), shape)

    def constant(self, array: np.ndarray) -> View:
        """An array that holds one value throughout is stored as that value."""
        if array.size > 1 and (array == array.flat[0]).all():
            return self.constant(np.asarray(array.flat[0])).broadcast(array.shape)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._results:
            self._results[key] = self.allocate(array.shape, array.dtype.name, static=True)
            self.constants[self._results[key].buffer] = array.reshape(-1)
        return self._results[key]

    def scalar(self, number: float, dtype: str) -> View:
        return self.constant(np.array(number, dtype))

    def known(self, view: View) -> float | None:
        """The one value that a view holds, if that is known now."""
        if view.buffer in self.constants and view.size and not any(view.strides):
            return self.constants[view.buffer][view.offset].item()
        return None

    def read(self, view: View) -> Value:
        number = self.known(view)
        return formula.load(view) if number is None else formula.constant(number, view.dtype)

    def run(
        self,
        core: Core,
        inputs: Sequence[View],
        result: Formula,
        shape: Sequence[int],
        order: Sequence[int] | None = None,
    ) -> View:
        """Appends a kernel whose result has its axes in memory in `order`."""
        order = range(len(shape)) if order is None else order
        key = (core, tuple(inputs), result, tuple(shape), tuple(order))
        if key not in self._results:
            static = all(view.buffer.static for view in (*inputs, *formula.views_of(result)))
            out = self.allocate([shape[axis] for axis in order], result[-1].dtype, static).unpermute(order)
            self.kernels.append(Kernel(core, tuple(inputs), result, out))
            self._results[key] = out
        return self._results[key]

    def evaluate(self, value: Value, shape: Sequence[int], order: Sequence[int]) -> View:
        """Stores a value whose views have this `shape`. The loops follow `order`, as memory does."""
        result = value.formula()
        result = formula.with_views(result, [view.permute(order) for view in formula.views_of(result)])
        return self.run(Pointwise(), (), result, [shape[axis] for axis in order]).unpermute(order)

    def compute(self, function: Function, *operands: View) -> View:
        """Applies `function` to operands that broadcast together. The result has the largest one's layout."""
        shape = np.broadcast_shapes(*(view.shape for view in operands))
        views = [view.broadcast(shape).distinct() for view in operands]
        distinct = np.broadcast_shapes(*(view.shape for view in views))
        views = [view.broadcast(distinct) for view in views]
        value = function(*map(self.read, views))
        if value.term.op == "load" and value.term.view is not None:
            return value.term.view.broadcast(shape)
        if value.term.op == "constant":
            return self.scalar(value.term.value[0], value.dtype).broadcast(shape)
        leader = max(views, key=lambda view: (view.distinct().size, not view.buffer.static))
        return self.evaluate(value, distinct, leader.order).broadcast(shape)

    def copy(self, view: View, order: Sequence[int] | None = None) -> View:
        return self.evaluate(self.read(view), view.shape, range(view.rank) if order is None else order)

    def dense(self, view: View) -> View:
        return view if view.is_dense() else self.copy(view)

    def rows(self, view: View) -> View:
        """The view, copied if its last axis is not the innermost."""
        if view.strides[-1] == 1 or view.shape[-1] == 1:
            return view
        return self.copy(view.distinct().broadcast((*view.distinct().shape[:-1], view.shape[-1]))).broadcast(
            view.shape
        )

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        """A view if strides allow. Otherwise a copy, in which the same axes stay innermost."""
        if (result := view.reshape(shape)) is not None:
            return result
        long = [axis for axis in view.order if view.shape[axis] >= _SHORT_AXIS and view.strides[axis]]
        inner = next((run for run in _reshaped_runs(view.shape, shape) if long and long[-1] in run), range(0))
        order = [axis for axis in range(view.rank) if axis not in inner] + list(inner)
        result = self.copy(view, order).reshape(shape)
        assert result is not None
        return result

    def assemble(self, pieces: Sequence[tuple[View, View]], frame: View) -> View:
        """A tensor laid out like `frame`, in which each source is copied to its place, a part of `frame`."""
        order = frame.order
        pieces = [(source.broadcast(place.shape), place) for source, place in pieces if place.size]
        core = Assembly(tuple((place.offset, place.permute(order).strides) for _, place in pieces))
        sources = [source.permute(order) for source, _ in pieces]
        return self.run(core, sources, formula.core(frame.dtype).formula(), frame.shape, order)

    def pad(
        self, view: View, pads: Sequence[tuple[int, int]], fill: View, order: Sequence[int] | None = None
    ) -> View:
        """Puts `fill` before and after each axis, or crops it where the amount is negative."""
        if any(
            n + min(0, before) + min(0, after) <= 0
            for n, (before, after) in zip(view.shape, pads, strict=True)
        ):
            return fill.broadcast([n + sum(pair) for n, pair in zip(view.shape, pads, strict=True)])
        for axis, (before, after) in enumerate(pads):
            view = view.slice(axis, max(0, -before), view.shape[axis] + min(0, before) + min(0, after))
        if all(before <= 0 and after <= 0 for before, after in pads):
            return view
        shape = [
            n + max(0, before) + max(0, after) for n, (before, after) in zip(view.shape, pads, strict=True)
        ]
        inside = whole = frame(shape, view.dtype, view.order if order is None else order)
        pieces = []
        for axis in whole.order:
            start, count = max(0, pads[axis][0]), view.shape[axis]
            pieces.append((fill, inside.slice(axis, 0, start)))
            pieces.append((fill, inside.slice(axis, start + count, shape[axis] - start - count)))
            inside = inside.slice(axis, start, count)
        return self.assemble([*pieces, (view, inside)], whole)

    def pad_end(self, view: View, axis: int, multiple: int) -> View:
        """Appends zeros to an axis until its extent is a multiple."""
        pads = [(0, -n % multiple if a == axis % view.rank else 0) for a, n in enumerate(view.shape)]
        return self.pad(view, pads, self.scalar(0, view.dtype))

    def output(self, view: View) -> None:
        """Declares a result of the model. It gets storage of its own, which every inference fills anew."""
        if (
            view.buffer.static
            or not view.is_dense()
            or any(view.buffer == v.buffer for v in self.inputs + self.outputs)
        ):
            out = self.allocate(view.shape, view.dtype, static=False)
            self.kernels.append(Kernel(Pointwise(), (), self.read(view).formula(), out))
            view = out
        self.outputs.append(view)

    def prune(self) -> None:
        """Drops the kernels that no output needs."""
        needed = {view.buffer for view in self.outputs}
        kept = []
        for kernel in reversed(self.kernels):
            if needed.intersection(kernel.writes):
                needed.update(kernel.reads)
                kept.append(kernel)
        self.restart(kept[::-1])

    def restart(self, kernels: list[Kernel | FallbackKernel]) -> None:
        """Replaces the kernels. Results that were asked for before may be gone, so they are forgotten."""
        self.kernels, self._results = kernels, {}


def frame(shape: Sequence[int], dtype: str, order: Sequence[int]) -> View:
    """A layout with no storage behind it, to cut places from."""
    return View.dense(Buffer(-1, prod(shape), dtype, False), [shape[axis] for axis in order]).unpermute(order)


def _reshaped_runs(source: Shape, target: Sequence[int]) -> list[range]:
    """The source's axes, in the shortest runs that a reshape keeps apart."""
    boundaries = {prod(target[:axis]) for axis in range(len(target) + 1)}
    cuts = [axis for axis in range(len(source) + 1) if prod(source[:axis]) in boundaries]
    return [range(start, stop) for start, stop in pairwise(cuts)]
