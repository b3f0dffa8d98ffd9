"""Matrix products and convolutions of every rank, as one loop nest around a register tile."""

from collections.abc import Iterator
from functools import partial
from math import prod

from tvm import tirx

from modelbuild_compiler.codegen.region import Region
from modelbuild_compiler.codegen.tile import Share, Tile, parts_of
from modelbuild_compiler.codegen.writer import Expr, Writer, at_least, every, index, least
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Contraction, Kernel
from modelbuild_compiler.ir.view import Buffer
from modelbuild_compiler.schedule.contraction import cached_blocks, cached_tiles, low_rows
from modelbuild_compiler.sizes import Extent, larger, typical, varies
from modelbuild_compiler.target.dot import dot_for, integer_dot, paired_dot
from modelbuild_compiler.target.processor import Processor

#: The number of the buffer in which a block's sums wait between slices. Winograd's bands have -1 and -2.
_HELD = -3


def write(
    writer: Writer,
    kernel: Kernel,
    processor: Processor,
    reduction_lanes: int,
    vectors: int,
    rows: int,
    blocks: int,
    prefetch: int,
    unroll: int,
    inline: int,
    parallel: int,
    slices: int = 0,
    lookahead: int = 0,
    paired: int = 0,
    region: Region | None = None,
) -> None:
    assert isinstance(kernel.core, Contraction)
    data, packed, *_ = kernel.inputs
    # Winograd's transform widens int8 weights, and their products are still summed in 32 bits.
    widened = data.dtype == "int16" and any(t.op == "core" and t.dtype == "int32" for t in kernel.formula)
    step = (
        integer_dot(processor) if widened else dot_for(data.dtype, packed.dtype, processor, reduction_lanes)
    )
    step, batch = paired_dot(processor) if paired else step, kernel.core.batch
    height, width = region.rows if region else prod(kernel.out.shape[batch:-1]), kernel.out.shape[-1]
    tiles, span = ceil_div(height, rows), vectors * step.lanes
    panels = ceil_div(region.columns, span) if region else packed.shape[batch]
    top, left = (region.row, region.column // span) if region else (0, 0)
    is_ranged = varies(height)
    if is_ranged and packed.shape[batch] != 1:
        cached = (
            ceil_div(tiles, cached_tiles(kernel, processor, rows))
            if slices
            else cached_blocks(kernel, processor)
        )
        blocks = ceil_div(larger(1, cached), blocks) * blocks
    usual = max(1, ceil_div(typical(tiles), typical(blocks)))
    block = parts_of(writer, tiles, blocks)
    extents = [prod(kernel.out.shape[:batch]), parts_of(writer, tiles, block), panels, block]
    tile_at = partial(Tile, writer, kernel, kernel.core, step, lookahead)

    if slices:
        # All of a block's tiles meet one slice of a panel before any meets the next.
        held_tiles = cached_tiles(kernel, processor, rows) if is_ranged else block
        with writer.tasks(extents[:3], parallel) as (matrix, outer, panel):
            panel = left + panel
            writer.borrow(held := Buffer(_HELD, held_tiles * rows * span, step.result, False))
            passes = slices * prod(window.kernel for window in kernel.core.windows)
            count = least(index(tiles) - outer * block, block) if is_ranged or tiles % block else block
            for columns in panel_columns(writer, panel, width, span):
                with writer.loops([passes, count]) as (part, inner):
                    # Where the height varies, the last tile repeats the last row.
                    first = (outer * block + inner) * rows
                    first, last = (first, height - 1) if is_ranged else (least(first, height - rows), None)
                    tile = tile_at(matrix, top + writer.let(first), rows, last, panel, columns)
                    share = Share(inner, block, usual, prefetch) if prefetch else None
                    tile.add_slice(part, slices, unroll, share, held, inner * rows * span)
                    with writer.when(part >= passes - 1):
                        tile.store_held(held, inner * rows * span, panel * span, step.lanes)
        return

    with writer.tasks(extents, parallel) as (matrix, outer, panel, inner):
        number, panel = outer * block + inner, left + panel
        ragged = not isinstance(block, int) or tiles % block
        with writer.when(index(number) < index(tiles) if varies(tiles) else not ragged or number < tiles):
            for first, count, last in _rows(writer, number, height, rows):
                for columns in panel_columns(writer, panel, width, span):
                    tile = tile_at(matrix, top + first, count, last, panel, columns)
                    share = Share(inner, block, usual, prefetch) if prefetch else None
                    totals = tile.accumulate(unroll, share)
                    tile.store(totals, panel * span, bool(inline) and last is None)


def _rows(writer: Writer, number: Expr, height: Extent, rows: int) -> Iterator[tuple[Expr, int, Expr | None]]:
    """Each tile's first row and its rows. One that may overhang also has the last row, which it repeats.

    The last tile overlaps the one before, so none is partial. Where the height varies, a few rows are served
    by lower tiles instead.
    """
    lower_rows = low_rows(height, rows)
    left = index(height) - number * rows
    whole = every([at_least(height, rows), left > lower_rows if lower_rows > 1 else True])
    if whole is True:
        yield writer.let(least(number * rows, height - rows)), rows, None
        return
    with writer.when(whole):
        yield writer.let(least(number * rows, height - rows)), rows, None
    with (
        writer.when(whole is False or tirx.Not(whole)),
        writer.loop(parts_of(writer, left, lower_rows)) as n,
    ):
        yield writer.let(number * rows + n * lower_rows), lower_rows, height - 1


def panel_columns(writer: Writer, panel: Expr, width: Extent, span: int) -> Iterator[int]:
    """The columns that a tile computes. Where the width varies, the last panel's padding is among them."""
    if varies(width):
        yield span
        return
    full, rest = divmod(width, span)
    for columns, applies in ((span, panel < full), (rest, panel >= full)):
        if columns and columns <= width:
            with writer.when(applies if full and rest else True):
                yield columns
