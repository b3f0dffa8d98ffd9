"""What both loop nests of attention share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from modelbuild_compiler.codegen import approximations
from modelbuild_compiler.codegen.arithmetic import finish
from modelbuild_compiler.codegen.writer import (
    Expr,
    Writer,
    dot,
    index,
    number,
    scalar,
    spread,
)
from modelbuild_compiler.ir.kernel import Attention, Kernel
from modelbuild_compiler.ir.view import Buffer, View
from modelbuild_compiler.target.processor import CACHE_LINE

#: A running maximum starts from this, so that a hidden score less it is -inf and not NaN.
LOWEST = float(np.finfo("float32").min)


@dataclass(frozen=True)
class Task:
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
