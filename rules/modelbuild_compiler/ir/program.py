"""A list of kernels in the order that they run, and the operations that append to it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

import numpy as np

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.formula import Formula, Function, Value
from modelbuild_compiler.ir.kernel import Assembly, Choice, Core, Kernel, Pointwise, Step, symbols_in
from modelbuild_compiler.ir.view import Buffer, Shape, View, size_buffer
from modelbuild_compiler.sizes import (
    Extent,
    Size,
    broadcast_shapes,
    larger,
    smaller,
    symbols_of,
    typical,
    upper,
    varies,
)

#: An axis shorter than this is not worth keeping innermost.
_SHORT_AXIS = 8

#: Takes a row or a column from a copy of a matrix. It is given a view with stride 1 where the result moves
#: along that, an index, and the axis of the matrix that the index is for.
LookUp = Callable[[View, Value, int], Value]


@dataclass(frozen=True)
class Head:
    """Kernels that a generator can call after a run. They write its logits, and read only `hidden` of it."""

    hidden: Buffer
    #: Computes some of the logits. A run ends with it too.
    exact: Kernel
    #: Put an upper bound in the place of each.
    bounding: tuple[Kernel, ...]


class Program:
    """`inputs`, `parameters` and `outputs` are dense. Asking twice for one result appends one kernel."""

    def __init__(self, first_number: int = 0) -> None:
        self.inputs: list[View] = []
        self.parameters: list[View] = []
        self.outputs: list[View] = []
        #: What the last run left, and what this one leaves for the next.
        self.state: list[tuple[View, View]] = []
        #: Buffers that last from run to run, and that each run appends to.
        self.caches: list[Buffer] = []
        #: Quantized weights as floats. They are stored so only if some kernel cannot read them packed.
        self.expanded: set[Buffer] = set()
        self.constants: dict[Buffer, np.ndarray] = {}
        self.kernels: list[Step] = []
        #: Static matrices [K, N] of which a product reads a copy in a form of its own.
        self.copies: dict[View, LookUp] = {}
        self.head: Head | None = None
        #: For each buffer, the name of the node that it was made for, and its kernel before any fusion.
        self.origins: dict[Buffer, tuple[str, Step]] = {}
        #: The program that this one is a schedule of.
        self.unscheduled: Program | None = None
        self._next_number = first_number
        self._results: dict[object, View] = {}
        self._sizes: dict[Buffer, Extent] = {}

    @property
    def generates(self) -> bool:
        """Only a generator has caches."""
        return bool(self.caches)

    @property
    def results(self) -> list[View]:
        return [*self.outputs, *(after for _, after in self.state)]

    def allocate(self, shape: Sequence[int], dtype: str, static: bool) -> View:
        self._next_number += 1
        return View.dense(Buffer(self._next_number - 1, prod(shape), dtype, static), shape)

    def constant(self, array: np.ndarray) -> View:
        """An array that holds one value throughout is stored as that value."""
        is_uniform = array.size > 1 and (array == array.flat[0]).all()
        # The two zeros are equal, and a division tells them apart.
        if is_uniform and (np.signbit(array) == np.signbit(array.flat[0])).all():
            return self.constant(np.asarray(array.flat[0])).broadcast(array.shape)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._results:
            self._results[key] = self.allocate(array.shape, array.dtype.name, static=True)
            self.constants[self._results[key].buffer] = array.reshape(-1)
        return self._results[key]

    def scalar(self, number: Extent | float, dtype: str) -> View:
        if not varies(number):
            return self.constant(np.array(number, dtype))
        view = self.evaluate(formula.constant(number, dtype), (), ())
        self._sizes[view.buffer] = number
        return view

    def arange(self, count: Extent, dtype: str) -> View:
        if not varies(count):
            return self.constant(np.arange(count, dtype=dtype))
        counter = View(self.scalar(0, "int64").buffer, (count,), (1,))
        return self.evaluate(formula.position(counter).cast(dtype), [count], [0])

    def count(self, value: View, size: Size) -> None:
        """Gives a symbol that no caller sets its size: the one integer of `value`, held to its range."""
        (symbol,) = symbols_of(size)
        held = self.read(value.splice(0, value.rank)).cast("int64").clip(symbol.min, symbol.max)
        self.kernels.append(Kernel(Pointwise(), (), held.formula(), View.dense(size_buffer(symbol), ())))

    def known(self, view: View) -> float | None:
        """The one value that a view holds, if that is known now."""
        if view.buffer in self.constants and view.size and not any(view.strides) and not varies(view.offset):
            return self.constants[view.buffer][view.offset].item()
        return None

    def read(self, view: View) -> Value:
        number = self._sizes.get(view.buffer, self.known(view))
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
            views = (*inputs, *formula.views_of(result))
            fixed = not symbols_in(inputs, shape, result, core) and not isinstance(core, Choice)
            static = fixed and all(view.buffer.static for view in views)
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
        shape = broadcast_shapes(*(view.shape for view in operands))
        views = [view.broadcast(shape).distinct() for view in operands]
        distinct = broadcast_shapes(*(view.shape for view in views))
        views = [view.broadcast(distinct) for view in views]
        value = function(*map(self.read, views))
        if value.term.op == "load" and value.term.view is not None:
            return value.term.view.broadcast(shape)
        if value.term.op == "constant":
            return self.scalar(value.term.value[0], value.dtype).broadcast(shape)
        leader = max(views, key=lambda view: (upper(view.distinct().size), not view.buffer.static))
        return self.evaluate(value, distinct, leader.order).broadcast(shape)

    def weighed_sums(self, matrix: Sequence[Sequence[float]], terms: Sequence[View]) -> View:
        """A sum of float32 `terms` for each row of `matrix`, along a new first axis."""
        rows, count = self.constant(np.array(matrix, "float32")), len(terms)
        factors = [rows.slice(1, n, 1).splice(1, 2, [1] * terms[0].rank) for n in range(count)]

        def weighed(*values: Value) -> Value:
            return formula.total(x * factor for x, factor in zip(values[:count], values[count:], strict=True))

        return self.compute(weighed, *terms, *factors)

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
        long = [
            axis for axis in view.order if typical(view.shape[axis]) >= _SHORT_AXIS and view.strides[axis]
        ]
        inner = next((run for run in _reshaped_runs(view.shape, shape) if long and long[-1] in run), range(0))
        order = [axis for axis in range(view.rank) if axis not in inner] + list(inner)
        # Sizes can be equal without being the same formula.
        return self.copy(view, order).reshape(shape) or View.dense(self.dense(view).buffer, shape)

    def assemble(self, pieces: Sequence[tuple[View, View]], frame: View) -> View:
        """A tensor laid out like `frame`, in which each source is copied to its place, a part of `frame`."""
        order = frame.order
        pieces = [(source.broadcast(place.shape), place) for source, place in pieces if place.size]
        core = Assembly(tuple((place.offset, place.permute(order).strides) for _, place in pieces))
        sources = [source.permute(order) for source, _ in pieces]
        return self.run(core, sources, formula.core(frame.dtype).formula(), frame.shape, order)

    def pad(
        self,
        view: View,
        pads: Sequence[tuple[Extent, Extent]],
        fill: View,
        order: Sequence[int] | None = None,
    ) -> View:
        """Puts `fill` before and after each axis, or crops it where the amount is negative."""
        shape = [n + sum(pair) for n, pair in zip(view.shape, pads, strict=True)]
        for axis, (before, after) in enumerate(pads):
            kept = larger(0, view.shape[axis] + smaller(0, before) + smaller(0, after))
            view = view.slice(axis, larger(0, -before), kept)
        if not view.size:
            return fill.broadcast(shape)
        if list(view.shape) == shape and all(upper(amount) <= 0 for pair in pads for amount in pair):
            return view
        inside = whole = frame(shape, view.dtype, view.order if order is None else order)
        pieces = []
        for axis in whole.order:
            start, count = smaller(larger(0, pads[axis][0]), shape[axis]), view.shape[axis]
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
        needed = {*(view.buffer for view in self.results), *map(size_buffer, symbols_in(self.outputs))}
        kept = []
        for kernel in reversed(self.kernels):
            if needed.intersection(kernel.writes):
                needed.update(kernel.reads)
                kept.append(kernel)
        self.restart(kept[::-1])

    def forget(self) -> None:
        """After a loop, which may not have run: what was computed in it must be asked for anew."""
        self._results = {key: view for key, view in self._results.items() if view.buffer.static}

    def overwrite(self, source: View, place: View) -> None:
        """Copies to a part of a cache, or of what a loop holds. Such a kernel is neither shared nor fused."""
        if place.size:
            core, whole = (
                Assembly(((place.offset, place.strides),)),
                View.dense(place.buffer, [place.buffer.size]),
            )
            self.kernels.append(Kernel(core, (source,), formula.core(place.dtype).formula(), whole))

    def for_scheduling(self) -> "Program":
        """A program with the same tensors and no kernel yet. This one stays as it is."""
        program = copy.copy(self)
        vars(program).update({name: copy.copy(value) for name, value in vars(self).items()})
        program.restart([])
        program.unscheduled = self
        return program

    def restart(self, kernels: list[Step]) -> None:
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
