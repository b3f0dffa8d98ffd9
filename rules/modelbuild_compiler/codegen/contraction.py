"""Matrix products and convolutions of every rank, as one register-tiled loop nest.

A tile is `rows` results (pixels, tokens) by `vectors` vectors of output channels. The weights are packed in
panels of one tile's width, which the inner loop reads straight through. The data is read where it lies: for
each tap, every row of the tile points at its pixel, or at one row of padding that all share.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from tvm import tirx

from modelbuild_compiler.codegen import by_element
from modelbuild_compiler.codegen.arithmetic import add_lanes, finish, identity
from modelbuild_compiler.codegen.dot import broadcast, multiply_add, widen
from modelbuild_compiler.codegen.writer import (
    Expr,
    Writer,
    at_least,
    coordinates,
    dot,
    every,
    flat_offset,
    index,
    lanes_of,
    least,
    spread,
    within,
)
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Contraction, Kernel
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.schedule.contraction import NEAR_IF_ALONE, cached_blocks, low_rows
from modelbuild_compiler.sizes import Extent, larger, typical, varies
from modelbuild_compiler.target.dot import Dot, dot_for, integer_dot
from modelbuild_compiler.target.processor import CACHE_LINE, STREAM_AHEAD, Processor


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
) -> None:
    assert isinstance(kernel.core, Contraction)
    data, packed, *_ = kernel.inputs
    # Winograd's transform widens int8 weights, and their products are still summed in 32 bits.
    widened = data.dtype == "int16" and any(t.op == "core" and t.dtype == "int32" for t in kernel.formula)
    step = (
        integer_dot(processor) if widened else dot_for(data.dtype, packed.dtype, processor, reduction_lanes)
    )
    batch = kernel.core.batch
    height, width = prod(kernel.out.shape[batch:-1]), kernel.out.shape[-1]
    tiles, span = ceil_div(height, rows), vectors * step.lanes
    if varies(height) and packed.shape[batch] != 1:
        blocks = ceil_div(larger(1, cached_blocks(kernel, processor)), blocks) * blocks
    usual = max(1, ceil_div(typical(tiles), typical(blocks)))
    block = _ceil_div(writer, tiles, blocks)
    extents = [prod(kernel.out.shape[:batch]), _ceil_div(writer, tiles, block), packed.shape[batch], block]

    with writer.tasks(extents, parallel) as (matrix, outer, panel, inner):
        number = outer * block + inner
        ragged = not isinstance(block, int) or tiles % block
        with writer.when(index(number) < index(tiles) if varies(tiles) else not ragged or number < tiles):
            for first, count, last in _rows(writer, number, height, rows):
                for columns in _columns(writer, panel, width, span):
                    tile = _Tile(
                        writer, kernel, kernel.core, step, matrix, first, count, last, panel, columns
                    )
                    share = _Share(inner, block, usual, prefetch == NEAR_IF_ALONE) if prefetch else None
                    totals = tile.accumulate(unroll, share)
                    tile.store(totals, panel * span, bool(inline) and last is None)


def _ceil_div(writer: Writer, count: Expr, size: Expr) -> Expr:
    """Of positive values. Unlike a formula of sizes, it costs the compiler no reasoning about bounds."""
    if isinstance(count, int) and isinstance(size, int):
        return ceil_div(count, size)
    return writer.let(tirx.Div(index(count) + index(size) - 1, index(size)))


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
        writer.loop(_ceil_div(writer, left, lower_rows)) as n,
    ):
        yield writer.let(number * rows + n * lower_rows), lower_rows, height - 1


def _columns(writer: Writer, panel: Expr, width: Extent, span: int) -> Iterator[int]:
    """The columns that a tile computes. Where the width varies, the last panel's padding is among them."""
    if varies(width):
        yield span
        return
    full, rest = divmod(width, span)
    for columns, applies in ((span, panel < full), (rest, panel >= full)):
        if columns and columns <= width:
            with writer.when(applies if full and rest else True):
                yield columns


@dataclass(frozen=True)
class _Share:
    """Which of how many, and usually how many, parts of the next panel a tile prefetches."""

    part: Expr
    parts: Expr
    usual: int
    near_if_alone: bool


