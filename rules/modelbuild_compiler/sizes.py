"""Extents that are known only while a library runs, as formulas of bounded symbols.

An extent is an `int` or a `Size`, and arithmetic gives an `int` wherever it can. A `Size` is a polynomial in
a canonical form, so `==` asks whether two are the same formula, and a `Size` is true as it is not always 0.
`<` and its kin answer for the whole range, or raise `Undecided`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from math import gcd, prod
from typing import Any

import numpy as np
from tvm import ir, tirx

from modelbuild_compiler.dims import SizeRange
from modelbuild_compiler.errors import CompileError

#: An `int` or a `Size`.
Extent = Any
#: Up to this many combinations of sizes are all tried, which gives exact bounds.
_MOST_TRIED = 1 << 19


class Undecided(CompileError):
    """A comparison comes out one way for some sizes in range, and the other way for others."""


@dataclass(frozen=True)
class Symbol:
    """A ranged dimension or a count. As a factor, it stands for its size over `multiple_of`."""

    name: str
    min: int
    max: int
    typical: int
    multiple_of: int
    #: Whether the caller gives its size. Otherwise a kernel counts it.
    declared: bool = False

    def __str__(self) -> str:
        return self.name if self.multiple_of == 1 else f"({self.name} // {self.multiple_of})"


@dataclass(frozen=True)
class Operation:
    """A factor that no polynomial expresses: `op` is "//", "min" or "max". A divisor below 1 counts as 1."""

    op: str
    left: Extent
    right: Extent

    def __str__(self) -> str:
        if self.op != "//":
            return f"{self.op}({self.left}, {self.right})"
        left, right = (f"({side})" if " " in str(side) else side for side in (self.left, self.right))
        return f"({left} // {right})"


Factor = Symbol | Operation
_Terms = dict[tuple[Factor, ...], int]


@dataclass(frozen=True)
class Size:
    """A sum of products of factors, each with its coefficient. The greatest product comes first."""

    terms: tuple[tuple[tuple[Factor, ...], int], ...]

    # NumPy's numbers leave the arithmetic to this class.
    __array_priority__ = 100

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        text = ""
        for factors, coefficient in self.terms:
            words = []
            for factor in factors:
                whole = isinstance(factor, Symbol) and coefficient % factor.multiple_of == 0
                words.append(factor.name if whole else str(factor))  # type: ignore[union-attr]
                coefficient //= factor.multiple_of if whole else 1  # type: ignore[union-attr]
            words = [str(abs(coefficient))] * (abs(coefficient) != 1 or not words) + words
            text += (" - " if coefficient < 0 else " + ") + " * ".join(words)
        if len(self.terms) == 1 and text.startswith(" + (") and text.endswith(")") and words[1:] == []:
            return text[4:-1]
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def __tvm_ffi_object__(self) -> ir.Var:
        """TVM sees each size as one variable, and so has no arithmetic of its own to get wrong."""
        if self not in _VARIABLES:
            _VARIABLES[self] = tirx.Var("n", "int64")
            _SIZES[_VARIABLES[self]] = self
        return _VARIABLES[self]

    def __add__(self, other: Extent) -> Extent:
        if isinstance(other, ir.Expr):
            return variable(self) + other
        return _sum(self, other)

    def __mul__(self, other: Extent) -> Extent:
        if isinstance(other, ir.Expr):
            return variable(self) * other
        return _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return variable(self) - other if isinstance(other, ir.Expr) else self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return other - variable(self) if isinstance(other, ir.Expr) else -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _quotient(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return self - self // other * other

    def __rmod__(self, other: Extent) -> Extent:
        return other - other // self * self

    def __abs__(self) -> Extent:
        return larger(self, -self)

    def __lt__(self, other: Extent) -> Any:
        if isinstance(other, ir.Expr):
            return variable(self) < other
        low, high = bounds(self - other)
        if low < 0 <= high:
            raise Undecided(f"it has to know whether {self} is less than {other}, which varies with `dims`")
        return high < 0

    def __gt__(self, other: Extent) -> Any:
        return variable(self) > other if isinstance(other, ir.Expr) else not self < other + 1

    def __le__(self, other: Extent) -> Any:
        return self < other + 1

    def __ge__(self, other: Extent) -> Any:
        return self > other - 1

    def __index__(self) -> int:
        raise Undecided(f"it needs a fixed size where it is given {self}")


_VARIABLES: dict[Size, ir.Var] = {}
_SIZES: dict[ir.Var, Size] = {}


def symbol(name: str, sizes: SizeRange, declared: bool = False) -> Extent:
    """The extent that takes these sizes. Within a model, each symbol needs a name of its own."""
    if sizes.min == sizes.max:
        return sizes.max
    factor = Symbol(name, sizes.min, sizes.max, sizes.typical, sizes.multiple_of, declared)
    return _of(factor) * sizes.multiple_of


def variable(size: Size) -> ir.Var:
    return size.__tvm_ffi_object__()


def size_behind(value: ir.Var) -> Size | None:
    """The inverse of `variable`."""
    return _SIZES.get(value)


def varies(*extents: Extent) -> bool:
    return any(isinstance(extent, Size) for extent in extents)


def smaller(left: Extent, right: Extent) -> Extent:
    return _extreme("min", left, right) if varies(left, right) else min(left, right)


def larger(left: Extent, right: Extent) -> Extent:
    return _extreme("max", left, right) if varies(left, right) else max(left, right)


def is_less(left: Extent, right: Extent) -> Extent:
    """A truth is 1 or 0."""
    return smaller(larger(right - left, 0), 1)


def is_same(left: Extent, right: Extent) -> Extent:
    return 1 - is_less(left, right) - is_less(right, left)


def select(truth: Extent, yes: Extent, no: Extent) -> Extent:
    return no + truth * (yes - no)


def truncated(dividend: Extent, divisor: Extent) -> Extent:
    """The quotient, rounded towards 0."""
    if not varies(divisor) and divisor < 0:
        return -truncated(dividend, -divisor)
    return larger(dividend, 0) // divisor - larger(-dividend, 0) // divisor


def least_positive(extent: Extent) -> int:
    """Where it is more than 0, it is at least this."""
    return max(lower(extent), gcd(*_terms(extent).values()))


def lower(extent: Extent) -> int:
    """No size in range gives less."""
    return bounds(extent)[0]


def upper(extent: Extent) -> int:
    """No size in range gives more."""
    return bounds(extent)[1]


@cache
def typical(extent: Extent) -> int:
    if not varies(extent):
        return extent
    return int(evaluate(extent, {each: each.typical for each in symbols_of(extent)}))


def broadcast_shapes(*shapes: Sequence[Extent]) -> tuple[Extent, ...]:
    """Of shapes that are known to agree."""
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(next((extent for extent in column if extent != 1), 1) for column in columns)


@cache
def symbols_of(*extents: Extent | Factor) -> tuple[Symbol, ...]:
    found: set[Symbol] = set()
    for extent in extents:
        if isinstance(extent, Symbol):
            found.add(extent)
        elif isinstance(extent, Operation):
            found.update(symbols_of(extent.left, extent.right))
        elif isinstance(extent, Size):
            found.update(symbols_of(*_factors(extent)))
    return tuple(sorted(found, key=_rank))


def evaluate(extent: Extent | Factor, sizes: Mapping[Symbol, Any]) -> Any:
    """`sizes` are integers, or arrays of them that broadcast together."""
    if isinstance(extent, Symbol):
        return sizes[extent] // extent.multiple_of
    if isinstance(extent, Operation):
        left, right = evaluate(extent.left, sizes), evaluate(extent.right, sizes)
        if extent.op == "//":
            return left // np.maximum(right, 1)
        return np.minimum(left, right) if extent.op == "min" else np.maximum(left, right)
    terms = _terms(extent).items()
    return sum(prod((evaluate(each, sizes) for each in factors), start=n) for factors, n in terms)


def many_sizes(symbols: Sequence[Symbol]) -> dict[Symbol, np.ndarray]:
    """An axis of sizes for each symbol: all of them, or if those are too many, the lowest and the highest."""
    axes = [np.arange(each.min, each.max + 1, each.multiple_of) for each in symbols]
    while prod(map(len, axes)) > _MOST_TRIED:
        longest = max(range(len(axes)), key=lambda n: len(axes[n]))
        end = max(1, len(axes[longest]) // 4)
        axes[longest] = np.concatenate([axes[longest][:end], axes[longest][end:][-end:]])[
            : len(axes[longest]) - 1
        ]
    return dict(zip(symbols, np.ix_(*axes), strict=True))


def _every_size(symbols: Sequence[Symbol]) -> dict[Symbol, np.ndarray] | None:
    count = prod((each.max - each.min) // each.multiple_of + 1 for each in symbols)
    return many_sizes(symbols) if count <= _MOST_TRIED else None


def bounds(extent: Extent) -> tuple[int, int]:
    return _bounds(extent) if isinstance(extent, Size) else (extent, extent)


@cache
def _bounds(size: Size) -> tuple[int, int]:
    factors, symbols = _factors(size), symbols_of(size)
    # The n-th time that a factor occurs in a product, it is a variable of its own.
    products = [([(f, fs[:i].count(f)) for i, f in enumerate(fs)], n) for fs, n in size.terms]
    variables = list({key for keys, _ in products for key in keys})
    if len(variables) != len(symbols) or sum(len(symbols_of(each)) for each in factors) != len(symbols):
        if (sizes := _every_size(symbols)) is not None:
            values = evaluate(size, sizes)
            return int(values.min()), int(values.max())
        rest = _extent({fs: n for fs, n in size.terms if not _involves(fs, symbols[0])})
        if varies(rest) and not set(symbols_of(rest)) & set(symbols_of(size - rest)):
            return lower(rest) + lower(size - rest), upper(rest) + upper(size - rest)
    # What is linear in each variable has its extremes at their ends.
    ends = product(*(_factor_bounds(factor) for factor, _ in variables))
    corners = (dict(zip(variables, corner, strict=True)) for corner in ends)
    totals = [sum(prod((at[key] for key in keys), start=n) for keys, n in products) for at in corners]
    return min(totals), max(totals)


@cache
def _factor_bounds(factor: Factor) -> tuple[int, int]:
    if isinstance(factor, Symbol):
        return factor.min // factor.multiple_of, factor.max // factor.multiple_of
    if varies(factor.left) and varies(factor.right) and (sizes := _every_size(symbols_of(factor))):
        values = evaluate(factor, sizes)
        return int(values.min()), int(values.max())
    pairs = product(bounds(factor.left), bounds(factor.right))
    ends = [int(evaluate(Operation(factor.op, left, right), {})) for left, right in pairs]
    return min(ends), max(ends)


@cache
def _sum(left: Size, right: Extent) -> Extent:
    terms = Counter(_terms(left))
    terms.update(_terms(right))
    return _extent(terms)


@cache
def _product(first: Size, second: Extent) -> Extent:
    terms: Counter[tuple[Factor, ...]] = Counter()
    for (left, a), (right, b) in product(first.terms, _terms(second).items()):
        terms[tuple(sorted(left + right, key=_rank, reverse=True))] += a * b
    return _extent(terms)


def _extreme(op: str, left: Extent, right: Extent) -> Extent:
    low, high = bounds(left - right)
    if low >= 0 or high <= 0:
        return left if (high <= 0) == (op == "min") else right
    return _of(Operation(op, *sorted((left, right), key=repr)))


@cache
def _quotient(dividend: Extent, divisor: Extent) -> Extent:
    if not isinstance(divisor, Size):
        return _by_number(dividend, int(divisor))
    if (exact := _exact_quotient(dividend, divisor)) is not None:
        return exact
    if lower(divisor) < 0:
        raise Undecided(f"it divides by {divisor}, which may be negative")
    common = gcd(*_terms(dividend).values(), *_terms(divisor).values())
    if (
        exact := _exact_quotient(dividend, divisor // (content := gcd(*_terms(divisor).values())))
    ) is not None:
        return exact // content
    return _unless_constant(Operation("//", dividend // common, divisor // common))


def _by_number(dividend: Extent, divisor: int) -> Extent:
    if divisor < 0:
        return -dividend // -divisor
    terms = _terms(dividend)
    if next(iter(terms.values())) < 0:
        return -((divisor - 1 - dividend) // divisor)
    whole = _extent({factors: n // divisor for factors, n in terms.items()})
    rest = _terms(dividend - whole * divisor)
    common = gcd(divisor, *(n for factors, n in rest.items() if factors))
    left, divisor = _extent({factors: n // common for factors, n in rest.items()}), divisor // common
    if not varies(left):
        return whole
    for factors, n in left.terms:
        inner = factors[0] if len(factors) == n == 1 else None
        if isinstance(inner, Operation) and inner.op == "//" and not varies(inner.right):
            # Two divisions in a row are one.
            return whole + ((left - _of(inner)) * inner.right + inner.left) // (inner.right * divisor)
    return whole + _unless_constant(Operation("//", left, divisor))


def _exact_quotient(dividend: Extent, divisor: Size) -> Extent | None:
    """By long division."""
    (first, coefficient), result = divisor.terms[0], 0
    while dividend != 0:
        factors, n = next(iter(_terms(dividend).items()))
        if n % coefficient or Counter(first) - Counter(factors):
            return None
        step = _extent({tuple((Counter(factors) - Counter(first)).elements()): n // coefficient})
        result, dividend = result + step, dividend - step * divisor
    return result


def _unless_constant(factor: Operation) -> Extent:
    low, high = _factor_bounds(factor)
    return low if low == high else _of(factor)


def _of(factor: Factor) -> Size:
    return Size((((factor,), 1),))


def _terms(extent: Extent) -> _Terms:
    return dict(extent.terms) if isinstance(extent, Size) else {(): int(extent)}


def _factors(extent: Extent) -> list[Factor]:
    return list(dict.fromkeys(factor for factors in _terms(extent) for factor in factors))


def _involves(factors: Iterable[Factor], one: Symbol) -> bool:
    return any(one in symbols_of(factor) for factor in factors)


def _extent(terms: Mapping[tuple[Factor, ...], int]) -> Extent:
    kept = [(factors, n) for factors, n in terms.items() if n]
    if not any(factors for factors, _ in kept):
        return terms.get((), 0)
    return Size(tuple(sorted(kept, key=lambda term: (len(term[0]), [*map(_rank, term[0])]), reverse=True)))


@cache
def _rank(factor: Factor) -> str:
    return repr(factor)
