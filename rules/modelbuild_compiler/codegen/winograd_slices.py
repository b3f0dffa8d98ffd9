"""Winograd's products for few tiles, with the weights transformed a slice at a time into the first cache.

Each slice of a panel's channels is read from memory once, and its transformed weights never leave the core.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import gcd, prod

from tvm import tirx

from modelbuild_compiler.codegen.arithmetic import identity
from modelbuild_compiler.codegen.by_element import element
from modelbuild_compiler.codegen.dot import broadcast, multiply_add, widen
from modelbuild_compiler.codegen.tile import parts_of
from modelbuild_compiler.codegen.winograd_filter import across_columns, chosen, factors_of, runs_of_points
from modelbuild_compiler.codegen.writer import (
    Expr,
    Variable,
    Writer,
    coordinates,
    dot,
    index,
    last_start,
    spread,
    within,
)
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.ir.view import Buffer, View
from modelbuild_compiler.ir.winograd import points_of
from modelbuild_compiler.target.dot import Dot, dot_for
from modelbuild_compiler.target.processor import CACHE_LINE, Processor

#: The steps of one turn of the inner loop, which ARM loads at once. Products that are added apart take half.
_RUN = 4


def write(
    writer: Writer,
    kernel: Kernel,
    processor: Processor,
    rows: int,
    slices: int,
    parallel: int,
    lookahead: int = 0,
    block: int = 0,
) -> None:
    (tiles, weights), (count, _, height, _) = kernel.inputs, kernel.out.shape
    step, (panels, depth, _, _, pitch) = dot_for(tiles.dtype, weights.dtype, processor), weights.shape
    depth, span = depth // slices, pitch // step.group
    # One step more keeps the points' weights in different sets of the cache.
    staged = _scratch(-1, step.data, count, depth + 1, pitch)
    # Where sizes vary, a panel's tasks share the groups of `rows` tiles evenly, up to `block` each.
    groups = ceil_div(height, rows)
    held = _scratch(-2, step.result, count, count, block or groups, rows, span)
    blocks = parts_of(writer, groups, block) if block else 1
    with writer.tasks([blocks, panels], parallel) as (outer, panel):
        start, end = (
            writer.let(tirx.Div(index((outer + n) * index(groups)), index(blocks))) if block else n * groups
            for n in (0, 1)
        )
        own = writer.let(end - start)
        writer.borrow(staged.buffer)
        writer.borrow(held.buffer)
        with writer.loop(slices) as part:
            piece = _Slice(
                writer, kernel, step, panel, part, slices, depth, staged, held, bool(lookahead), start, own
            )
            with writer.loop(count) as i:
                piece.transform(i)
                with writer.loops([count, own]) as (j, group):
                    piece.multiply(i, j, group)


def _scratch(number: int, dtype: str, *shape: int) -> View:
    return View.dense(Buffer(number, prod(shape), dtype, False), shape)


@dataclass(frozen=True)
class _Slice:
    writer: Writer
    kernel: Kernel
    step: Dot
    panel: Expr
    part: Expr
    slices: int
    #: In steps.
    depth: int
    #: The transformed weights for one point of the rows.
    staged: View
    #: The sums of all points, between slices.
    held: View
    #: Whether each tile fetches the next one's data into the first cache.
    lookahead: bool
    #: The task's first group of tiles, and how many it has.
    start: Expr
    groups: Expr

    @property
    def _origin(self) -> Expr:
        weights = self.kernel.inputs[1]
        return weights.offset + dot([self.panel, self.part * self.depth], weights.strides[:2])

    @property
    def _chunk(self) -> int:
        """The weights in one vector."""
        return self.step.lanes * self.step.group

    def transform(self, i: Expr) -> None:
        writer, weights, staged, chunk = self.writer, self.kernel.inputs[1], self.staged, self._chunk
        count = staged.shape[0]
        point = writer.let(spread(chosen(writer, i, points_of(count - 2), staged.dtype), chunk))
        for first, length, alone in runs_of_points(count):
            with writer.when(within(i - first, length)), writer.loop(self.depth) as k:
                for column in range(0, staged.shape[-1], chunk):
                    tap = partial(self._tap, writer.let(self._origin + k * weights.strides[1] + column))
                    for j, weight in enumerate(across_columns(writer, tap, count, alone, point)):
                        writer.store(staged.buffer, dot([j, k, column], staged.strides), weight, chunk)

    def _tap(self, start: Expr, *place: int) -> Expr:
        weights = self.kernel.inputs[1]
        offset = start + dot(place, weights.strides[2:4])
        return widen(self.step, self.writer.load(weights.buffer, offset, self._chunk))

    def multiply(self, i: Expr, j: Expr, group: Expr) -> None:
        writer, out, held, lanes = self.writer, self.kernel.out, self.held, self.step.lanes
        (count, _, _, rows, span), first = held.shape, writer.let(self._first(group))
        place = writer.let(dot([i, j, group], held.strides[:3]))
        totals = {
            (row, column): writer.variable(identity("add", out.dtype, lanes))
            for row in range(rows)
            for column in range(0, span, lanes)
        }
        with writer.when(index(self.part) > 0):
            for (row, column), total in totals.items():
                total.set(writer.load(held.buffer, place + row * span + column, lanes))
        self._add(totals, i, j, group, first, writer.let((i * count + j) * self.groups + group))
        with writer.when(index(self.part) < self.slices - 1):
            for (row, column), total in totals.items():
                writer.store(held.buffer, place + row * span + column, total.value, lanes)
        with writer.when(index(self.part) >= self.slices - 1):
            # Doubled, the factors of F(2x2) are whole.
            factors = [each * (1 if out.dtype == "float32" else 2) for each in factors_of(count)]
            down, across = (chosen(writer, point, factors, out.dtype) for point in (i, j))
            factor = writer.let(spread(down * across, lanes))
            for (row, column), total in totals.items():
                offset = dot([i, j, first + row, self.panel * span + column], out.strides)
                writer.store(out.buffer, offset, total.value * factor, lanes)

    def _add(
        self, totals: dict[tuple[int, int], Variable], i: Expr, j: Expr, group: Expr, first: Expr, share: Expr
    ) -> None:
        """The inner loop. Meanwhile it fetches its `share` of the next slice."""
        writer, step, (tiles, weights), staged = self.writer, self.step, self.kernel.inputs, self.staged
        (rows, span), run = self.held.shape[3:], gcd(self.depth, _RUN if step.accumulates else _RUN // 2)
        data = writer.let(dot([i, j, first, self.part * self.depth * step.group], tiles.strides))
        passes = prod(self.held.shape[:2])
        pace = parts_of(writer, weights.strides[1], passes * self.groups)
        most = pace if isinstance(pace, int) else ceil_div(weights.strides[1], passes)
        ahead = writer.let(self._origin + self.depth * (weights.strides[1] + share * pace))
        following = self._data_after(i, j, group, share) if self.lookahead else None
        with writer.loop(self.depth // run) as outer:
            if following is not None:
                self._fetch(following, outer, run)
            for line in range(0, most * run, CACHE_LINE // weights.itemsize):
                writer.prefetch(weights.buffer, ahead + outer * (run * pace) + line)
            starts = [data + row * tiles.strides[2] + outer * (run * step.group) for row in range(rows)]
            for k, values in enumerate(self._in_every_lane(starts, run)):
                offset = dot([j, outer * run + k], staged.strides[:2])
                factors = {
                    column: writer.let(writer.load(staged.buffer, offset + column * step.group, self._chunk))
                    for column in range(0, span, step.lanes)
                }
                for (row, column), total in totals.items():
                    total.set(multiply_add(step, total.value, factors[column], values[row]))

    def _data_after(self, i: Expr, j: Expr, group: Expr, number: Expr) -> Expr:
        """The offset of the next tile's data. `number` is this one's place among the slice's."""
        if isinstance(self.groups, int):
            i, j, group = coordinates(self.writer.let(number + 1), self.held.shape[:3])
        else:
            # Dividing by a count that varies is slow. The planes are evenly spaced, so `j` may run over.
            is_last = self.writer.let(tirx.Cast("int64", index(group + 1) >= self.groups))
            j, group = j + is_last, (group + 1) * (1 - is_last)
        corner = [i, j, self._first(group), self.part * self.depth * self.step.group]
        return self.writer.let(dot(corner, self.kernel.inputs[0].strides))

    def _first(self, group: Expr) -> Expr:
        rows = self.held.shape[3]
        return last_start((self.start + group) * rows, self.kernel.out.shape[2], rows)

    def _fetch(self, start: Expr, turn: Expr, run: int) -> None:
        """As much of a tile's data as one turn uses. Its rows are too short for the processor to foresee."""
        tiles, rows = self.kernel.inputs[0], self.held.shape[3]
        line = CACHE_LINE // tiles.itemsize
        count = ceil_div(rows * run * self.step.group, line)
        for n in range(count):
            along, row = coordinates(turn * count + n, [self.depth * count, rows])
            self.writer.prefetch(tiles.buffer, start + row * tiles.strides[2] + along * line, level=1)

    def _in_every_lane(self, starts: list[Expr], run: int) -> Iterator[list[Expr]]:
        """For each of `run` steps, the data of every row."""
        writer, step, tiles = self.writer, self.step, self.kernel.inputs[0].buffer
        if step.by_element:
            loaded = [writer.let(writer.load(tiles, start, run)) for start in starts]
            return ([element(step, row, k) for row in loaded] for k in range(run))
        return (
            [broadcast(step, writer.load(tiles, start + k * step.group, step.group)) for start in starts]
            for k in range(run)
        )
