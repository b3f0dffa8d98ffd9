"""Reads a pickle without running it.

There is no list of trusted names. Every class or function that a pickle names becomes an empty stand-in,
and every call, attribute or item that the pickle applies to one is only written down.
"""

import io
import pickle
import pickletools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from modelbuild_rules.shared.checkpoints.mapped import MemoryStream
from modelbuild_rules.shared.checkpoints.tensor import damaged, truncated


class Inert:
    """The record of a call to the global `origin`."""

    origin: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    pairs: list[tuple[Any, Any]]
    elements: list[Any]

    def __new__(cls, /, *args: Any, **keywords: Any) -> "Inert":
        self = super().__new__(cls)
        self.args, self.state, self.pairs, self.elements = args, None, [], []
        return self

    def __call__(self, /, *args: Any, **keywords: Any) -> "Inert":
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)


@dataclass(frozen=True)
class Persistent:
    """A pickle's reference to something that is stored outside it."""

    fields: tuple[Any, ...]


def origin(value: object) -> str:
    """The dotted name of the global that `value` is or was made by; empty for plain data."""
    return value.origin if isinstance(value, Inert | type) else ""  # type: ignore[union-attr]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: memoryview) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")
        self.references: list[Persistent] = []

    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"origin": f"{module}.{name}"})

    def persistent_load(self, fields: Any) -> Any:
        # The legacy format saves the source text of each module's class beside the class.
        if fields[0] == "module":
            return fields[1]
        self.references.append(Persistent(tuple(fields)))
        return self.references[-1]


@dataclass(frozen=True)
class Pickled:
    value: Any
    references: list[Persistent]
    #: What follows the pickle.
    rest: memoryview


def unpickle(data: memoryview) -> Pickled:
    """Reads the pickle at the start of `data`."""
    end = _scan(data)
    unpickler = _Unpickler(data[:end])
    try:
        return Pickled(unpickler.load(), unpickler.references, data[end:])
    except (pickle.UnpicklingError, EOFError) as error:
        raise damaged(f"its pickle is invalid ({error})") from None


def _scan(data: memoryview) -> int:
    """Finds the pickle's end, and refuses sizes that the unpickler would allocate before checking."""
    stream = MemoryStream(data)
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):  # type: ignore[arg-type]
            if opcode.name.endswith("PUT") and argument > count:  # type: ignore[operator]
                raise damaged("its pickle numbers more objects than it holds")
    except ValueError as error:
        if stream.tell() >= len(data):
            raise truncated("it ends in the middle of its pickle") from None
        raise damaged(f"its pickle is invalid ({error})") from None
    return stream.tell()
