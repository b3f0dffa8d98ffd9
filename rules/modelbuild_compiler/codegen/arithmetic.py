"""Turns formulas into TIR. A value that is the same in every lane stays a scalar until it meets a vector."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from modelbuild_compiler.codegen import approximations, libm
from modelbuild_compiler.codegen.writer import (
    Expr,
    Writer,
    cast,
    element,
    index,
    lanes_at,
    lanes_of,
    number,
    scalar,
    spread,
    vector,
)
from modelbuild_compiler.ir.formula import Formula, Term, neutral
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.ir.wrapping import WRAPPING
from modelbuild_compiler.sizes import Extent, lower, varies

#: Gives a view's offset at the current position, and its stride from lane to lane.
Locate = Callable[[View], tuple[Expr, int]]

OPERATIONS: dict[str, Callable[..., Expr]] = {
    "add": tirx.Add,
    "subtract": tirx.Sub,
    "multiply": tirx.Mul,
    "divide": lambda x, y: tirx.Div(x, y) if "float" in element(x) else _whole_quotient(x, y),
    # TIR's Max and Min give their second operand when either is NaN, and that should be the data.
    # The strict ones pass on a NaN in either.
    "maximum": lambda x, bound: tirx.Max(bound, x),
    "minimum": lambda x, bound: tirx.Min(bound, x),
    "strict_maximum": lambda x, y: tirx.Select(tirx.EQ(y, y), tirx.Max(y, x), y),
    "strict_minimum": lambda x, y: tirx.Select(tirx.EQ(y, y), tirx.Min(y, x), y),
    "negative": lambda x: x * number(-1, x),
    "abs": lambda x: tirx.abs(x) if "float" in element(x) else _whole_magnitude(x),
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "equal": tirx.EQ,
    "not_equal": tirx.NE,
    "isnan": lambda x: tirx.Not(tirx.EQ(x, x)),
    "logical_and": tirx.And,
    "logical_or": tirx.Or,
    "logical_not": tirx.Not,
    "bitwise_and": tirx.bitwise_and,
    "bitwise_xor": tirx.bitwise_xor,
    "select": tirx.Select,
    "round": tirx.nearbyint,
    "sigmoid": lambda x: tirx.Div(number(1, x), tirx.exp(number(0, x) - x) + number(1, x)),
    **{name: getattr(tirx, name) for name in ["sqrt", "floor", "ceil", "exp", "log", "sin", "cos", "power"]},
}
_FLOAT32 = {name: getattr(approximations, name) for name in ("exp", "sigmoid", "erf", "tanh", "log")}
#: TVM expands each bound integer into those bound after it, which takes time exponential in their chain.
#: The approximations bind integers too.
_DEEPEST_BOUND = 3


def evaluate(
    writer: Writer, formula: Formula, locate: Locate | None, lanes: int, cores: Sequence[Expr]
) -> Expr:
    # A product that is used once stays inside its sum, where TVM makes it a fused multiply-add.
    uses = Counter(arg for term in formula for arg in term.args)
    values: list[Expr] = []
    depths: list[int] = []
    for position, term in enumerate(formula):
        args = [values[arg] for arg in term.args]
        depth = max((depths[arg] for arg in term.args), default=0)
        if term.view is not None:
            assert locate is not None
            value = _fetch(writer, term, args, *locate(term.view), lanes)
        elif term.op == "core":
            value = cores[int(term.value[0])]
        else:
            if term.op in _FLOAT32 and depth > _DEEPEST_BOUND and lanes_of(args[0]) == 1:
                args, depth = [writer.variable(args[0]).value], 0
            value = _apply(writer, term, args)
        depth += (uses[position] > 1) + 2 * (term.op in _FLOAT32)
        if depth > _DEEPEST_BOUND and term.dtype.endswith(("int32", "int64")) and lanes_of(value) == 1:
            value, depth = writer.variable(value).value, 0
        elif uses[position] > 1:
            value = writer.let(value)
        values.append(value)
        depths.append(depth)
    return values[-1]


def finish(writer: Writer, kernel: Kernel, locate: Locate, lanes: int, *cores: Expr) -> None:
    """Stores the kernel's formula of one vector of its core's results."""
    value = evaluate(writer, kernel.formula, locate, lanes, cores)
    offset, stride = locate(kernel.out)
    writer.store(kernel.out.buffer, offset, value, lanes, stride)


def identity(combine: str, dtype: str, lanes: int) -> Expr:
    return spread(tirx.const(neutral(combine, dtype), dtype), lanes)


def add_lanes(writer: Writer, vectors: Sequence[Expr]) -> Expr:
    """One vector, whose first lanes are the sums of each of `vectors`. Their lanes are a power of two."""
    count = 1 << (len(vectors) - 1).bit_length()
    vectors = [*vectors, *[vectors[-1]] * (count - len(vectors))]
    while len(vectors) > 1 or lanes_of(vectors[0]) > count:
        pairs = [vectors[start : start + 2] for start in range(0, len(vectors), 2)]
        lanes = sum(map(lanes_of, pairs[0]))
        step = 2 if lanes * len(pairs) > count else 1
        parts = [[tirx.Shuffle(pair, list(range(n, lanes, step))) for n in range(step)] for pair in pairs]
        vectors = [writer.let(sum(rest, first)) for first, *rest in parts]
    return vectors[0]


def _fetch(writer: Writer, term: Term, args: list[Expr], offset: Expr, stride: Extent, lanes: int) -> Expr:
    assert term.view is not None
    if term.op == "position":
        return lanes_at(offset, lanes, stride)
    if term.op != "take":
        return writer.load(term.view.buffer, offset, lanes, stride)
    pitch, extent = (index(n) if varies(n) else n for n in term.value)
    offset = index(offset) if varies(offset) else offset
    position = _position(writer, args[0], term.value[1])
    value = writer.load(term.view.buffer, position * pitch + offset, lanes, stride)
    # An empty axis has no element to clamp to.
    return (
        tirx.if_then_else(extent > 0, value, number(0, value))
        if not lower(term.value[1]) and varies(term.value[1])
        else value
    )


def _apply(writer: Writer, term: Term, args: list[Expr]) -> Expr:
    if term.op == "constant":
        return scalar(term.value[0], term.dtype)
    if term.op == "cast":
        return _convert(args[0], term.dtype)
    if term.op == "reinterpret":
        return tirx.reinterpret(vector(term.dtype, lanes_of(args[0])), args[0])
    if term.dtype == "float32" and term.op in _FLOAT32:
        return _FLOAT32[term.op](writer, args[0])
    if term.op in ("equal", "not_equal", "less", "less_equal") and element(args[0]) == "bool":
        # TVM would compare vectors of booleans as floats.
        args = [cast(arg, "int32") for arg in args]
    lanes = max(map(lanes_of, args))
    args = [spread(arg, lanes) for arg in args]
    if term.op.startswith(WRAPPING):
        return _wrapped(term.op.removeprefix(WRAPPING), args)
    return libm.call(writer, term.op, *args) if term.op in libm.FUNCTIONS else OPERATIONS[term.op](*args)


def _wrapped(op: str, args: list[Expr]) -> Expr:
    """Twice as many bits cannot overflow. LLVM narrows the operation again, and drops the promise."""
    dtype = element(args[0])
    if op == "abs" and dtype.startswith("u"):
        return args[0]
    signed, wide = ("int32", "int64") if dtype.endswith("32") else ("int64", "int128")
    widened = [cast(cast(arg, signed), wide) for arg in args]
    if op in ("abs", "negative"):
        result = cast(tirx.Sub(cast(number(0, args[0]), wide), *widened), dtype)
        return tirx.Max(args[0], result) if op == "abs" else result
    return cast(OPERATIONS[op](*widened), dtype)


def _whole_magnitude(x: Expr) -> Expr:
    return x if element(x).startswith("u") else tirx.Max(x, number(0, x) - x)


def _whole_quotient(x: Expr, y: Expr) -> Expr:
    """x86 traps on a division by 0, and on the least integer over -1. The first gives `x` here."""
    safe = tirx.Select(tirx.EQ(y, number(0, y)), number(1, y), y)
    if element(x).startswith("u"):
        return tirx.Div(x, safe)
    negates = tirx.EQ(y, number(-1, y))
    return tirx.Select(negates, number(0, x) - x, tirx.Div(x, tirx.Select(negates, number(1, y), safe)))


def _convert(value: Expr, dtype: str) -> Expr:
    if dtype == "bool":
        return tirx.Not(tirx.EQ(value, number(0, value)))
    # Vector conversions go between floats and 32-bit integers.
    ends = (element(value), dtype)
    if any("float" in end for end in ends) and any(
        np.dtype(end).itemsize < 4 and "float" not in end for end in ends
    ):
        value = cast(value, "int32")
    return cast(value, dtype)


def _position(writer: Writer, given: Expr, extent: Extent) -> Expr:
    """A negative index counts from the end. One out of range is clamped, and cannot crash a library."""
    given = writer.let(cast(given, "int64"))
    wrapped = tirx.Select(given < number(0, given), given + number(extent, given), given)
    return tirx.Min(tirx.Max(wrapped, number(0, given)), number(extent - 1, given))
