"""The state of lowering, and the table of operators that have rules."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Buffer, Shape, View
from modelbuild_compiler.lowering.encoded import Encoded, GroupedWeights
from modelbuild_compiler.target.processor import Processor


@dataclass
class Lowering:
    """Every operator is lowered at once, and the tables remember what its result was made from.

    A later operator may read that instead. Kernels whose results then go unread are dropped.
    """

    program: Program
    processor: Processor
    #: Whether the sums of neighbouring int8 weights are likely to be small.
    bounded_pairs: bool = False
    encodings: dict[View, Encoded] = field(default_factory=dict)
    before_reshape: dict[View, View] = field(default_factory=dict)
    before_zero_padding: dict[View, tuple[View, list[tuple[int, int]]]] = field(default_factory=dict)
    grouped: dict[Buffer, GroupedWeights] = field(default_factory=dict)
    #: The weights whose products are computed in float16.
    half_weights: set[Buffer] = field(default_factory=set)
    #: For each cache that nothing has been appended to yet: its past, and its whole room.
    growing: dict[View, View] = field(default_factory=dict)
    #: The operator that first gave each result, its call and its arguments.
    origins: dict[View, tuple[str, "Call", tuple[Any, ...]]] = field(default_factory=dict)

    def encoded(self, view: View) -> Encoded:
        return self.encodings.get(view) or Encoded.plain(self.program, view)

    def decode(self, encoded: Encoded) -> View:
        view = encoded.decode(self.program)
        self.encodings[view] = encoded
        return view

    def rearrange(self, view: View, change: Callable[[View], View]) -> View:
        """Moves a tensor's elements about, and those of its encoding with them."""
        result = change(view)
        if view in self.encodings:
            self.encodings[result] = self.encodings[view].viewed(change)
        return result


@dataclass(frozen=True)
class Call:
    """The attributes of a Relax call, and the shape and type of its (first) result."""

    attrs: Any
    shape: Shape
    dtype: str


#: Takes the `Lowering`, the `Call` and the call's arguments, and gives a view or a tuple of them.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
_Rule = TypeVar("_Rule", bound=Rule)


def lowers(*operators: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys((f"relax.{name}" for name in operators), rule))
        return rule

    return register


def integers(values: Any) -> list[int]:
    return [int(value) for value in values]
