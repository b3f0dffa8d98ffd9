"""The loops of a product whose sum is kept apart for each tap of its first window."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from modelbuild_compiler.codegen.contraction import panel_columns
from modelbuild_compiler.codegen.tile import Share, Tile
from modelbuild_compiler.codegen.writer import Expr, Writer, least
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Contraction, Kernel
from modelbuild_compiler.ir.view import Buffer
from modelbuild_compiler.target.dot import dot_for
from modelbuild_compiler.target.processor import Processor


@dataclass(frozen=True)
class Sums:
    """A vector of the product, as one value for each part."""

    row: Expr
    column: Expr
    lanes: int
    parts: list[Expr]


def parted_sums(
    writer: Writer,
    kernel: Kernel,
    product: Contraction,
    width: int,
    processor: Processor,
    vectors: int,
    rows: int,
    blocks: int,
    prefetch: int,
    unroll: int,
    parallel: int,
    slices: int = 0,
    lookahead: int = 0,
) -> Iterator[Sums]:
    """A task is a block of rows and a panel of the `width`. Its caller stores what it gives."""
    (data, packed, *others), (first_window, *windows) = kernel.inputs, product.windows
    step, count = dot_for("float32", "float32", processor), first_window.kernel
    height, span = prod(product.rows_of(data)), vectors * step.lanes
    tiles = ceil_div(height, rows)
    block, passes = ceil_div(tiles, blocks), max(1, slices * prod(window.kernel for window in windows))
    # To a tile, the parts are a batch of products.
    batch = replace(kernel, inputs=(data.move(-2 - len(windows), 0), packed.move(1, 0), *others))
    tile_at = partial(Tile, writer, batch, Contraction(1, tuple(windows), product.depth), step, lookahead)

    with writer.tasks([ceil_div(tiles, block), packed.shape[0]], parallel) as (outer, panel):
        writer.borrow(held := Buffer(-1, block * rows * span * count, "float32", False))
        own = least(tiles - outer * block, block) if tiles % block else block
        for columns in panel_columns(writer, panel, width, span):
            pitch = ceil_div(columns, step.lanes) * step.lanes
            with writer.loops([count, passes, own]) as (part, piece, inner):
                first = writer.let(least((outer * block + inner) * rows, height - rows))
                tile = tile_at(part, first, rows, None, panel, columns)
                place = writer.let((inner * count + part) * rows * pitch)
                share = Share(inner, block, block, prefetch) if prefetch else None
                if slices:
                    tile.add_slice(piece, slices, unroll, share, held, place)
                else:
                    tile.hold(tile.accumulate(unroll, share), held, place)
            with writer.loop(own) as inner:
                first = writer.let(least((outer * block + inner) * rows, height - rows))
                with writer.loop(rows) as row:
                    place = writer.let((inner * count * rows + row) * pitch)
                    for start, lanes in _vectors(writer, columns, step.lanes):
                        offsets = (place + part * rows * pitch + start for part in range(count))
                        parts = [writer.let(writer.load(held, offset, lanes)) for offset in offsets]
                        yield Sums(first + row, panel * span + start, lanes, parts)


def _vectors(writer: Writer, columns: int, lanes: int) -> Iterator[tuple[Expr, int]]:
    whole, rest = divmod(columns, lanes)
    if whole:
        with writer.loop(whole) as n:
            yield n * lanes, lanes
    if rest:
        yield whole * lanes, rest
