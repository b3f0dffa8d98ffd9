"""The compiler's own operations, for what Relax has no operator. Each travels there as an external call.

- `count(value)` gives the symbol that is its result's length that value.
- `fail(exceeds, counted)` ends the run if the first's length is 1.
- `compact`, `sort`, `suppress` and `choose` are the cores of those names in `ir/kernel.py`.
- `bits(value)` is the same bits, in another type.
- `hold(first?)` is storage that a loop may write again. `enter` and `repeat` enclose the loop's body, and
  `append(rows, before, value)` stores a row after as many as `before` is long.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import relax

from modelbuild_compiler.dims import SizeRange
from modelbuild_compiler.errors import DimensionError
from modelbuild_compiler.frontend.extents import extent_of, settled
from modelbuild_compiler.sizes import Extent, is_less, lower, symbol, symbols_of

PREFIX = "own."
#: How the names of counts start.
COUNT = "count #"
#: What stands for the bound of a count that the graph does not bound, until its name in `dims` is known.
UNBOUNDED = 1 << 12
#: Schedules favour a count of this, or else its greatest.
_USUAL_COUNT = 64


def primitive(
    builder: relax.BlockBuilder,
    name: str,
    operands: Sequence[Any],
    shape: Sequence[Extent],
    dtype: str,
    **attributes: Any,
) -> Any:
    arguments = [settled(builder, operand) for operand in operands]
    call = relax.call_dps_packed(
        f"{PREFIX}{name} {json.dumps(attributes)}", arguments, relax.TensorType(shape, dtype)
    )
    return builder.emit(call)


class Counts:
    """Makes the symbols of sizes that depend on values. `limits` are the user's bounds, by name."""

    def __init__(self, builder: relax.BlockBuilder, limits: Mapping[str, int]) -> None:
        self._builder, self._limits = builder, limits
        #: By each symbol's name: the value that it was counted for, and whether it still needs a bound.
        self.origins: dict[str, tuple[str, bool]] = {}
        #: What has been counted, by whatever its converter knows it by, so that equal counts are one symbol.
        self.remembered: dict[object, Any] = {}
        #: For a value made from a mask: that mask, and how many copies of it it holds.
        self.masks: dict[object, tuple[object, Extent]] = {}

    def marker(self, value: Any, most: int, origin: str = "", unbounded: bool = False) -> Any:
        """A tensor whose length is `value`, held to between 0 and `most`."""
        name = f"{COUNT}{len(self.origins)}"
        self.origins[name] = origin, unbounded
        size = symbol(name, SizeRange(0, most, min(most, _USUAL_COUNT)))
        return primitive(self._builder, "count", [value], [size], "int8")

    def of(self, value: Any, most: int | None, origin: str) -> Extent:
        """`value`, which is at most `most` if the graph bounds it. Beyond the user's bound, a run fails."""
        limit = self._limits.get(f"{COUNT}{len(self.origins)}", self._limits.get(origin))
        if most == 0:
            return 0
        bound = min((n for n in (most, limit) if n is not None), default=UNBOUNDED)
        counted = self.marker(value, bound, origin, most is None and limit is None)
        # The flag is made in any case, so that the names of later counts do not depend on the limits.
        exceeds = self.marker(
            relax.op.greater(relax.op.astype(value, "int64"), relax.const(bound, "int64")), 1
        )
        if bound != most:
            primitive(self._builder, "fail", [exceeds, counted], [], "int8")
        return length(counted)

    def require(self, extent: Extent) -> None:
        """Ends a run in which counts make an extent negative, as a window does that no longer fits."""
        if lower(extent) < 0 and not all(each.declared for each in symbols_of(extent)):
            given = relax.op.shape_to_tensor(relax.ShapeExpr([is_less(extent, 0)]))
            subject = relax.op.broadcast_to(relax.const(0, "int8"), [extent])
            primitive(self._builder, "fail", [self.marker(given, 1), subject], [], "int8")

    def is_settled(self, extents: Sequence[Extent], marker: Any) -> bool:
        """Whether all that these extents depend on was counted before the marker."""
        names = list(self.origins)
        later = names[names.index(symbols_of(length(marker))[0].name) :]
        return not any(not each.declared and each.name in later for each in symbols_of(*extents))

    def require_bounds(self, names: Mapping[str, str]) -> None:
        """`names` are those that the model's outputs have for counts."""
        for count, (origin, unbounded) in self.origins.items():
            if unbounded:
                name = json.dumps(names.get(count, origin), ensure_ascii=False)
                raise DimensionError(
                    f"the length of {origin} depends on values, and nothing bounds it. "
                    f"Give the most that it can have, as in dims = {{ {name} = {{ max = 1000 }} }}."
                )


def length(marker: Any) -> Extent:
    return extent_of(marker.ty.shape.values[0])
