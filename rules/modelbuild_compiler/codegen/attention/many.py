"""Attention of a tile of queries, with a softmax that runs over blocks of keys."""

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from modelbuild_compiler.codegen import approximations
from modelbuild_compiler.codegen.arithmetic import add_lanes
from modelbuild_compiler.codegen.attention.task import LOWEST, Task
from modelbuild_compiler.codegen.writer import (
    Expr,
    Variable,
    Writer,
    index,
    lanes_of,
    least,
    scalar,
    spread,
)
from modelbuild_compiler.ir.kernel import ABSORBING
from modelbuild_compiler.ir.view import Buffer


class ManyQueries(Task):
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
            writer.store(array, 0, scalar(LOWEST, "float32"), tile)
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
