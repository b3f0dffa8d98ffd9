"""Attention as one kernel. Keys and values are read where they lie, and scores never leave the cache.

For many queries, vectors lie across a tile of them. Then a softmax needs no sum across lanes, and runs over
blocks of keys. For few, as in decoding, vectors lie along the head, and the heads that share keys go
together. Both pass over the keys that the bias hides.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from modelbuild_compiler.codegen import approximations
from modelbuild_compiler.codegen.arithmetic import add_lanes, finish
from modelbuild_compiler.codegen.writer import (
    Expr,
    Variable,
    Writer,
    at_least,
    below,
    dot,
    index,
    lanes_of,
    least,
    number,
    scalar,
    spread,
)
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import ABSORBING, Attention, Kernel
from modelbuild_compiler.ir.view import Buffer, View
from modelbuild_compiler.sizes import upper
from modelbuild_compiler.target.processor import CACHE_LINE, Processor

#: A running maximum starts from this, so that a hidden score less it is -inf and not NaN.
_LOWEST = float(np.finfo("float32").min)


def write(
    writer: Writer,
    kernel: Kernel,
    processor: Processor,
    lanes: int,
    vectors: int,
    keys: int,
    block: int,
    heads: int,
    few: int,
    parallel: int,
) -> None:
    batch, shared, group, queries, _ = kernel.out.shape
    if (is_few := below(queries, few + 1)) is not False:
        with writer.when(is_few), writer.tasks([batch, shared, group // heads, queries], parallel) as at:
            _FewQueries(writer, kernel, lanes, [at[0], at[1], at[2] * heads, at[3]]).write(heads, processor)
    if (is_many := at_least(queries, few + 1)) is not False:
        tile = vectors * lanes
        with (
            writer.when(is_many),
            writer.tasks([batch, shared, group, ceil_div(queries, tile)], parallel) as at,
        ):
            _ManyQueries(writer, kernel, lanes, [*at[:3], at[3] * tile]).write(vectors, keys, block)


@dataclass(frozen=True)
class _Task:
    writer: Writer
    kernel: Kernel
    lanes: int
    #: Its first query: the batch, the head of the keys, the head among those that share it, and the position.
    at: Sequence[Expr]

    @property
    def length(self) -> Expr:
        return index(self.kernel.inputs[1].shape[2])

    @property
    def bias(self) -> View | None:
        return next(iter(self.kernel.inputs[3:]), None)

    def room(self, number: int, size: int) -> Buffer:
        self.writer.borrow(buffer := Buffer(-2 - number, size, "float32", False))
        return buffer

    def filled(self, value: float) -> Expr:
        return spread(scalar(value, "float32"), self.lanes)

    def of_query(self, view: View, head: Expr, position: Expr) -> Expr:
        return view.offset + dot([*self.at[:2], self.at[2] + head, position], view.strides[:4])

    def of_key(self, view: View, key: Expr) -> Expr:
        return self.writer.let(view.offset + dot([*self.at[:2], key], view.strides[:3]))

    @property
    def core(self) -> Attention:
        assert isinstance(self.kernel.core, Attention)
        return self.kernel.core

    def scaled(self, value: Expr) -> Expr:
        return value * number(self.core.scale / (self.core.softcap or 1), value)

    def capped(self, scaled: Expr) -> Expr:
        cap = self.core.softcap
        return approximations.tanh(self.writer, scaled) * number(cap, scaled) if cap else scaled

    def fetch(self, view: View, key: Expr) -> None:
        """Rows lie far apart, and most were made on another core."""
        start = self.of_key(view, key)
        for line in range(0, view.shape[3], CACHE_LINE // view.itemsize):
            self.writer.prefetch(view.buffer, start + line)

    def shown(self, bias: Expr, otherwise: Expr, hidden: Expr | None = None) -> Expr:
        """1 in the lanes where the bias is above `hidden`."""
        return tirx.Select(
            bias <= (self.filled(-np.inf) if hidden is None else hidden), otherwise, number(1, bias)
        )

    def inverse(self, total: Expr) -> Expr:
        total = self.writer.let(total)
        if self.core.undefined == "nan":
            return self.writer.let(number(1, total) / total)
        return self.writer.let(tirx.Select(tirx.EQ(total, number(0, total)), total, number(1, total) / total))

    def weighed(self, value: Expr, inverse: Expr) -> Expr:
        if self.core.undefined == "guarded":
            return tirx.Select(inverse > self.filled(0), value * inverse, self.filled(0))
        return value * inverse

    def store(self, head: Expr, position: Expr, column: Expr, value: Expr) -> None:
        def locate(view: View) -> tuple[Expr, int]:
            return self.of_query(view, head, position) + column * view.strides[4], view.strides[4]

        finish(self.writer, self.kernel, locate, self.lanes, value)


class _FewQueries(_Task):
    def write(self, heads: int, processor: Processor) -> None:
        writer, lanes, values = self.writer, self.lanes, self.kernel.inputs[2]
        pitch = ceil_div(upper(values.shape[2]), lanes) * lanes
        weights = self.room(0, heads * pitch)
        first, end = writer.variable(self.length), writer.variable(index(0))
        with (
            writer.loop(tirx.Div(self.length + (lanes - 1), index(lanes))) as part,
            writer.loop(heads) as head,
        ):
            writer.store(
                weights, head * pitch + part * lanes, self._scores(head, part * lanes, first, end), lanes
            )
        start = writer.let(first.value)
        count = writer.let(least(end.value, self.length) - start)
        factors = writer.scratch("float32", heads)
        with writer.loop(heads) as head:
            writer.store(factors, head, self._softmax(weights, head * pitch + start, count))

        columns = values.shape[3] // lanes
        width = max(n for n in range(1, max(1, (processor.registers - 4) // heads) + 1) if not columns % n)
        with writer.loop(columns // width) as part:
            totals = [[writer.variable(self.filled(0)) for _ in range(width)] for _ in range(heads)]
            with writer.loop(count) as key:
                row = self.of_key(values, start + key) + part * (width * lanes)
                for head, sums in enumerate(totals):
                    weight = writer.let(spread(writer.load(weights, head * pitch + start + key), lanes))
                    for n, total in enumerate(sums):
                        total.set(weight * writer.load(values.buffer, row + n * lanes, lanes) + total.value)
            for head, sums in enumerate(totals):
                factor = spread(writer.load(factors, head), lanes)
                for n, total in enumerate(sums):
                    self.store(
                        head, self.at[3], (part * width + n) * lanes, self.weighed(total.value, factor)
                    )

    def _scores(self, head: Expr, start: Expr, first: Variable, end: Variable) -> Expr:
        """Of a vector of keys. It widens the span from `first` to `end` to them, unless all are hidden."""
        writer, lanes, (queries, keys, *_) = self.writer, self.lanes, self.kernel.inputs
        places, last = tirx.Ramp(index(start), index(1), lanes), spread(self.length - 1, lanes)
        bias = self.filled(0)
        if view := self.bias:
            offsets = tirx.Min(places, last) * spread(index(view.strides[4]), lanes)
            bias = writer.load(
                view.buffer, offsets + spread(index(self.of_query(view, head, self.at[3])), lanes)
            )
        scores = writer.variable(tirx.Select(places <= last, bias, self.filled(-np.inf)))
        with writer.when(add_lanes(writer, [writer.let(self.shown(scores.value, self.filled(0)))]) > 0):
            first.set(least(first.value, start))
            end.set(index(start + lanes))
            rows = [self.of_key(keys, least(start + n, self.length - 1)) for n in range(lanes)]
            with writer.when(tirx.EQ(index(head), index(0))), writer.loop(lanes) as n:
                self.fetch(keys, start + lanes + n)
                self.fetch(self.kernel.inputs[2], start + n)
            totals = [writer.variable(self.filled(0)) for _ in rows]
            origin = writer.let(self.of_query(queries, head, self.at[3]))
            with writer.loop(keys.shape[3] // lanes) as part:
                query = writer.let(writer.load(queries.buffer, origin + part * lanes, lanes))
                for row, total in zip(rows, totals, strict=True):
                    total.set(query * writer.load(keys.buffer, row + part * lanes, lanes) + total.value)
            products = add_lanes(writer, [total.value for total in totals])
            scores.set(self.capped(self.scaled(products)) + scores.value)
        return scores.value

    def _softmax(self, scores: Buffer, start: Expr, count: Expr) -> Expr:
        """Replaces scores by their powers, and gives the inverse of their sum."""
        writer, lanes = self.writer, self.lanes
        parts = writer.let(tirx.Div(count + (lanes - 1), index(lanes)))
        peaks, total = writer.variable(self.filled(_LOWEST)), writer.variable(self.filled(0))
        with writer.loop(parts) as part:
            peaks.set(tirx.Max(writer.load(scores, start + part * lanes, lanes), peaks.value))
        for shift in range(lanes.bit_length() - 1):
            peaks.set(
                tirx.Max(peaks.value, tirx.Shuffle([peaks.value], [n ^ 1 << shift for n in range(lanes)]))
            )
        with writer.loop(parts) as part:
            power = approximations.decay(
                writer, writer.load(scores, start + part * lanes, lanes) - peaks.value
            )
            writer.store(scores, start + part * lanes, power, lanes)
            total.set(total.value + power)
        return self.inverse(add_lanes(writer, [total.value]))


class _ManyQueries(_Task):
    """Queries, scores and results are held transposed: a row of each has one element for every query."""

    def write(self, vectors: int, keys: int, block: int) -> None:
        writer, lanes, (given, _, values, *_) = self.writer, self.lanes, self.kernel.inputs
        tile, last = vectors * lanes, given.shape[3] - 1
        queries, scores = self.room(1, given.shape[4] * tile), self.room(2, (block + keys) * tile)
        results = self.room(3, values.shape[3] * tile)
        with writer.loops([vectors, given.shape[4] // lanes]) as (vector, part):
            places = [least(self.at[3] + vector * lanes + n, last) for n in range(lanes)]
            rows = [
                writer.load(given.buffer, self.of_query(given, 0, n) + part * lanes, lanes) for n in places
            ]
            for n, row in enumerate(_transposed(writer, rows)):
                writer.store(queries, (part * lanes + n) * tile + vector * lanes, self.scaled(row), lanes)
        with writer.loop(results.size // lanes) as part:
            writer.store(results, part * lanes, self.filled(0), lanes)

        peaks, former, totals, factors = (writer.scratch("float32", tile) for _ in range(4))
        for array in (peaks, former):
            writer.store(array, 0, scalar(_LOWEST, "float32"), tile)
        writer.store(totals, 0, scalar(0, "float32"), tile)
        with writer.loop(tirx.Div(self.length + (block - 1), index(block))) as part:
            start = writer.let(index(part * block))
            count = writer.let(least(self.length - start, block))
            with writer.when(self._any_shown(start, count, vectors, peaks)):
                with writer.loop(tirx.Div(count + (keys - 1), index(keys))) as step:
                    self._scores(queries, scores, peaks, start, step * keys, keys, vectors)
                with writer.loop(vectors) as vector:
                    self._softmax(scores, count, vector * lanes, tile, (peaks, former, totals, factors))
                whole, rest = divmod(values.shape[3], keys)
                with writer.loop(whole) as step:
                    self._weigh(scores, results, factors, start, count, step * keys, keys, vectors)
                if rest:
                    self._weigh(scores, results, factors, start, count, whole * keys, rest, vectors)

        square = writer.scratch("float32", lanes * lanes)
        with writer.loops([vectors, values.shape[3] // lanes]) as (vector, part):
            factor = self.inverse(writer.load(totals, vector * lanes, lanes))
            starts = [(part * lanes + n) * tile + vector * lanes for n in range(lanes)]
            rows = [self.weighed(writer.load(results, at, lanes), factor) for at in starts]
            for n, row in enumerate(_transposed(writer, rows)):
                writer.store(square, n * lanes, row, lanes)
            first = self.at[3] + vector * lanes
            with writer.loop(least(index(last) + 1 - first, lanes)) as n:
                self.store(0, first + n, part * lanes, writer.load(square, n * lanes, lanes))

    def _bias(self, key: Expr, lane: Expr) -> Expr:
        """Lanes past the last query read what follows, for which there is room, and are never stored."""
        view = self.kernel.inputs[3]
        offset = self.of_query(view, 0, self.at[3] + lane) + key * view.strides[4]
        return spread(self.writer.load(view.buffer, offset, self.lanes, view.strides[3]), self.lanes)

    def _any_shown(self, start: Expr, count: Expr, vectors: int, peaks: tirx.Buffer) -> Expr:
        """A finite mask hides a key only from a query that has seen an unmasked one."""
        if not self.bias:
            return True
        writer, shown = self.writer, self.writer.variable(self.filled(0))
        with writer.loop(vectors if self.bias.strides[3] else 1) as vector:
            has_seen = writer.load(peaks, vector * self.lanes, self.lanes) > self.filled(ABSORBING / 2)
            hidden = writer.let(tirx.Select(has_seen, self.filled(ABSORBING), self.filled(-np.inf)))
            with writer.loop(count) as key:
                shown.set(self.shown(self._bias(start + key, vector * self.lanes), shown.value, hidden))
        return add_lanes(writer, [shown.value]) > 0

    def _scores(
        self,
        queries: Buffer,
        scores: Buffer,
        peaks: tirx.Buffer,
        start: Expr,
        first: Expr,
        count: int,
        vectors: int,
    ) -> None:
        """Of `count` keys. It raises the peaks to them."""
        writer, lanes, (_, keys, values, *_) = self.writer, self.lanes, self.kernel.inputs
        with writer.loop(count) as n:
            self.fetch(keys, start + first + count + n)
            self.fetch(values, start + first + n)
        places = [writer.let(least(start + first + n, self.length - 1)) for n in range(count)]
        rows = [self.of_key(keys, place) for place in places]
        totals = [[writer.variable(self.filled(0)) for _ in range(vectors)] for _ in rows]
        with writer.loop(keys.shape[3]) as step:
            self._accumulate(totals, queries, step, [writer.load(keys.buffer, row + step) for row in rows])
        for vector in range(vectors):
            peak = writer.load(peaks, vector * lanes, lanes)
            for place, sums in zip(places, totals, strict=True):
                score = self.capped(sums[vector].value)
                sums[vector].set(score + self._bias(place, vector * lanes) if self.bias else score)
                peak = tirx.Max(sums[vector].value, peak)
            writer.store(peaks, vector * lanes, peak, lanes)
        self._store_rows(totals, scores, first)

    def _softmax(
        self, scores: Buffer, count: Expr, lane: Expr, tile: int, running: Sequence[tirx.Buffer]
    ) -> None:
        """Replaces a block's scores by their powers, and gives the factor for what was summed before."""
        writer, lanes, (peaks, former, totals, factors) = self.writer, self.lanes, running
        peak = writer.let(writer.load(peaks, lane, lanes))
        factor = approximations.decay(writer, writer.load(former, lane, lanes) - peak)
        total = writer.variable(writer.load(totals, lane, lanes) * factor)
        with writer.loop(count) as key:
            power = approximations.decay(writer, writer.load(scores, key * tile + lane, lanes) - peak)
            writer.store(scores, key * tile + lane, power, lanes)
            total.set(total.value + power)
        for array, value in ((former, peak), (totals, total.value), (factors, factor)):
            writer.store(array, lane, value, lanes)

    def _weigh(
        self,
        scores: Buffer,
        results: Buffer,
        factors: tirx.Buffer,
        start: Expr,
        count: Expr,
        first: Expr,
        rows: int,
        vectors: int,
    ) -> None:
        writer, lanes, values = self.writer, self.lanes, self.kernel.inputs[2]

        def earlier(row: int, vector: int) -> Variable:
            held = writer.load(results, ((first + row) * vectors + vector) * lanes, lanes)
            return writer.variable(held * writer.load(factors, vector * lanes, lanes))

        totals = [[earlier(row, vector) for vector in range(vectors)] for row in range(rows)]
        with writer.loop(count) as key:
            at = self.of_key(values, start + key) + first
            self._accumulate(totals, scores, key, [writer.load(values.buffer, at + n) for n in range(rows)])
        self._store_rows(totals, results, first)

    def _accumulate(
        self, totals: list[list[Variable]], source: Buffer, row: Expr, factors: list[Expr]
    ) -> None:
        writer, lanes, vectors = self.writer, self.lanes, len(totals[0])
        parts = [writer.let(writer.load(source, (row * vectors + n) * lanes, lanes)) for n in range(vectors)]
        for factor, sums in zip(factors, totals, strict=True):
            factor = writer.let(spread(factor, lanes))
            for part, total in zip(parts, sums, strict=True):
                total.set(factor * part + total.value)

    def _store_rows(self, totals: list[list[Variable]], target: Buffer, first: Expr) -> None:
        for row, sums in enumerate(totals):
            for n, total in enumerate(sums):
                self.writer.store(
                    target, ((first + row) * len(sums) + n) * self.lanes, total.value, self.lanes
                )


def _transposed(writer: Writer, rows: list[Expr]) -> list[Expr]:
    """Of as many vectors as each has lanes. Interleaving the two halves that often transposes them."""
    rows, count = [writer.let(row) for row in rows], lanes_of(rows[0])
    half = count // 2
    orders = [[start + n // 2 + n % 2 * count for n in range(count)] for start in (0, half)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [writer.let(tirx.Shuffle(list(pair), order)) for pair in pairs for order in orders]
    return rows
