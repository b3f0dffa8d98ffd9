"""Tensors that are stored in a narrower type than they stand for: quantized ones, and float16 weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from modelbuild_compiler.ir.formula import Value
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import View


@dataclass(frozen=True)
class Encoded:
    """Stands for `(values - zero) * scale` in `dtype`. The three views have one shape; most strides are 0."""

    values: View
    zero: View
    scale: View
    dtype: str

    @staticmethod
    def plain(program: Program, values: View, dtype: str | None = None) -> "Encoded":
        dtype = dtype or values.dtype
        zero, one = program.scalar(0, values.dtype), program.scalar(1, dtype)
        return Encoded(values, zero.broadcast(values.shape), one.broadcast(values.shape), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def is_8_bit(self) -> bool:
        return self.values.dtype in ("int8", "uint8")

    def is_symmetric(self, program: Program) -> bool:
        """Whether it stands for floats that are int8 values times a scale."""
        return self.values.dtype == "int8" and program.known(self.zero) == 0 and "float" in self.dtype

    def keeps_order(self, program: Program) -> bool:
        """Whether larger values stand for larger ones. `split_model` makes a negative scale a constant."""
        return not np.any(program.constants.get(self.scale.buffer, 1) < 0)

    def uniform(self, axes: Iterable[int]) -> bool:
        """Whether the zero point and the scale stay the same along these axes."""
        return not any(self.zero.strides[axis] or self.scale.strides[axis] for axis in axes)

    def decode(self, program: Program) -> View:
        def decoded(values: Value, zero: Value, scale: Value) -> Value:
            return (values.cast(self.dtype) - zero.cast(self.dtype)) * scale

        return program.compute(decoded, self.values, self.zero, self.scale)

    def decoded(self, program: Program) -> "Encoded":
        return Encoded.plain(program, self.decode(program))

    def viewed(self, change: Callable[[View], View]) -> "Encoded":
        return Encoded(change(self.values), change(self.zero), change(self.scale), self.dtype)

    def with_values(self, values: View) -> "Encoded":
        """Other values, whose shape differs only along uniform axes."""
        zero, scale = (view.distinct().broadcast(values.shape) for view in (self.zero, self.scale))
        return Encoded(values, zero, scale, self.dtype)

    def reshape(self, program: Program, shape: Sequence[int]) -> "Encoded":
        return self.viewed(lambda view: program.reshape(view, shape))

    def pad(
        self, program: Program, pads: Sequence[tuple[int, int]], order: Sequence[int] | None = None
    ) -> "Encoded":
        """Pads uniform axes with what stands for 0."""
        fill = program.compute(lambda zero: zero.cast(self.values.dtype), self.zero.distinct())
        return self.with_values(program.pad(self.values, pads, fill, order))

    def stored_as(self, program: Program, dtype: str) -> "Encoded":
        """8-bit values in another integer type. 16 bits have room to take the zero point out."""
        if dtype == self.values.dtype:
            return self
        if dtype == "int16":
            values = program.compute(lambda x, zero: x.cast(dtype) - zero.cast(dtype), self.values, self.zero)
            return replace(self, values=values, zero=program.scalar(0, dtype).broadcast(self.shape))
        shift = 128 if dtype == "uint8" else -128
        values = program.compute(lambda x: (x.cast("int16") + shift).cast(dtype), self.values)
        return replace(
            self, values=values, zero=program.compute(lambda z: z.cast("int32") + shift, self.zero)
        )


@dataclass(frozen=True)
class GroupedWeights:
    """A matrix [K, N] of `(code - zero) * scale`, in panels of `width` columns."""

    decoded: View
    bits: int
    #: [panels, steps, width, group of the instruction]. With 4 bits, the high halves are the next step's.
    codes: View
    #: [panels, groups, width]. Without `zeros`, all have the same `zero`.
    scales: View
    zeros: View | None
    zero: int

    def is_matrix(self, view: View) -> bool:
        """Whether the view is this matrix, or its first rows."""
        return view.rank == 2 and view == self.decoded.slice(0, 0, view.shape[0])
