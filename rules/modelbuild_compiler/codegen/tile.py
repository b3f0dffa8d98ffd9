"""One register tile of a matrix product or convolution: its sums, and how they are stored.

A tile is `rows` results (pixels, tokens) by `vectors` vectors of output channels. The weights are packed in
panels of one tile's width, which the inner loop reads straight through. The data is read where it lies: for
each tap, every row of the tile points at its pixel, or at one row of padding that all share.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import prod

from tvm import tirx

from modelbuild_compiler.codegen import by_element, paired
from modelbuild_compiler.codegen.arithmetic import add_lanes, finish, identity
from modelbuild_compiler.codegen.dot import broadcast, multiply_add, widen
from modelbuild_compiler.codegen.writer import (
    Expr,
    Variable,
    Writer,
    cast,
    coordinates,
    dot,
    every,
    flat_offset,
    index,
    lanes_of,
    least,
    spread,
    vector,
    within,
)
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Contraction, Kernel
from modelbuild_compiler.ir.view import Buffer, View
from modelbuild_compiler.schedule.contraction import EACH_TURN, FOR_FEW_TILES, NEAR_IF_ALONE
from modelbuild_compiler.sizes import Extent, varies
from modelbuild_compiler.target.dot import Dot
from modelbuild_compiler.target.processor import CACHE_LINE, STREAM_AHEAD

#: The array, and the offset in it, of the K elements that a row reads at one tap.
Source = tuple[tirx.Buffer | Buffer, Expr]
#: A tile's sums, by row and vector.
Totals = list[list[Variable]]


def parts_of(writer: Writer, count: Expr, size: Expr) -> Expr:
    """Of positive values. Unlike a formula of sizes, it costs the compiler no reasoning about bounds."""
    if isinstance(count, int) and isinstance(size, int):
        return ceil_div(count, size)
    return writer.let(tirx.Div(index(count) + index(size) - 1, index(size)))


@dataclass(frozen=True)
class Share:
    """Which of how many, and usually how many, parts of the next panel a tile prefetches."""

    part: Expr
    parts: Expr
    usual: int
    #: The decision `prefetch`.
    way: int

    def steps_at(self, step: int, turn: int) -> int:
        """For how many steps that one of a turn fetches."""
        return turn * (step == 0) if self.way == EACH_TURN else 1


@dataclass(frozen=True)
class _Pass:
    """One loop over a tile's sum, whose every turn takes `turn` steps."""

    add_step: Callable[[Totals, list[Source], Expr, Expr], None]
    turn: int
    prefetches: bool = True


