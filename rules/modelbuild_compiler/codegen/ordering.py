"""Kernels that pick elements by value, one at a time: compaction, sorting and non-maximum suppression."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from modelbuild_compiler.codegen.writer import Expr, Writer, dot, element, index, number
from modelbuild_compiler.ir.kernel import Kernel, Sorting
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.target.processor import Processor


def _read(writer: Writer, view: View, *position: Expr) -> Expr:
    return writer.load(view.buffer, view.offset + dot(position, view.strides))


def write_compaction(writer: Writer, kernel: Kernel, processor: Processor, parallel: int) -> None:
    (mask,), out = kernel.inputs, kernel.out.buffer
    count = writer.variable(index(0))
    with writer.loop(mask.size) as position:
        # Storing every position and counting only some needs no branch.
        writer.store(out, count.value + 1, index(position))
        count.set(count.value + tirx.Select(_read(writer, mask, position), index(1), index(0)))
    writer.store(out, 0, count.value)


@dataclass(frozen=True)
class _Heap:
    """Positions in a row of the kernel's result. The root is the one that `outranks` all others."""

    writer: Writer
    kernel: Kernel
    start: Expr
    outranks: Callable[[Expr, Expr], Expr]

    def __getitem__(self, place: Expr) -> Expr:
        return self.writer.let(self.writer.load(self.kernel.out.buffer, self.start + place))

    def __setitem__(self, place: Expr, position: Expr) -> None:
        self.writer.store(self.kernel.out.buffer, self.start + place, index(position))

    def arrange(self, size: Expr) -> None:
        with self.writer.loop(self.writer.let(tirx.Div(index(size), index(2)))) as step:
            place = self.writer.let(tirx.Div(index(size), index(2)) - 1 - step)
            self._sink(self[place], place, size)

    def pop(self, left: Expr) -> Expr:
        """Takes the root out, which leaves `left` positions."""
        root = self[0]
        self._sink(self[left], index(0), left)
        return root

    def _sink(self, position: Expr, start: Expr, size: Expr) -> None:
        writer = self.writer
        place, child = writer.variable(start), writer.variable(start * 2 + 1)
        with writer.repeat(child.value < size):
            sibling = writer.let(tirx.Min(child.value + 1, index(size) - 1))
            child.set(tirx.Select(self.outranks(self[sibling], self[child.value]), sibling, child.value))
            sinks = writer.let(self.outranks(self[child.value], position))
            with writer.when(sinks):
                self[place.value] = self[child.value]
                place.set(child.value)
            child.set(tirx.Select(sinks, child.value * 2 + 1, index(size)))
        self[place.value] = position


def _greater(left: Expr, right: Expr) -> Expr:
    """NaN is greater than any number, so that the order is total."""
    if "float" not in element(left):
        return left > right
    return tirx.Or(left > right, tirx.And(tirx.Not(tirx.EQ(left, left)), tirx.EQ(right, right)))


def write_sorting(writer: Writer, kernel: Kernel, processor: Processor, parallel: int) -> None:
    assert isinstance(kernel.core, Sorting)
    (keys,), descending = kernel.inputs, kernel.core.largest
    *rows, count, width = keys.shape
    with writer.tasks(rows, parallel) as row:

        def follows(first: Expr, second: Expr) -> Expr:
            verdict = writer.variable(tirx.Select(first > second, index(1), index(0)))
            with writer.loop(width) as step:
                a, b = (writer.let(_read(writer, keys, *row, n, width - 1 - step)) for n in (first, second))
                a, b = (b, a) if descending else (a, b)
                verdict.set(
                    tirx.Select(
                        _greater(a, b), index(1), tirx.Select(_greater(b, a), index(0), verdict.value)
                    )
                )
            return verdict.value > 0

        heap = _Heap(writer, kernel, writer.let(dot(row, kernel.out.strides[:-1])), follows)
        with writer.loop(count) as position:
            heap[position] = position
        heap.arrange(count)
        with writer.loop(count) as step:
            left = writer.let(index(count) - 1 - step)
            heap[left] = heap.pop(left)


def write_suppression(writer: Writer, kernel: Kernel, processor: Processor, parallel: int) -> None:
    """Candidates wait in a heap at the row's start, and each that is kept goes to a place that it freed."""
    boxes, scores, *scalars = kernel.inputs
    *rows, count = scores.shape
    with writer.tasks(rows, parallel) as (image, label):
        most, overlap, threshold = (writer.let(_read(writer, view)) for view in scalars)

        def score(box: Expr) -> Expr:
            return writer.let(_read(writer, scores, image, label, box))

        def beats(first: Expr, second: Expr) -> Expr:
            a, b = score(first), score(second)
            return tirx.Or(a > b, tirx.And(tirx.EQ(a, b), first < second))

        def corners(box: Expr) -> list[Expr]:
            return [writer.let(_read(writer, boxes, image, box, side)) for side in range(4)]

        start = writer.let(dot([image, label], kernel.out.strides[:-1]))
        heap = _Heap(writer, kernel, start + 1, beats)
        waiting, kept = writer.variable(index(0)), writer.variable(index(0))
        with writer.loop(count) as box, writer.when(score(box) > threshold):
            heap[waiting.value] = box
            waiting.set(waiting.value + 1)
        heap.arrange(writer.let(waiting.value))
        with writer.repeat(tirx.And(waiting.value > 0, kept.value < most)):
            waiting.set(waiting.value - 1)
            best = heap.pop(writer.let(waiting.value))
            own, rival, survives = corners(best), writer.variable(index(0)), writer.variable(index(1))
            with writer.repeat(tirx.And(rival.value < kept.value, survives.value > 0)):
                with writer.when(
                    _exceeds(writer, own, corners(heap[index(count) - 1 - rival.value]), overlap)
                ):
                    survives.set(index(0))
                rival.set(rival.value + 1)
            with writer.when(survives.value > 0):
                heap[index(count) - 1 - kept.value] = best
                kept.set(kept.value + 1)
        writer.store(kernel.out.buffer, start, kept.value)


def _exceeds(writer: Writer, first: list[Expr], second: list[Expr], overlap: Expr) -> Expr:
    """Whether the intersection over the union does. A box without area suppresses none."""
    zero = number(0, overlap)
    sides = (tirx.Min(first[n + 2], second[n + 2]) - tirx.Max(first[n], second[n]) for n in (0, 1))
    height, width = (tirx.Max(side, zero) for side in sides)
    shared = writer.let(height * width)
    a, b = (writer.let((box[2] - box[0]) * (box[3] - box[1])) for box in (first, second))
    return tirx.And(shared > zero, tirx.Div(shared, a + b - shared) > overlap)
