"""Typed arguments and results for steps. Each rule's `steps.py` declares those of its own steps.

The engine carries both as JSON. Workers import this, so it does without pydantic.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Self, TypeVar, Union, get_args, get_origin, get_type_hints

from modelbuild.api import Context

T = TypeVar("T")

#: Marks a result that differs from run to run, such as a latency.
Measured = Annotated[T, "measured"]


@dataclass(frozen=True)
class Count:
    """A result that says how much work this run did, and what to show when it is served from the cache."""

    value: int
    when_cached: int = 0


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """What a step takes. `explain` shows these fields, so they are named as in a build file.

    Reading passes over the fields that a class lacks, so shared code can declare just those that it needs.
    """

    def json(self) -> dict[str, Any]:
        """For `Step.args`."""
        return to_json(self)

    @classmethod
    def parse(cls, args: Mapping[str, Any]) -> Self:
        return from_json(cls, args)

    @classmethod
    def of(cls, context: Context) -> Self:
        return cls.parse(context.args)


@dataclass(frozen=True, kw_only=True)
class Results:
    """What a step reports. Each field that is not None is one of the target's metrics."""

    def report(self, context: Context) -> None:
        for name, kind in get_type_hints(type(self), include_extras=True).items():
            value = getattr(self, name)
            if isinstance(value, Count):
                context.count(name, value.value, when_cached=value.when_cached)
            elif value is not None:
                is_measured = any("measured" in get_args(each) for each in (kind, *get_args(kind)))
                (context.measurement if is_measured else context.metric)(name, to_json(value))


def to_json(value: Any) -> Any:
    """Dataclasses become objects, without their fields that are None."""
    if is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in fields(value))
        return {name: to_json(item) for name, item in items if item is not None}
    if isinstance(value, Mapping):
        return {name: to_json(item) for name, item in value.items()}
    return [to_json(item) for item in value] if isinstance(value, list | tuple) else value


def from_json(kind: type[T], value: Any) -> T:
    """The reverse of `to_json`. It validates nothing: the values have been through a rule's attributes."""
    return _convert(kind, value)


def _convert(kind: Any, value: Any) -> Any:
    origin, parts = get_origin(kind), [part for part in get_args(kind) if part is not NoneType]
    if value is None:
        return None
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{name: _convert(hint, value[name]) for name, hint in hints.items() if name in value})
    if origin in (Union, UnionType) and len(parts) == 1:
        return _convert(parts[0], value)
    if origin in (Union, UnionType) and isinstance(value, Mapping):
        return _convert(next(filter(is_dataclass, parts), Any), value)
    if origin in (list, tuple):
        return origin(_convert(parts[0], item) for item in value)
    if origin in (dict, Mapping):
        return {name: _convert(parts[1], item) for name, item in value.items()}
    return value
