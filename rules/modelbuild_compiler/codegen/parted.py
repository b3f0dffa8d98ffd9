"""The loops of a product whose sum is kept apart for each tap of its first window."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from modelbuild_compiler.codegen.contraction import panel_columns
from modelbuild_compiler.codegen.tile import Share, Tile
from modelbuild_compiler.codegen.writer import Expr, Writer, index, least
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Contraction, Kernel
from modelbuild_compiler.ir.view import Buffer
from modelbuild_compiler.sizes import Extent, typical, varies
from modelbuild_compiler.target.dot import dot_for
from modelbuild_compiler.target.processor import Processor


@dataclass(frozen=True)
class Cell:
    """A vector of the product, whose first part is held `start` after its row's `place`."""

    row: Expr
    column: Expr
    lanes: int
    place: Expr
    start: Expr


@dataclass(frozen=True)
class Block:
    """The sums of one task: each of its `tiles` has `count` parts of `rows` by `columns`."""

    writer: Writer
    held: Buffer
    count: int
    tiles: Expr
    rows: int
    columns: int
    lanes: int
    first_row: Callable[[Expr], Expr]
    first_column: Expr

    def cells(self, unrolled: bool = False) -> Iterator[Cell]:
        """Writes the loops over them."""
        writer, (whole, rest) = self.writer, divmod(self.columns, self.lanes)
        with writer.loop(self.tiles) as tile:
            first = self.first_row(tile)
            with writer.loop(self.rows) as row:
                place = writer.let((tile * self.count * self.rows + row) * self._pitch)

                def cell(start: Expr, lanes: int) -> Cell:
                    return Cell(first + row, self.first_column + start, lanes, place, start)

                if unrolled:
                    yield from (cell(n * self.lanes, self.lanes) for n in range(whole))
                elif whole:
                    with writer.loop(whole) as n:
                        yield cell(n * self.lanes, self.lanes)
                if rest:
                    yield cell(whole * self.lanes, rest)

    def part(self, cell: Cell, number: Expr) -> Expr:
        return self.writer.let(self.writer.load(self.held, self._offset(cell, number), cell.lanes))

    def parts(self, cell: Cell) -> list[Expr]:
        return [self.part(cell, number) for number in range(self.count)]

    def replace(self, cell: Cell, number: int, value: Expr) -> None:
        self.writer.store(self.held, self._offset(cell, number), value, cell.lanes)

    @property
    def _pitch(self) -> int:
        return ceil_div(self.columns, self.lanes) * self.lanes

    def _offset(self, cell: Cell, number: Expr) -> Expr:
        return cell.place + number * self.rows * self._pitch + cell.start


def tiles_in_block(tiles: Extent, number: Expr, block: int) -> Expr:
    """The last may have fewer."""
    if varies(tiles):
        return least(index(tiles) - number * block, block)
    return least(tiles - number * block, block) if tiles % block else block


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
) -> Iterator[Block]:
    """A task is a block of rows and a panel of the `width`. Its caller stores what it gives."""
    (data, packed, *others), (first_window, *windows) = kernel.inputs, product.windows
    step, count = dot_for("float32", "float32", processor), first_window.kernel
    height, span = prod(product.rows_of(data)), vectors * step.lanes
    tiles = ceil_div(height, rows)
    block, passes = (
        ceil_div(typical(tiles), blocks),
        max(1, slices * prod(window.kernel for window in windows)),
    )
    # To a tile, the parts are a batch of products.
    batch = replace(kernel, inputs=(data.move(-2 - len(windows), 0), packed.move(1, 0), *others))
    tile_at = partial(Tile, writer, batch, Contraction(1, tuple(windows), product.depth), step, lookahead)

    with writer.tasks([ceil_div(tiles, block), packed.shape[0]], parallel) as (outer, panel):
        writer.borrow(held := Buffer(-1, block * rows * span * count, "float32", False))
        own = tiles_in_block(tiles, outer, block)

        def first_row(inner: Expr) -> Expr:
            return writer.let(least((outer * block + inner) * rows, height - rows))

        for columns in panel_columns(writer, panel, width, span):
            pitch = ceil_div(columns, step.lanes) * step.lanes
            with writer.loops([count, passes, own]) as (part, piece, inner):
                tile = tile_at(part, first_row(inner), rows, None, panel, columns)
                place = writer.let((inner * count + part) * rows * pitch)
                share = Share(inner, block, block, prefetch) if prefetch else None
                if slices:
                    tile.add_slice(piece, slices, unroll, share, held, place)
                else:
                    tile.hold(tile.accumulate(unroll, share), held, place)
            yield Block(writer, held, count, own, rows, columns, step.lanes, first_row, panel * span)