@dataclass(frozen=True)
class _Tile:
    writer: Writer
    kernel: Kernel
    core: Contraction
    step: Dot
    matrix: Expr
    first: Expr
    rows: int
    last: Expr | None
    panel: Expr
    columns: int

    def accumulate(self, unroll: int, share: _Share | None) -> list[list[Expr]]:
        writer, step = self.writer, self.step
        if step.by_element:
            return self._accumulate_by_element(share)
        data, packed, *_ = self.kernel.inputs
        vectors, chunk = ceil_div(self.columns, step.lanes), step.lanes * step.group
        zero = identity("add", step.result, step.sum_lanes)
        totals = [[writer.variable(zero) for _ in range(vectors)] for _ in range(self.rows)]
        origin = self._origin()
        pitch, depth = prod(packed.shape[-2:]), self.core.depth // step.group

        with self._taps() as (tap, sources), writer.loop(depth // unroll) as outer:
            for inner in range(unroll):
                k = outer * unroll + inner
                position = writer.let(tap * depth + k)
                if share is not None:
                    self._prefetch(origin, position, share)
                start = writer.let(origin + position * pitch)
                weights = [
                    writer.let(widen(step, writer.load(packed.buffer, start + n * chunk, chunk)))
                    for n in range(vectors)
                ]
                for (source, offset), sums in zip(sources, totals, strict=True):
                    group = writer.load(source, offset + k * (step.group * data.strides[-1]), step.group)
                    value = writer.let(broadcast(step, group))
                    for total, factor in zip(sums, weights, strict=True):
                        total.set(multiply_add(step, total.value, value, factor))
        values = [[total.value for total in sums] for sums in totals]
        return values if step.sum_lanes == step.lanes else [[add_lanes(writer, row)] for row in values]

    def _accumulate_by_element(self, share: _Share | None) -> list[list[Expr]]:
        writer, step, (data, packed, *_) = self.writer, self.step, self.kernel.inputs
        pitch, depth, stride = prod(packed.shape[-2:]), self.core.depth // step.group, data.strides[-1]
        taps, vectors = prod(w.kernel for w in self.core.windows), ceil_div(self.columns, step.lanes)
        sums, origin = by_element.sums_for(writer, step, self.rows, vectors, taps, depth), self._origin()
        with self._taps() as (tap, sources):

            def rows(k: Expr, steps: int) -> list[Expr]:
                start, lanes = k * (step.group * stride), steps * step.group
                return [spread(writer.load(row, at + start, lanes, stride), lanes) for row, at in sources]

            def weights(k: Expr, start: int, lanes: int) -> Expr:
                return writer.load(packed.buffer, origin + (tap * depth + k) * pitch + start, lanes)

            def prefetch(k: Expr, steps: int) -> None:
                if share is not None:
                    self._prefetch(origin, tap * depth + k, share, steps)

            sums.add(tap, by_element.Operands(rows, weights, prefetch))
        # ARM narrows two registers into one, so results of 8 and 16 bits are finished a row at a time.
        is_narrow = self.kernel.out.itemsize < 4 and vectors > 1 and not varies(self.kernel.out.shape[-1])
        lanes = list(range(vectors * step.lanes))
        return [[tirx.Shuffle(row, lanes)] if is_narrow else row for row in sums.values()]

    def _origin(self) -> Expr:
        """The offset of the panel."""
        packed, batch = self.kernel.inputs[1], self.core.batch
        return self.writer.let(
            packed.offset + flat_offset(packed, 0, batch, self.matrix) + self.panel * packed.strides[batch]
        )

    @contextmanager
    def _taps(self) -> Iterator[tuple[Expr, list[tuple[tirx.Buffer, Expr]]]]:
        """The loops over the taps. Gives a tap's number, and what each row reads there."""
        kernels = [window.kernel for window in self.core.windows]
        corners = [self._corner(self._row(row)) for row in range(self.rows)]
        with self.writer.loops(kernels) as taps:
            sources = [self._source(*corner, taps) for corner in corners]
            yield dot(taps, [prod(kernels[axis + 1 :]) for axis in range(len(kernels))]), sources

    def _row(self, row: Expr) -> Expr:
        return self.first + row if self.last is None else least(self.first + row, self.last)

    def _stored_rows(self) -> Expr:
        """A count that LLVM does not know also keeps it from copying the formula for each row."""
        height = prod(self.kernel.out.shape[self.core.batch : -1])
        return least(self.rows, height - self.first) if varies(height) else self.rows

    def _corner(self, row: Expr) -> tuple[Expr, list[Expr]]:
        """Where a row's first tap lies: as an offset in the data, and along each window."""
        data, windows, batch = self.kernel.inputs[0], self.core.windows, self.core.batch
        space = data.rank - 1 - len(windows)
        plain, *results = coordinates(
            self.writer.let(row), [prod(data.shape[batch:space]), *(w.count for w in windows)]
        )
        corner = [self.writer.let(w.source(at, 0)) for w, at in zip(windows, results, strict=True)]
        offset = (
            data.offset + flat_offset(data, 0, batch, self.matrix) + flat_offset(data, batch, space, plain)
        )
        return self.writer.let(offset + dot(corner, data.strides[space:-1])), corner

    def _source(self, offset: Expr, corner: list[Expr], taps: list[Expr]) -> tuple[tirx.Buffer, Expr]:
        """The array, and the offset in it, of the K elements that a row reads at one tap."""
        writer, windows = self.writer, self.core.windows
        data, _, *padding = self.kernel.inputs
        moves = [tap * window.dilation for tap, window in zip(taps, windows, strict=True)]
        offset = offset + dot(moves, data.strides[data.rank - 1 - len(windows) : -1])
        inside = every(
            [
                within(at + move, w.size)
                for w, at, move in zip(windows, corner, moves, strict=True)
                if w.padded
            ]
        )
        if inside is True:
            return data.buffer, writer.let(offset)
        addresses = writer.address(data.buffer, offset), writer.address(padding[0].buffer, padding[0].offset)
        return writer.pointer(
            addresses[1] if inside is False else tirx.Select(inside, *addresses), data.dtype
        ), 0

    def _prefetch(self, origin: Expr, position: Expr, share: _Share, steps: int = 1) -> None:
        packed = self.kernel.inputs[1]
        pitch, size = prod(packed.shape[-2:]), prod(packed.shape[self.core.batch + 1 :])
        pace = _ceil_div(self.writer, pitch, share.parts)
        ahead, usual = size, share.usual
        if share.near_if_alone:
            ahead = tirx.Select(index(share.parts) > 1, index(size), index(STREAM_AHEAD // packed.itemsize))
            usual = usual if self.last is None else 1
        start = origin + ahead + (share.part * (size // pitch) + position) * pace
        for line in range(0, steps * ceil_div(pitch, usual), CACHE_LINE // packed.itemsize):
            self.writer.prefetch(packed.buffer, start + line)

    def store(self, totals: list[list[Expr]], column: Expr, inline: bool) -> None:
        """Unless `inline`, the sums go through the stack, so that one copy of the formula serves all rows."""
        writer, lanes = self.writer, lanes_of(totals[0][0])
        starts = range(0, self.columns, lanes)
        if inline:
            for row, sums in enumerate(totals):
                for start, total in zip(starts, sums, strict=True):
                    count = min(lanes, self.columns - start)
                    value = total if count == lanes else tirx.Shuffle([total], list(range(count)))
                    self._finish(row, column + start, count, value)
            return
        pitch = len(starts) * lanes
        stack = writer.scratch(self.step.result, self.rows * pitch)
        for row, sums in enumerate(totals):
            for start, total in zip(starts, sums, strict=True):
                writer.store(stack, row * pitch + start, total, lanes)
        if varies(self.kernel.out.shape[-1]):
            self._store_some(stack, pitch, column, lanes)
            return
        with writer.loop(self._stored_rows()) as row:
            for start in starts:
                count = min(lanes, self.columns - start)
                self._finish(row, column + start, count, writer.load(stack, row * pitch + start, count))

    def _store_some(self, stack: tirx.Buffer, pitch: int, column: Expr, widest: int) -> None:
        """The columns that lie within a width that varies, by the widest vectors that fit in them."""
        writer, beyond = self.writer, self.columns + 1
        count = writer.let(least(self.kernel.out.shape[-1] - column, self.columns))
        for lanes in dict.fromkeys((widest, min(4, widest), 1)):
            extents = [self._stored_rows(), _ceil_div(writer, count, lanes)]
            with writer.when(count >= lanes, count < beyond), writer.loops(extents) as (row, step):
                start = writer.let(least(step * lanes, count - lanes))
                self._finish(row, column + start, lanes, writer.load(stack, row * pitch + start, lanes))
            beyond = lanes

    def _finish(self, row: Expr, column: Expr, lanes: int, value: Expr) -> None:
        batch = self.core.batch

        def locate(view: View) -> tuple[Expr, int]:
            offset = flat_offset(view, 0, batch, self.matrix) + flat_offset(
                view, batch, view.rank - 1, self._row(row)
            )
            return view.offset + offset + column * view.strides[-1], view.strides[-1]

        finish(self.writer, self.kernel, locate, lanes, value)
