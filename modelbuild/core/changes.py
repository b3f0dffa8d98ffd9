"""Says how two tables of JSON values differ."""

import json
from collections.abc import Iterator, Mapping
from typing import Any


def value_changes(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name in differing(old, new):
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from value_changes(before, after, f"{prefix}{name}.")
        elif len(change := f"{show(before)} → {show(after)}") <= 160:
            yield f"{prefix}{name} {change}"
        else:
            yield f"{prefix}{name} changed"


def differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]


def show(value: Any) -> str:
    return (
        "unset"
        if value is None
        else value
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False)
    )
