"""Winograd's products for few tiles, with the weights transformed a slice at a time into the first cache.

Each slice of a panel's channels is read from memory once, and its transformed weights never leave the core.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import gcd

from modelbuild_compiler.codegen.arithmetic import identity
from modelbuild_compiler.codegen.by_element import element
from modelbuild_compiler.codegen.winograd_filter import across_columns, chosen, factors_of, runs_of_points
from modelbuild_compiler.codegen.writer import Expr, Writer, dot, index, least, spread, within
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.ir.view import Buffer, View
from modelbuild_compiler.ir.winograd import points_of
from modelbuild_compiler.target.dot import Dot, dot_for
from modelbuild_compiler.target.processor import CACHE_LINE, Processor

#: The steps of one turn of the inner loop, which ARM loads at once.
_RUN = 4


def write(
    writer: Writer, kernel: Kernel, processor: Processor, rows: int, slices: int, parallel: int
) -> None:
    (panels, depth, _, _, span), (count, _, tiles, _) = kernel.inputs[1].shape, kernel.out.shape
    groups, depth = ceil_div(tiles, rows), depth // slices
    step = dot_for("float32", "float32", processor)
    # The transformed weights of one point of the rows, and the sums of all points.
    staged = View.dense(Buffer(-1, count * (depth + 1) * span, "float32", False), (count, depth + 1, span))
    held = View.dense(
        Buffer(-2, count * count * groups * rows * span, "float32", False), (count, count, groups, rows, span)
    )
    with writer.tasks([panels], parallel) as (panel,):
        writer.borrow(staged.buffer)
        writer.borrow(held.buffer)
        with writer.loop(slices) as part:
            piece = _Slice(writer, kernel, step, panel, part, slices, depth, staged, held)
            with writer.loop(count) as i:
                piece.transform(i)
                with writer.loops([count, groups]) as (j, group):
                    piece.multiply(i, j, group)


@dataclass(frozen=True)
class _Slice:
    writer: Writer
    kernel: Kernel
    step: Dot
    panel: Expr
    part: Expr
    slices: int
    depth: int
    staged: View
    held: View

    @property
    def _origin(self) -> Expr:
        weights = self.kernel.inputs[1]
        return weights.offset + dot([self.panel, self.part * self.depth], weights.strides[:2])

    def transform(self, i: Expr) -> None:
        writer, weights, staged, lanes = self.writer, self.kernel.inputs[1], self.staged, self.step.lanes
        count = staged.shape[0]
        point = writer.let(spread(chosen(writer, i, points_of(count - 2)), lanes))
        for first, length, alone in runs_of_points(count):
            with writer.when(within(i - first, length)), writer.loop(self.depth) as k:
                for column in range(0, staged.shape[-1], lanes):
                    tap = partial(self._tap, writer.let(self._origin + k * weights.strides[1] + column))
                    for j, weight in enumerate(across_columns(writer, tap, count, alone, point)):
                        writer.store(staged.buffer, dot([j, k, column], staged.strides), weight, lanes)

    def _tap(self, start: Expr, *place: int) -> Expr:
        weights = self.kernel.inputs[1]
        return self.writer.load(weights.buffer, start + dot(place, weights.strides[2:4]), self.step.lanes)

    def multiply(self, i: Expr, j: Expr, group: Expr) -> None:
        writer, (tiles, weights), out = self.writer, self.kernel.inputs, self.kernel.out
        (count, _, groups, rows, span), lanes = self.held.shape, self.step.lanes
        first = writer.let(least(group * rows, out.shape[2] - rows))
        place = writer.let(dot([i, j, group], self.held.strides[:3]))
        totals = {
            (row, column): writer.variable(identity("add", "float32", lanes))
            for row in range(rows)
            for column in range(0, span, lanes)
        }
        with writer.when(index(self.part) > 0):
            for (row, column), total in totals.items():
                total.set(writer.load(self.held.buffer, place + row * span + column, lanes))

        data = writer.let(dot([i, j, first, self.part * self.depth], tiles.strides))
        # Each tile fetches its share of the next slice.
        number, run = writer.let((i * count + j) * groups + group), gcd(self.depth, _RUN)
        pace = ceil_div(weights.strides[1], count * count * groups)
        ahead = writer.let(self._origin + self.depth * (weights.strides[1] + number * pace))
        with writer.loop(self.depth // run) as outer:
            for line in range(0, pace * run, CACHE_LINE // weights.itemsize):
                writer.prefetch(weights.buffer, ahead + outer * (run * pace) + line)
            starts = [data + row * tiles.strides[2] + outer * run for row in range(rows)]
            for k, values in enumerate(self._in_every_lane(starts, run)):
                offset = dot([j, outer * run + k], self.staged.strides[:2])
                factors = {
                    column: writer.let(writer.load(self.staged.buffer, offset + column, lanes))
                    for column in range(0, span, lanes)
                }
                for (row, column), total in totals.items():
                    total.set(factors[column] * values[row] + total.value)

        with writer.when(index(self.part) < self.slices - 1):
            for (row, column), total in totals.items():
                writer.store(self.held.buffer, place + row * span + column, total.value, lanes)
        with writer.when(index(self.part) >= self.slices - 1):
            down, across = (chosen(writer, point, factors_of(count)) for point in (i, j))
            factor = writer.let(spread(down * across, lanes))
            for (row, column), total in totals.items():
                offset = dot([i, j, first + row, self.panel * span + column], out.strides)
                writer.store(out.buffer, offset, total.value * factor, lanes)

    def _in_every_lane(self, starts: list[Expr], run: int) -> Iterator[list[Expr]]:
        """For each of `run` steps, the data of every row."""
        writer, tiles = self.writer, self.kernel.inputs[0].buffer
        if self.step.by_element:
            loaded = [writer.let(writer.load(tiles, start, run)) for start in starts]
            return ([element(self.step, row, k) for row in loaded] for k in range(run))
        return ([spread(writer.load(tiles, at + k), self.step.lanes) for at in starts] for k in range(run))
