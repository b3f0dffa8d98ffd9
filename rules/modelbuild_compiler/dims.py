"""The sizes that a model's named dimensions may have. Importing this module does not import TVM."""

from collections.abc import Mapping
from dataclasses import dataclass

from modelbuild_compiler.errors import DimensionError


@dataclass(frozen=True)
class SizeRange:
    """Every multiple of `multiple_of` from `min` to `max`. Schedules favour `typical`, one of them."""

    min: int
    max: int
    typical: int
    multiple_of: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.min <= self.typical <= self.max or self.max < 1 or self.multiple_of < 1:
            raise DimensionError(
                f"a range needs 0 <= min <= typical <= max and a positive max, unlike {self}"
            )
        if any(size % self.multiple_of for size in (self.min, self.max, self.typical)):
            raise DimensionError(f"min, max and typical must be multiples of multiple_of, unlike in {self}")

    @property
    def sizes(self) -> range:
        return range(self.min, self.max + 1, self.multiple_of)


#: For each named dimension, its one size or its range.
Dims = Mapping[str, int | SizeRange]
