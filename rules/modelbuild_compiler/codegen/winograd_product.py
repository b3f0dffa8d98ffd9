"""Winograd's products for few tiles, with each weight transformed in registers as it is used."""

from dataclasses import dataclass
from math import prod

from tvm import tirx

from modelbuild_compiler.codegen.arithmetic import identity
from modelbuild_compiler.codegen.tile import Totals, parts_of
from modelbuild_compiler.codegen.winograd_filter import across_columns, chosen, factors_of, runs_of_points
from modelbuild_compiler.codegen.writer import (
    Expr,
    Writer,
    dot,
    index,
    last_start,
    least,
    scalar,
    spread,
)
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.ir.view import Buffer, View
from modelbuild_compiler.ir.winograd import is_needed, points_of
from modelbuild_compiler.sizes import varies
from modelbuild_compiler.target.processor import CACHE_LINE, Processor

#: How many slices before its use a weight is fetched.
_SLICES_AHEAD = 2


def write(
    writer: Writer,
    kernel: Kernel,
    processor: Processor,
    rows: int,
    parallel: int,
    slices: int = 0,
    block: int = 0,
    low: int = 0,
    narrow: int = 0,
) -> None:
    """A group is `rows` tiles. `low` and `narrow` have a bit for each, as `is_needed` takes them."""
    if slices:
        _write_sliced(writer, kernel, rows, parallel, slices, block, (low, narrow))
        return
    count, groups = kernel.out.shape[0], ceil_div(kernel.out.shape[2], rows)
    panels, depth, *_ = kernel.inputs[1].shape
    with writer.tasks([panels], parallel) as (panel,):
        for start, passes, alone in runs_of_points(count):
            with writer.loops([passes, groups]) as (step, group):
                point, factor = _point_and_factor(writer, count, start, passes, step)
                first = writer.let(least(group * rows, kernel.out.shape[2] - rows))
                tile = _Tile(writer, kernel, panel, start + step, first, rows, alone)
                totals, pace = tile.zeros(), ceil_div(kernel.inputs[1].strides[1], count * groups)
                fetching = _Fetching(panel + 1, ((start + step) * groups + group) * depth, pace, pace)
                tile.add(totals, point, 0, depth, fetching)
                tile.store(totals, factor)


def _write_sliced(
    writer: Writer, kernel: Kernel, rows: int, parallel: int, slices: int, block: int, short: tuple[int, int]
) -> None:
    """A `block` of groups meets a slice of a panel at all the points, while that is in the first cache."""
    (count, _, height, _), (panels, whole_depth, _, _, lanes) = kernel.out.shape, kernel.inputs[1].shape
    groups, depth, pitch = ceil_div(height, rows), whole_depth // slices, kernel.inputs[1].strides[1]
    shape = (block, count, count, rows, lanes)
    held = View.dense(Buffer(-1, prod(shape), "float32", False), shape)
    with writer.tasks([ceil_div(groups, block), panels], parallel) as (outer, panel):
        writer.borrow(held.buffer)
        is_ragged = varies(groups) or groups % block
        own = writer.let(least(index(groups) - outer * block, block)) if is_ragged else block
        pace = parts_of(writer, pitch, count * own)
        most = ceil_div(pitch, count) if is_ragged else pace
        with writer.loops([slices, own]) as (part, group):
            first = writer.let(last_start((outer * block + group) * rows, height, rows))
            ahead = writer.let((part + _SLICES_AHEAD) * depth * pitch)
            for start, passes, alone in runs_of_points(count):
                with writer.loop(passes) as step:
                    i, (point, factor) = start + step, _point_and_factor(writer, count, start, passes, step)
                    tile = _Tile(writer, kernel, panel, i, first, rows, alone, short)
                    totals, place = tile.zeros(), writer.let(dot([group, i], held.strides[:2]))
                    cells = [
                        (place + dot(at, held.strides[2:4]), totals[at[0]][at[1]]) for at in tile.needed()
                    ]
                    with writer.when(index(part) > 0):
                        for offset, total in cells:
                            total.set(writer.load(held.buffer, offset, lanes))
                    fetching = _Fetching(panel, (group * count + i) * depth, pace, most, ahead)
                    tile.add(totals, point, part * depth, depth, fetching)
                    with writer.when(index(part) < slices - 1):
                        for offset, total in cells:
                            writer.store(held.buffer, offset, total.value, lanes)
                    with writer.when(index(part) >= slices - 1):
                        tile.store(totals, factor)


