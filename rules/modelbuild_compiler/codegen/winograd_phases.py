"""The products of a convolution of stride 2 by Winograd's points, and their transform back."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod

from modelbuild_compiler.codegen.contraction import panel_columns
from modelbuild_compiler.codegen.parted import tiles_in_block
from modelbuild_compiler.codegen.tile import Share, Source, Tile
from modelbuild_compiler.codegen.winograd import write_back
from modelbuild_compiler.codegen.writer import Expr, Variable, Writer, coordinates, dot, index, least
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Contraction, Kernel, WinogradPhases
from modelbuild_compiler.ir.winograd import grid_of, phased_matrices, planes
from modelbuild_compiler.sizes import Extent, typical, varies
from modelbuild_compiler.target.dot import dot_for
from modelbuild_compiler.target.processor import CACHE_LINE, Processor


@dataclass(frozen=True)
class _PointTile(Tile):
    """The sums at one point. Its taps are the phases, of which the last point along an axis has only one."""

    point: tuple[Expr, Expr]
    #: The offset of the next weights to fetch.
    cursor: Variable

    @contextmanager
    def _taps(self) -> Iterator[tuple[Expr, list[Source]]]:
        assert isinstance(self.kernel.core, WinogradPhases)
        writer, tiles, points = self.writer, self.kernel.inputs[0], self.kernel.core.tile + 1
        with writer.loops([least(points - at, 2) for at in self.point]) as phases:
            pairs = list(zip(self.point, phases, strict=True))
            matrix = [(at + 1) * (1 - phase) for at, phase in pairs]
            plane = [at + phase * points for at, phase in pairs]
            start = writer.let(dot([*plane, self.first], tiles.strides[:3]))
            sources: list[Source] = [
                (tiles.buffer, start + row * tiles.strides[2]) for row in range(self.rows)
            ]
            yield writer.let(dot(matrix, [points + 1, 1])), sources

    def _prefetch(self, origin: Expr, size: Extent, position: Expr, share: Share, steps: int = 1) -> None:
        """At an even pace, though most of the weights that it reads have been read before."""
        (tiles, packed), start = self.kernel.inputs, self.cursor.value
        count = ceil_div(steps * size, share.usual * prod(tiles.shape[:2]) * self.core.depth)
        for line in range(0, count, CACHE_LINE // packed.itemsize):
            self.writer.prefetch(packed.buffer, start + line)
        self.cursor.set(start + count)


def write(
    writer: Writer,
    kernel: Kernel,
    processor: Processor,
    vectors: int,
    rows: int,
    blocks: int,
    prefetch: int,
    unroll: int,
    parallel: int,
) -> None:
    """A task is a block of Winograd's tiles and a panel. Its sums at all points wait in the cache."""
    assert isinstance(kernel.core, WinogradPhases)
    (data, packed), points, step = (
        kernel.inputs,
        kernel.core.tile + 1,
        dot_for("float32", "float32", processor),
    )
    (*_, height, depth), span, grid = data.shape, vectors * step.lanes, grid_of(kernel, kernel.core.tile)
    tiles, back = ceil_div(height, rows), phased_matrices(kernel.core.tile)[2]
    block = ceil_div(typical(tiles), blocks)
    tile_at = partial(_PointTile, writer, kernel, Contraction(0, (), depth), step, 0, 0)
    with writer.tasks([ceil_div(tiles, block), packed.shape[0]], parallel) as (outer, panel):
        own = tiles_in_block(tiles, outer, block)
        for number, columns in enumerate(panel_columns(writer, panel, kernel.out.shape[-1], span), 1):
            pitch = ceil_div(columns, step.lanes) * step.lanes
            held = planes(-number, (points, points, block * rows, pitch), "float32")
            writer.borrow(held.buffer)
            cursor = writer.variable(index(panel * packed.strides[0] + 2 * packed.strides[1]))
            with writer.loops([points, points, own]) as (i, j, inner):
                first = writer.let(least((outer * block + inner) * rows, height - rows))
                tile = tile_at(first, rows, None, panel, columns, (i, j), cursor)
                share = Share(inner, block, block, prefetch) if prefetch else None
                tile.hold(
                    tile.accumulate(unroll, share), held.buffer, dot([i, j, inner * rows], held.strides[:3])
                )
            with writer.loops([own, rows]) as (inner, row):
                first = least((outer * block + inner) * rows, height - rows)
                place = [writer.let(at) for at in coordinates(writer.let(first + row), grid)]
                sums = held.slice(3, 0, columns)
                lanes = min(step.lanes, columns)
                write_back(
                    writer,
                    kernel,
                    back,
                    place,
                    sums,
                    [inner * rows + row],
                    lanes,
                    panel * span,
                    varies(kernel.out.shape[1]),
                )
