"""Named, typed tensors, and checking what a caller gives against them."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


class ModelError(ValueError):
    """A library cannot be loaded, or was used wrongly. The message says how."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    #: NumPy's name.
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def accept(self, value: ArrayLike, role: str) -> np.ndarray:
        """`value` as a dense array. Nothing is cast or broadcast."""
        array = np.asarray(value, order="C")
        if array.shape != self.shape:
            raise ModelError(
                f"the {role} '{self.name}' has shape {list(array.shape)}, "
                f"but the library was built for {list(self.shape)}"
            )
        if array.dtype != self.dtype:
            advice = f"Convert it with .astype('{self.dtype}')."
            if role == "parameter" and array.dtype.kind == "f" and np.dtype(self.dtype).kind in "iu":
                advice = "It is quantized: build the target again from the new checkpoint instead."
            raise ModelError(
                f"the {role} '{self.name}' is {array.dtype}, but the library takes {self.dtype}. {advice}"
            )
        return array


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