@dataclass(frozen=True)
class Tile:
    writer: Writer
    kernel: Kernel
    core: Contraction
    step: Dot
    #: By how many steps the weights are fetched into the first cache before they are used. 0 is not at all.
    lookahead: int
    matrix: Expr
    first: Expr
    rows: int
    last: Expr | None
    panel: Expr
    columns: int

    def accumulate(self, unroll: int, share: Share | None) -> list[list[Expr]]:
        writer, step = self.writer, self.step
        if step.by_element:
            return self._accumulate_by_element(share)
        totals, origin, depth = self._zeros(), self._origin(), self.core.depth // step.group
        for each in self._passes(totals, unroll, True):
            with self._taps() as (tap, sources):
                for k, fetched in self._turns(each, depth, share):
                    position = writer.let(tap * depth + k)
                    if share and fetched:
                        self._prefetch(origin, self._panel_size, position, share, fetched)
                    each.add_step(totals, sources, k, origin + position * self._pitch)
        values = [[total.value for total in sums] for sums in totals]
        return values if step.sum_lanes == step.lanes else [[add_lanes(writer, row)] for row in values]

    def add_slice(
        self, part: Expr, slices: int, unroll: int, share: Share | None, held: Buffer, place: Expr
    ) -> None:
        """Adds to the sums at `place` in `held`. `part` counts through the `slices` of all taps."""
        writer, step, kernels = self.writer, self.step, [window.kernel for window in self.core.windows]
        totals, depth = self._zeros(), self.core.depth // step.group // slices
        cells = {n * step.lanes: total for n, total in enumerate(chain.from_iterable(totals))}
        with writer.when(part > 0):
            for offset, total in cells.items():
                total.set(writer.load(held, place + offset, step.lanes))
        *taps, own = map(writer.let, coordinates(part, [*kernels, slices]))
        sources = [self._source(*self._corner(self._row(row)), taps) for row in range(self.rows)]
        origin = writer.let(self._origin() + part * (depth * self._pitch))
        for each in self._passes(totals, unroll, part < 1):
            for position, fetched in self._turns(each, depth, share):
                k = writer.let(position)
                if share and fetched:
                    self._prefetch(origin, depth * self._pitch, k, share, fetched)
                each.add_step(totals, sources, own * depth + k, origin + k * self._pitch)
        for offset, total in cells.items():
            writer.store(held, place + offset, total.value, step.lanes)

    @property
    def _pitch(self) -> int:
        """The weights of one step."""
        return prod(self.kernel.inputs[1].shape[-2:])

    @property
    def _panel_size(self) -> Extent:
        return prod(self.kernel.inputs[1].shape[self.core.batch + 1 :])

    def _zeros(self) -> Totals:
        zero = identity("add", self.step.result, self.step.sum_lanes)
        vectors = ceil_div(self.columns, self.step.lanes)
        return [[self.writer.variable(zero) for _ in range(vectors)] for _ in range(self.rows)]

    def _passes(self, totals: Totals, unroll: int, is_first: Expr) -> Iterator[_Pass]:
        """The loops over the sum, or over a slice of it."""
        if self.step.name == "pmaddubsw":
            yield from self._bounded_passes(unroll)
        elif self.step.name == "paired_fma":
            yield from self._paired_passes(totals, unroll, is_first)
        else:
            yield _Pass(self._add_step, unroll)

    def _bounded_passes(self, unroll: int) -> Iterator[_Pass]:
        """Where the last input says that a pair of products could saturate, each half has its own pass."""
        writer, lanes = self.writer, self.step.lanes
        excess = writer.let(writer.load(self.kernel.inputs[-1].buffer, 0))
        with writer.when(excess <= 0):
            yield _Pass(self._add_step, unroll)
        with writer.when(excess > 0), writer.loop(2) as half:
            words = spread(tirx.const(0x00FF00FF, "int32") << cast(8 * half, "int32"), lanes)
            mask = writer.let(tirx.reinterpret(vector("int8", 4 * lanes), words))
            yield _Pass(partial(self._add_step, mask=mask), 1, prefetches=False)

    def _paired_passes(self, totals: Totals, unroll: int, is_first: Expr) -> Iterator[_Pass]:
        """The last inputs have what pairing adds to each row, column and panel, negated.

        Unless all that is finite, the terms are multiplied one by one.
        """
        writer, lanes, (*_, by_row, by_column, by_panel) = self.writer, self.step.lanes, self.kernel.inputs
        rows = [writer.load(by_row.buffer, self._locate(by_row, row, 0)[0]) for row in range(self.rows)]
        pairs = writer.let(paired.is_finite(sum(rows, writer.load(by_panel.buffer, self.panel))))
        with writer.when(pairs):
            with writer.when(is_first):
                for n, sums in enumerate(zip(*totals, strict=True)):
                    column = writer.load(by_column.buffer, self.panel * by_column.shape[1] + n * lanes, lanes)
                    for total, row in zip(sums, rows, strict=True):
                        total.set(spread(row, lanes) + column)
            yield _Pass(self._add_pairs, unroll)
        with writer.when(tirx.Not(pairs)):
            yield _Pass(self._add_terms, 1)

    def _turns(self, each: _Pass, depth: Extent, share: Share | None) -> Iterator[tuple[Expr, int]]:
        """Writes a pass's loop. Gives each step, and for how many steps it prefetches."""
        with self.writer.loop(depth // each.turn) as outer:
            for inner in range(each.turn):
                fetched = share.steps_at(inner, each.turn) if share and each.prefetches else 0
                yield outer * each.turn + inner, fetched

    def _step_start(self, start: Expr) -> Expr:
        """Binds the offset of a step's weights, and fetches those that are `lookahead` steps on."""
        start, packed = self.writer.let(start), self.kernel.inputs[1]
        for line in range(0, self._pitch if self.lookahead else 0, CACHE_LINE // packed.itemsize):
            self.writer.prefetch(packed.buffer, start + self.lookahead * self._pitch + line, level=1)
        return start

    def _add_pairs(self, totals: Totals, sources: list[Source], k: Expr, start: Expr) -> None:
        writer, lanes, (data, packed, *_) = self.writer, self.step.lanes, self.kernel.inputs
        start, terms = self._step_start(start), range(0, self._pitch, packed.shape[-1])
        weights = [
            [writer.let(writer.load(packed.buffer, start + term + n * lanes, lanes)) for term in terms]
            for n in range(len(totals[0]))
        ]
        paired.add_step(
            writer, totals, [(data.buffer, at + k * self.step.group) for _, at in sources], weights
        )

    def _add_terms(self, totals: Totals, sources: list[Source], k: Expr, start: Expr) -> None:
        single = replace(self, step=replace(self.step, group=1), lookahead=0)
        with self.writer.loop(self.step.group) as term:
            own = start + term * self.kernel.inputs[1].shape[-1]
            single._add_step(totals, sources, k * self.step.group + term, own)

    def _add_step(
        self, totals: Totals, sources: list[Source], k: Expr, start: Expr, mask: Expr | None = None
    ) -> None:
        """Multiplies step `k` of each row by the weights at `start`."""
        writer, step, (data, packed, *_) = self.writer, self.step, self.kernel.inputs
        start, chunk = self._step_start(start), step.lanes * step.group
        weights = [
            writer.let(widen(step, writer.load(packed.buffer, start + n * chunk, chunk)))
            for n in range(len(totals[0]))
        ]
        weights = weights if mask is None else [writer.let(each & mask) for each in weights]
        for (source, offset), sums in zip(sources, totals, strict=True):
            group = writer.load(source, offset + k * (step.group * data.strides[-1]), step.group)
            value = writer.let(broadcast(step, group))
            for total, factor in zip(sums, weights, strict=True):
                total.set(multiply_add(step, total.value, value, factor))

    def _accumulate_by_element(self, share: Share | None) -> list[list[Expr]]:
        writer, step, (data, packed, *_) = self.writer, self.step, self.kernel.inputs
        pitch, depth, stride = self._pitch, self.core.depth // step.group, data.strides[-1]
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
                    self._prefetch(origin, self._panel_size, tap * depth + k, share, steps)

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

    def _prefetch(self, origin: Expr, size: Extent, position: Expr, share: Share, steps: int = 1) -> None:
        """While `size` weights from `origin` are used, fetches a share of as many that follow them."""
        packed, pitch = self.kernel.inputs[1], self._pitch
        pace = parts_of(self.writer, pitch, share.parts)
        ahead, usual = size, share.usual
        if share.way == NEAR_IF_ALONE:
            ahead = tirx.Select(index(share.parts) > 1, index(size), index(STREAM_AHEAD // packed.itemsize))
            usual = usual if self.last is None else 1
        elif share.way == FOR_FEW_TILES:
            usual = 1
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
        self.hold(totals, stack, 0)
        if varies(self.kernel.out.shape[-1]):
            self._store_some(stack, pitch, column, lanes)
        else:
            self.store_held(stack, 0, column, lanes)

    def hold(self, totals: list[list[Expr]], held: Buffer | tirx.Buffer, place: Expr) -> None:
        """Puts the sums at `place`, in rows of whole vectors."""
        for n, total in enumerate(chain.from_iterable(totals)):
            self.writer.store(held, place + n * lanes_of(total), total, lanes_of(total))

    def store_held(self, held: Buffer | tirx.Buffer, place: Expr, column: Expr, lanes: int) -> None:
        """Of sums that lie as `hold` puts them."""
        writer, pitch = self.writer, ceil_div(self.columns, lanes) * lanes
        with writer.loop(self._stored_rows()) as row:
            for start in range(0, self.columns, lanes):
                count, offset = min(lanes, self.columns - start), place + (row * pitch + start)
                self._finish(row, column + start, count, writer.load(held, offset, count))

    def _store_some(self, stack: tirx.Buffer, pitch: int, column: Expr, widest: int) -> None:
        """The columns that lie within a width that varies, by the widest vectors that fit in them."""
        writer, beyond = self.writer, self.columns + 1
        count = writer.let(least(self.kernel.out.shape[-1] - column, self.columns))
        for lanes in dict.fromkeys((widest, min(4, widest), 1)):
            extents = [self._stored_rows(), parts_of(writer, count, lanes)]
            with writer.when(count >= lanes, count < beyond), writer.loops(extents) as (row, step):
                start = writer.let(least(step * lanes, count - lanes))
                self._finish(row, column + start, lanes, writer.load(stack, row * pitch + start, lanes))
            beyond = lanes

    def _finish(self, row: Expr, column: Expr, lanes: int, value: Expr) -> None:
        finish(self.writer, self.kernel, lambda view: self._locate(view, row, column), lanes, value)

    def _locate(self, view: View, row: Expr, column: Expr) -> tuple[Expr, int]:
        batch = self.core.batch
        offset = flat_offset(view, 0, batch, self.matrix)
        offset = offset + flat_offset(view, batch, view.rank - 1, self._row(row))
        return view.offset + offset + column * view.strides[-1], view.strides[-1]
