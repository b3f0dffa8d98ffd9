"""The sums of a register tile on 64-bit ARM, where one load brings a row's data for several steps.

A multiplication takes one operand from any element of a register, so nothing is broadcast. `smmla` instead
multiplies two rows by two columns, and its rows are interleaved in registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from modelbuild_compiler.codegen.arithmetic import identity
from modelbuild_compiler.codegen.dot import multiply_add, widen
from modelbuild_compiler.codegen.writer import (
    Expr,
    Writer,
    cast,
    index,
    lanes_of,
    least,
    spread,
    vector,
)
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.sizes import Extent, varies
from modelbuild_compiler.target.dot import HALF_STEPS, Dot


@dataclass(frozen=True)
class Operands:
    """What one tap of a tile reads. Steps are counted from the tap's first."""

    #: Of a first step and a number of steps: each row's data for them.
    data: Callable[[Expr, int], Sequence[Expr]]
    #: Of a step, a first element and a number of elements: those of the step's packed weights.
    weights: Callable[[Expr, int, int], Expr]
    #: Of a first step and a number of steps.
    prefetch: Callable[[Expr, int], None]


def element(step: Dot, data: Expr, position: int) -> Expr:
    """One step's data, out of that of several, in every lane."""
    if step.group > 1:
        data = tirx.reinterpret(vector("int32", lanes_of(data) // step.group), data)
    # TVM makes no shuffle longer than its sources.
    sources = [data] * ceil_div(step.lanes, lanes_of(data))
    lanes = tirx.Shuffle(sources, [position] * step.lanes) if lanes_of(data) > 1 else spread(data, step.lanes)
    return tirx.reinterpret(vector(step.data, step.lanes * step.group), lanes) if step.group > 1 else lanes


def sums_for(writer: Writer, step: Dot, rows: int, vectors: int, taps: int, depth: Extent) -> "Sums":
    """`depth` is the steps in each of `taps`."""
    kind = {"smmla": _PairedSums, "half_fma": _HalfSums}.get(step.name, Sums)
    return kind(writer, step, rows, vectors, taps, depth)


class Sums:
    def __init__(self, writer: Writer, step: Dot, rows: int, vectors: int, taps: int, depth: Extent) -> None:
        self._writer, self._step, self._rows, self._vectors = writer, step, rows, vectors
        self._taps, self._depth = taps, depth
        self._begin()

    def _begin(self) -> None:
        self._allot(self._rows, self._vectors)

    def _allot(self, rows: int, vectors: int) -> None:
        zero = identity("add", *self._step.partial)
        self._totals = [[self._writer.variable(zero) for _ in range(vectors)] for _ in range(rows)]

    def add(self, tap: Expr, operands: Operands) -> None:
        run = self._step.run
        with self._writer.loop(self._depth // run) as outer:
            self._add_run(operands, outer * run, run)
        self._add_rest(operands)

    def values(self) -> list[list[Expr]]:
        """By row, and by vector of columns."""
        return [[total.value for total in row] for row in self._totals]

    def _add_rest(self, operands: Operands) -> None:
        """The steps that do not fill a load. They read nothing beyond the end of a row."""
        run = self._step.run
        first, rest = self._depth // run * run, self._depth % run
        if varies(rest):
            with self._writer.loop(rest) as offset:
                self._add_run(operands, index(first) + offset, 1)
            return
        for steps in (4, 2, 1):
            if rest & steps:
                self._add_run(operands, first, steps)
                first += steps

    def _add_run(self, operands: Operands, first: Expr, steps: int) -> None:
        writer, step = self._writer, self._step
        operands.prefetch(first, steps)
        data = [writer.let(row) for row in operands.data(first, steps)]
        chunk = step.lanes * step.group // (len(self._totals[0]) // self._vectors)
        for position in range(steps):
            values = [writer.let(value) for value in self._multiplicands(data, position)]
            for column in range(len(self._totals[0])):
                factor = writer.let(widen(step, operands.weights(first + position, column * chunk, chunk)))
                for value, row in zip(values, self._totals, strict=True):
                    row[column].set(self._multiply_add(row[column].value, value, factor))

    def _multiplicands(self, data: Sequence[Expr], position: int) -> list[Expr]:
        return [element(self._step, row, position) for row in data]

    def _multiply_add(self, total: Expr, value: Expr, factor: Expr) -> Expr:
        # The element goes second, which is where the instructions take it.
        return multiply_add(self._step, total, factor, value)


class _PairedSums(Sums):
    """A register holds two columns of one row, then the same two of the next. An odd row is its own pair."""

    def _begin(self) -> None:
        self._allot(ceil_div(self._rows, 2), 2 * self._vectors)

    def _multiplicands(self, data: Sequence[Expr], position: int) -> list[Expr]:
        group, length = self._step.group, lanes_of(data[0])
        own = range(position * group, (position + 1) * group)
        pairs = ([data[row], data[min(row + 1, len(data) - 1)]] for row in range(0, len(data), 2))
        return [tirx.Shuffle(pair, [*own, *(length + lane for lane in own)]) for pair in pairs]

    def _multiply_add(self, total: Expr, value: Expr, factor: Expr) -> Expr:
        return multiply_add(self._step, total, value, factor)

    def values(self) -> list[list[Expr]]:
        pairs = super().values()
        return [
            [
                tirx.Shuffle(
                    pairs[row // 2][2 * n : 2 * n + 2], [row % 2 * 2 + lane for lane in (0, 1, 4, 5)]
                )
                for n in range(self._vectors)
            ]
            for row in range(self._rows)
        ]


class _HalfSums(Sums):
    """Sums of float16 would drift as they grow, so they are moved to sums of float32 after `HALF_STEPS`."""

    def _begin(self) -> None:
        super()._begin()
        self._wide = None
        if self._taps * self._depth > HALF_STEPS:
            zero = identity("add", self._step.result, self._step.lanes)
            self._wide = [[self._writer.variable(zero) for _ in row] for row in self._totals]

    def add(self, tap: Expr, operands: Operands) -> None:
        if not self._wide:
            super().add(tap, operands)
            return
        writer, run = self._writer, self._step.run
        if self._depth <= HALF_STEPS:
            super().add(tap, operands)
            period = HALF_STEPS // self._depth
            ahead = tirx.Mod(index(self._taps - 1 - tap), index(period))
            with writer.when(period == 1 or tirx.EQ(ahead, index(0))):
                self._move()
            return
        runs, blocks = self._depth // run, ceil_div(self._depth, HALF_STEPS)
        size = ceil_div(runs, blocks)
        self._add_rest(operands)
        with writer.loop(ceil_div(runs, size)) as block:
            with writer.loop(least(size, runs - block * size) if runs % size else size) as outer:
                self._add_run(operands, (block * size + outer) * run, run)
            self._move()

    def _move(self) -> None:
        assert self._wide
        for wide_row, row in zip(self._wide, self._totals, strict=True):
            for wide, total in zip(wide_row, row, strict=True):
                wide.set(wide.value + cast(total.value, self._step.result))
                total.set(identity("add", *self._step.partial))

    def _multiply_add(self, total: Expr, value: Expr, factor: Expr) -> Expr:
        return factor * value + total

    def values(self) -> list[list[Expr]]:
        return [[cast(total.value, self._step.result) for total in row] for row in self._wide or self._totals]
