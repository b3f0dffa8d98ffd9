"""The `dims` attribute of the rules that compile: for each dynamic dimension, one size or a range."""

import math
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import Discriminator, Field, Tag, model_validator

from modelbuild.api import Attributes
from modelbuild_compiler.dims import SizeRange

Size = Annotated[int, Field(ge=0, lt=2**31)]
PositiveSize = Annotated[Size, Field(ge=1)]


class Range(Attributes):
    """The sizes that one library takes for a dimension."""

    max: PositiveSize
    """The greatest size. Memory is planned for it."""
    min: Size | None = None
    """The least size. The default is `multiple_of`."""
    typical: Size | None = None
    """The size that schedules, tuning and timing favour. The default is the geometric mean of the ends."""
    multiple_of: PositiveSize = 1
    """Only its multiples are taken."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        step = self.multiple_of
        for name, size in (("max", self.max), ("min", self.min), ("typical", self.typical)):
            if size is not None and size % step:
                nearest = " or ".join(str(n) for n in (size - size % step, size - size % step + step) if n)
                raise ValueError(f"{name} = {size} is not a multiple of {step}. Did you mean {nearest}?")
        if self._least > self.max:
            raise ValueError(f"min = {self.min} is above max = {self.max}")
        if self.typical is not None and not self._least <= self.typical <= self.max:
            raise ValueError(f"typical = {self.typical} lies outside the range, {self._least} to {self.max}")
        return self

    @property
    def _least(self) -> int:
        return self.multiple_of if self.min is None else self.min

    def resolved(self) -> SizeRange:
        step = self.multiple_of
        middle = round(math.sqrt(max(self._least, step) * self.max) / step) * step
        return SizeRange(self._least, self.max, middle if self.typical is None else self.typical, step)


Dim = Annotated[
    Annotated[Size, Tag("<size>")] | Annotated[Range, Tag("<range>")],
    Discriminator(lambda value: "<range>" if isinstance(value, dict | Range) else "<size>"),
]


def resolved_dims(dims: Mapping[str, int | Range]) -> dict[str, int | SizeRange]:
    return {name: dim if isinstance(dim, int) else dim.resolved() for name, dim in dims.items()}
