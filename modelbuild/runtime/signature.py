"""Named, typed tensors, and checking what a caller gives against them."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from numpy.typing import ArrayLike


class ModelError(ValueError):
    """A library cannot be loaded, or was used wrongly. The message says how."""


@dataclass(frozen=True)
class Tensor:
    name: str
    #: The greatest, if it varies.
    shape: tuple[int, ...]
    #: NumPy's name.
    dtype: str
    #: If the shape varies: for each axis that does, its dimension, or a formula of dimensions and counts.
    dims: tuple[str | None, ...] = ()

    @property
    def axes(self) -> tuple[int | str, ...]:
        """Each axis's one size, or what it follows."""
        return tuple(dim or size for size, dim in zip_longest(self.shape, self.dims))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def accept(self, value: ArrayLike, role: str) -> np.ndarray:
        """`value` as a dense array. Nothing is cast or broadcast."""
        array = np.asarray(value, order="C")
        if array.shape != self.shape and not (
            array.ndim == len(self.dims) > 0
            and all(isinstance(own, str) or own == n for own, n in zip(self.axes, array.shape, strict=True))
        ):
            raise ModelError(
                f"the {role} '{self.name}' has shape {list(array.shape)}, "
                f"but the library was built for [{', '.join(map(str, self.axes))}]"
            )
        if array.dtype != self.dtype:
            advice = f"Convert it with .astype('{self.dtype}')."
            if role == "parameter" and array.dtype.kind == "f" and np.dtype(self.dtype).kind in "iu":
                advice = "It is quantized: build the target again from the new checkpoint instead."
            raise ModelError(
                f"the {role} '{self.name}' is {array.dtype}, but the library takes {self.dtype}. {advice}"
            )
        return array


@dataclass(frozen=True)
class Dimension:
    """An axis of the inputs that takes every multiple of `multiple_of` from `min` to `max`."""

    name: str
    min: int
    max: int
    typical: int
    multiple_of: int

    @property
    def sizes(self) -> range:
        return range(self.min, self.max + 1, self.multiple_of)


def sizes_of(dims: Sequence[Dimension], inputs: Sequence[Tensor], arrays: Sequence[np.ndarray]) -> list[int]:
    """The size that accepted arrays give to each dimension."""
    found: dict[str, tuple[int, str]] = {}
    for tensor, array in zip(inputs, arrays, strict=True):
        for name, size in zip(tensor.dims, array.shape, strict=False):
            if name and (first := found.setdefault(name, (size, tensor.name)))[0] != size:
                raise ModelError(
                    f"{name} is {first[0]} in the input '{first[1]}', but {size} in '{tensor.name}'"
                )
    for dim in dims:
        size, name = found[dim.name]
        if size not in dim.sizes:
            multiples = f" in multiples of {dim.multiple_of}" * (dim.multiple_of > 1)
            raise ModelError(
                f"{dim.name} is {size} in the input '{name}', but the library takes "
                f"{dim.min} to {dim.max}{multiples}"
            )
    return [found[dim.name][0] for dim in dims]


def refuse_unknown(given: Iterable[str], known: Collection[str], role: str) -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, n=1)
            listed = ", ".join(list(known)[:20]) + (", …" if len(known) > 20 else "")
            hint = f"Did you mean '{nearest[0]}'?" if nearest else f"It has: {listed or 'none'}."
            raise ModelError(f"the model has no {role} '{name}'. {hint}")


def bind(
    names: Sequence[str], positional: Sequence[ArrayLike], named: Mapping[str, ArrayLike]
) -> list[ArrayLike]:
    """A call's values, in the order of the inputs' `names`."""
    if len(positional) > len(names):
        raise ModelError(f"{len(positional)} inputs were given, but the model takes: {', '.join(names)}")
    refuse_unknown(named, names, "input")
    for name in names[: len(positional)]:
        if name in named:
            raise ModelError(f"the input '{name}' was given both by position and by name")
    rest = names[len(positional) :]
    if missing := [name for name in rest if name not in named]:
        raise ModelError(f"no value was given for the input {', '.join(map(repr, missing))}")
    return [*positional, *(named[name] for name in rest)]
