"""Attention of one query, for the heads that share keys. Vectors lie along the head."""

import numpy as np
from tvm import tirx

from modelbuild_compiler.codegen import approximations
from modelbuild_compiler.codegen.arithmetic import add_lanes
from modelbuild_compiler.codegen.attention.task import LOWEST, Task
from modelbuild_compiler.codegen.writer import (
    Expr,
    Variable,
    index,
    least,
    spread,
)
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.view import Buffer
from modelbuild_compiler.sizes import upper
from modelbuild_compiler.target.processor import Processor


class FewQueries(Task):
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
        peaks, total = writer.variable(self.filled(LOWEST)), writer.variable(self.filled(0))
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
