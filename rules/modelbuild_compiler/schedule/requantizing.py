"""Shortens the arithmetic between an integer kernel's sums and its 8-bit results.

Zero points, scales, biases and clamps depend only on weights. So between two roundings they come to one
multiply-add for each operand and one clamp, whose factors and bounds are computed beforehand.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.formula import Term, Value
from modelbuild_compiler.ir.kernel import Kernel, Pointwise, Step, symbols_in
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.sizes import broadcast_shapes

#: Adding this rounds a float to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**23
_MOST = 3e38
_BYTES = ("int8", "uint8")
_BRIEF_COST = 32


@dataclass(frozen=True)
class _Affine:
    """`offset` plus each operand times its factor. Only the operands depend on an input."""

    terms: tuple[tuple[Value, Value], ...]
    offset: Value

    def mapped(self, change: Callable[[Value], Value]) -> "_Affine":
        return _Affine(
            tuple((operand, change(factor)) for operand, factor in self.terms), change(self.offset)
        )

    def __add__(self, other: "_Affine") -> "_Affine":
        return _Affine(self.terms + other.terms, self.offset + other.offset)


def is_brief(kernel: Kernel) -> bool:
    """Whether its formula does little but requantize, and so will be shorter than it looks."""
    is_integer = "int" in kernel.inputs[0].dtype and kernel.out.itemsize < 4
    return is_integer and formula.cost(kernel.formula) < _BRIEF_COST


def shortened(program: Program, kernel: Step) -> Step:
    """Appends the kernels that compute the factors, and gives the kernel that uses them."""
    if not isinstance(kernel, Kernel) or kernel.out.buffer.static or not kernel.takes_formula:
        return kernel
    if not kernel.inputs or "int" not in kernel.inputs[0].dtype:
        return kernel
    folder = _Folder(program, kernel)
    codes, excess = folder.widened(folder.result)
    if not (found := folder.quantized(codes)):
        return kernel
    rounded, zero = found
    zero = zero.cast("int32") - excess.cast("int32")
    bits = rounded.reinterpret("int32")
    return replace(kernel, formula=(bits + folder.stored(zero)).cast(kernel.out.dtype).formula())


class _Folder:
    def __init__(self, program: Program, kernel: Kernel) -> None:
        self._program, self._shape = program, kernel.out.shape
        self._fixed: set[Value] = set()
        for value in (values := formula.values_of(kernel.formula)):
            if _is_fixed(value.term) and self._fixed.issuperset(value.operands):
                self._fixed.add(value)
        self.result = values[-1]

    def widened(self, value: Value) -> tuple[Value, Value]:
        """Of bytes that a product takes in 16 bits: the bytes, and what is subtracted from them."""
        is_shifted = (
            value.dtype == "int16" and value.term.op == "subtract" and value.operands[1] in self._fixed
        )
        value, excess = value.operands if is_shifted else (value, value.like(0))
        return value.operands[0] if (value.term.op, value.dtype) == ("cast", "int16") else value, excess

    def quantized(self, value: Value) -> tuple[Value, Value] | None:
        """Of what `quantize` gives: its steps from the zero point plus `_ROUNDER`, and the zero point."""
        if value.dtype not in _BYTES or value.term.op != "cast":
            return None
        rounded, low, high = self._clamped(value.operands[0])
        zero = rounded.like(0)
        if rounded.term.op == "add" and rounded.operands[1] in self._fixed:
            rounded, zero = rounded.operands
        if rounded.term.op != "round" or rounded.dtype != "float32" or low is None or high is None:
            return None
        (scaled,), low, high = rounded.operands, low - zero, high - zero
        if scaled.term.op == "multiply" and (factor := scaled.operands[1]) in self._fixed:
            scaled, floor, ceiling = self._clamped(scaled.operands[0])
            # Bounds are finite, since a factor may be 0. If it is negative they change places.
            first, second = (
                (scaled.like(edge if bound is None else bound).clip(-_MOST, _MOST) * factor).clip(low, high)
                for bound, edge in ((floor, -_MOST), (ceiling, _MOST))
            )
            low, high = first.apply("minimum", second), first.apply("maximum", second)
            affine = self._affine(scaled).mapped(lambda each: each * factor)
        else:
            affine = self._affine(scaled)
        total = self.stored(affine.offset)
        for operand, factor in affine.terms:
            total = operand * self.stored(factor) + total
        return total.clip(self.stored(low), self.stored(high)) + _ROUNDER, zero

    def stored(self, value: Value) -> Value:
        """A value that depends only on weights, as a load."""
        terms = value.formula()
        views = [view.distinct() for view in formula.views_of(terms)]
        if len(terms) == 1:
            return value
        shape = broadcast_shapes([1] * len(self._shape), *(view.shape for view in views))
        terms = formula.with_views(terms, [view.broadcast(shape) for view in views])
        return formula.load(self._program.run(Pointwise(), (), terms, shape).broadcast(self._shape))

    def _clamped(self, value: Value) -> tuple[Value, Value | None, Value | None]:
        """What is clamped, from below and then from above."""
        bounds: list[Value | None] = []
        for op in ("minimum", "maximum"):
            is_bounded = value.term.op == op and value.operands[1] in self._fixed
            bounds.append(value.operands[1] if is_bounded else None)
            value = value.operands[0] if is_bounded else value
        return value, bounds[1], bounds[0]

    def _affine(self, value: Value) -> _Affine:
        """Of a float, or of an integer that is then made one."""
        op, operands = value.term.op, value.operands
        if value in self._fixed:
            return _Affine((), value.cast("float32"))
        if op in ("add", "subtract") and (value.dtype == "float32" or operands[1] in self._fixed):
            left, right = map(self._affine, operands)
            return left + (right if op == "add" else right.mapped(lambda each: each * -1))
        if op == "multiply" and value.dtype == "float32" and not self._fixed.isdisjoint(operands):
            operand, factor = operands if operands[1] in self._fixed else operands[::-1]
            return self._affine(operand).mapped(lambda each: each * factor)
        if op == "cast" and value.dtype == "float32":
            if found := self.quantized(operands[0]):
                return _Affine(((found[0] - _ROUNDER, value.like(1)),), found[1])
            if operands[0].dtype == "int32":
                return self._affine(operands[0])
        operand = value.cast("float32")
        return _Affine(((operand, operand.like(1)),), operand.like(0))


def _is_fixed(term: Term) -> bool:
    if term.op == "load":
        return bool(term.view and term.view.buffer.static and not symbols_in([term.view.distinct()]))
    return term.op not in ("core", "take", "position") and not symbols_in([], formula=(term,))