def _point_and_factor(writer: Writer, count: int, start: int, passes: int, step: Expr) -> list[Expr]:
    choices = [*points_of(count - 2), 0], factors_of(count)
    return [chosen(writer, step, each[start:][:passes]) for each in choices]


@dataclass(frozen=True)
class _Fetching:
    """The passes over some weights take turns to fetch later ones, which begin at `offset` in `panel`."""

    panel: Expr
    #: The steps of the earlier passes.
    before: Expr
    #: The weights that each step has to fetch, and the most that this may be.
    pace: Expr
    most: int
    offset: Expr = None


@dataclass(frozen=True)
class _Tile:
    """The sums of a group, from its tile `first` on, at point `i` of the rows and all of the columns."""

    writer: Writer
    kernel: Kernel
    panel: Expr
    i: Expr
    first: Expr
    rows: int
    alone: int | None
    short: tuple[int, int] = (0, 0)

    def zeros(self) -> Totals:
        zero, count = identity("add", "float32", self.kernel.inputs[1].shape[-1]), self.kernel.out.shape[0]
        return [[self.writer.variable(zero) for _ in range(self.rows)] for _ in range(count)]

    def needed(self) -> list[tuple[int, int]]:
        """By the point of the columns, and the tile."""
        count = self.kernel.out.shape[0]
        return [
            (j, row)
            for j in range(count)
            for row in range(self.rows)
            if is_needed(row, self.alone == 2, j == count - 1, *self.short)
        ]

    def add(self, totals: Totals, point: Expr, start: Expr, depth: int, fetching: _Fetching) -> None:
        """For `depth` channels from `start`."""
        writer, (tiles, weights), needed = self.writer, self.kernel.inputs, self.needed()
        lanes = weights.shape[-1]
        origin = writer.let(dot([self.i, 0, self.first], tiles.strides[:3]))
        point = writer.let(spread(point, lanes))
        with writer.loop(depth) as step:
            k = start + step
            ahead = weights.offset + fetching.panel * weights.strides[0]
            ahead = ahead + (fetching.before + step) * fetching.pace
            ahead = ahead if fetching.offset is None else ahead + fetching.offset
            for line in range(0, fetching.most, CACHE_LINE // weights.itemsize):
                writer.prefetch(weights.buffer, ahead + line)

            def tap(row: int, column: int, k: Expr = k) -> Expr:
                offset = weights.offset + dot([self.panel, k, row, column], weights.strides[:4])
                return writer.load(weights.buffer, offset, lanes)

            for j, weight in enumerate(across_columns(writer, tap, len(totals), self.alone, point)):
                for row, total in enumerate(totals[j]):
                    if (j, row) in needed:
                        value = writer.load(tiles.buffer, origin + k + dot([j, row], tiles.strides[1:3]))
                        total.set(spread(value, lanes) * weight + total.value)

    def store(self, totals: Totals, factor: Expr) -> None:
        writer, out, panel, lanes = self.writer, self.kernel.out, self.panel, self.kernel.inputs[1].shape[-1]
        whole, rest = divmod(out.shape[-1], lanes)
        cases = (lanes, index(panel) < whole), (rest, index(panel) >= whole)
        for width, applies in cases[: 1 + bool(rest)]:
            with writer.when(applies if rest else True):
                for j, (sums, own) in enumerate(zip(totals, factors_of(len(totals)), strict=True)):
                    for row, total in enumerate(sums):
                        value = total.value * spread(factor * scalar(own, "float32"), lanes)
                        value = value if width == lanes else tirx.Shuffle([value], list(range(width)))
                        offset = dot([self.i, j, self.first + row, panel * lanes], out.strides)
                        writer.store(out.buffer, offset, value, width)
