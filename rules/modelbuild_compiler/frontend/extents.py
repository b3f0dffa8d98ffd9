"""Extents as Relax holds them. Each distinct `Size` is one variable there, so equal sizes always match."""

import operator
from collections.abc import Callable
from typing import Any

from tvm import ir, relax, tirx

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.sizes import (
    Extent,
    is_less,
    is_same,
    larger,
    select,
    size_behind,
    smaller,
    truncated,
    varies,
)

_OPERATIONS: dict[type, Callable[[Extent, Extent], Extent]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Div: truncated,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: smaller,
    tirx.Max: larger,
    tirx.And: operator.mul,
    tirx.Or: larger,
    tirx.LT: is_less,
    tirx.GT: lambda left, right: is_less(right, left),
    tirx.LE: lambda left, right: is_less(left, right + 1),
    tirx.GE: lambda left, right: is_less(right, left + 1),
    tirx.EQ: is_same,
    tirx.NE: lambda left, right: 1 - is_same(left, right),
}


def extent_of(value: Any) -> Extent:
    """Of an extent that TVM has inferred."""
    if isinstance(value, tirx.IntImm):
        return int(value)
    if isinstance(value, ir.Var) and (size := size_behind(value)):
        return size
    if type(value) in _OPERATIONS:
        return _OPERATIONS[type(value)](extent_of(value.a), extent_of(value.b))
    if isinstance(value, tirx.Cast):
        return extent_of(value.value)
    if isinstance(value, tirx.Select):
        return select(*map(extent_of, (value.condition, value.true_value, value.false_value)))
    if isinstance(value, ir.Call) and value.op.name.endswith(".if_then_else"):
        return select(*map(extent_of, value.args))
    raise CompileError("the shape of its result depends on the values of an input, and must be fixed")


def settled(builder: relax.BlockBuilder, value: Any, known: Callable[[Extent], Extent] = lambda n: n) -> Any:
    """A variable for the value, in whose shape each extent is a number or a variable: that of `known`."""
    value = builder.normalize(value)
    if isinstance(value.ty, relax.TensorType) and isinstance(value.ty.shape, relax.ShapeExpr):
        given = list(value.ty.shape.values)
        extents = [known(extent_of(extent)) for extent in given]
        if not all(
            isinstance(old, ir.Var) and size_behind(old) == new
            if varies(new)
            else isinstance(old, tirx.IntImm)
            for old, new in zip(given, extents, strict=True)
        ):
            return builder.match_cast(value, relax.TensorType(extents, str(value.ty.dtype)))
    return value if isinstance(value, ir.Var) else builder.emit(value)


def sliced(size: Extent, start: Extent, stop: Extent, step: int) -> tuple[Extent, Extent]:
    """The first position and the length of a slice, as in Python."""

    def clamped(position: Extent) -> Extent:
        if not varies(position):
            position = max(-(1 << 48), min(position, 1 << 48))
        backwards = int(step < 0)
        before = larger(position + size, -backwards)
        return select(is_less(position, 0), before, smaller(position, size - backwards))

    start, stop = clamped(start), clamped(stop)
    return start, larger(0, -((start - stop) // step))
