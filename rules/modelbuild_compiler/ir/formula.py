"""Elementwise arithmetic as straight-line code, which kernels apply to their results before storing them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from modelbuild_compiler.ir.view import View
from modelbuild_compiler.sizes import Extent, varies

_PREDICATES = {"less", "less_equal", "equal", "not_equal", "isnan"}
# In vector instructions. Any other operation costs one.
_COSTS = {"divide": 6, "sqrt": 8, "exp": 14, "sigmoid": 20, "tanh": 18, "erf": 20, "log": 24}
_CALLS = "power sin cos tan sinh cosh asin acos atan asinh acosh atanh fmod"
_COSTS |= dict.fromkeys(_CALLS.split(), 200) | {"constant": 0, "core": 0}


@dataclass(frozen=True)
class Term:
    """One step of a formula. `args` are the positions of earlier steps.

    Five operations fetch a value:
    - `constant` is `value[0]`, which may be a `Size`.
    - `position` is where in its buffer `view` would read. Nothing is read, so that may be anywhere.
    - `load` reads `view`.
    - `take` reads `view`, moved along an axis of stride `value[0]` and extent `value[1]` by its argument.
    - `core` is result `value[0]` of the loops that the formula is attached to.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    view: View | None = None
    value: tuple[Extent | float, ...] = ()


#: The last term is the result.
Formula = tuple[Term, ...]


def cost(formula: Formula) -> int:
    return sum(_COSTS.get(term.op, 1) for term in formula)


def substitute(formula: Formula, view: View, definition: Formula) -> Formula:
    """`formula`, with `definition` computed wherever it loads `view`."""
    terms = list(definition)
    moved: list[int] = []
    for term in formula:
        if term.op == "load" and term.view == view:
            moved.append(len(definition) - 1)
        else:
            moved.append(len(terms))
            terms.append(replace(term, args=tuple(moved[arg] for arg in term.args)))
    return tuple(terms)


@dataclass(frozen=True, eq=False)
class Value:
    """An expression under construction. Python numbers take the type of the value that they meet."""

    term: Term
    operands: tuple["Value", ...] = ()

    @property
    def dtype(self) -> str:
        return self.term.dtype

    def apply(self, op: str, *others: "Value | float") -> "Value":
        dtype = "bool" if op in _PREDICATES else self.dtype
        return Value(Term(op, dtype), (self, *map(self.like, others)))

    def like(self, other: "Value | float") -> "Value":
        return other if isinstance(other, Value) else constant(other, self.dtype)

    def cast(self, dtype: str) -> "Value":
        if self.equals(0):
            return constant(0, dtype)
        return self if dtype == self.dtype else Value(Term("cast", dtype), (self,))

    def reinterpret(self, dtype: str) -> "Value":
        return Value(Term("reinterpret", dtype), (self,))

    def clip(self, low: "Value | float", high: "Value | float") -> "Value":
        return self.apply("maximum", low).apply("minimum", high)

    def select(self, yes: "Value", no: "Value | float") -> "Value":
        if self.term.op == "constant" and not varies(*self.term.value):
            return yes.like(no) if self.equals(0) else yes
        return Value(Term("select", yes.dtype), (self, yes, yes.like(no)))

    def __add__(self, other: "Value | float") -> "Value":
        return self if self.like(other).equals(0) else self.apply("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self if self.like(other).equals(0) else self.apply("subtract", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self if self.like(other).equals(1) else self.apply("multiply", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.apply("divide", other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __lt__(self, other: "Value | float") -> "Value":
        return self.apply("less", other)

    def equals(self, number: int) -> bool:
        """Whether this is known to be that number."""
        return self.term.op == "constant" and self.term.value == (number,)

    def formula(self) -> Formula:
        positions: dict[Term, int] = {}
        seen: dict[Value, int] = {}

        def visit(value: Value) -> int:
            if value not in seen:
                term = replace(value.term, args=tuple(map(visit, value.operands)))
                seen[value] = positions.setdefault(term, len(positions))
            return seen[value]

        visit(self)
        return tuple(positions)


Function = Callable[..., Value]


def values_of(formula: Formula, change: Callable[[Value], Value] = lambda value: value) -> list[Value]:
    """One for each term. `change` is given each, on operands that it has already changed."""
    values: list[Value] = []
    for term in formula:
        values.append(change(Value(term, tuple(values[arg] for arg in term.args))))
    return values


def rewritten(formula: Formula, change: Callable[[Value], Value]) -> Formula:
    return values_of(formula, change)[-1].formula()


def constant(number: Extent | float, dtype: str) -> Value:
    if varies(number):
        return Value(Term("constant", "int64", value=(number,))).cast(dtype)
    return Value(Term("constant", dtype, value=(float(number) if "float" in dtype else int(number),)))


def load(view: View) -> Value:
    return Value(Term("load", view.dtype, view=view))


def position(view: View) -> Value:
    return Value(Term("position", "int64", view=view))


def take(view: View, index: Value, stride: Extent, extent: Extent) -> Value:
    return Value(Term("take", view.dtype, view=view, value=(stride, extent)), (index,))


def core(dtype: str, position: int = 0) -> Value:
    return Value(Term("core", dtype, value=(position,)))


def total(values: Iterable[Value]) -> Value:
    first, *rest = values
    return sum(rest, first)


def views_of(formula: Formula) -> list[View]:
    return [term.view for term in formula if term.view is not None]


def with_views(formula: Formula, views: Sequence[View]) -> Formula:
    """The inverse of `views_of`."""
    remaining = iter(views)
    return tuple(term if term.view is None else replace(term, view=next(remaining)) for term in formula)


def neutral(combine: str, dtype: str) -> float:
    """What a sum, maximum or minimum starts from."""
    if combine == "add":
        return 0
    low, high = (-np.inf, np.inf) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if combine.endswith("maximum") else high
