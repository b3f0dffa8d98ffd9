"""Writes targets as a build file. Text from the user or from a model only ever stands inside a string."""

import json
import re
from collections.abc import Mapping
from typing import Any

from modelbuild.api import UsageError

#: Attributes by package and name.
Targets = dict[tuple[str, str], dict[str, Any]]


def render(targets: Targets) -> bytes:
    """An attribute that is None, or has no items, is left to its default."""
    lines = ["[workspace]"]
    for (package, name), attributes in targets.items():
        lines += ["", f"[target.{_key(package)}.{_key(name)}]"]
        for key, value in attributes.items():
            if key == "inputs" and len(value) > 1:
                lines += [f"{key} = [", *(f"    {_value(item)}," for item in value), "]"]
            elif value or value == 0:
                lines.append(f"{key} = {_value(value)}")
    try:
        return "\n".join([*lines, ""]).encode()
    except UnicodeEncodeError:
        raise UsageError("a build file is UTF-8, and one of these names is not. Rename it.") from None


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: Any) -> str:
    if value is None:
        raise UsageError("a build file cannot hold null. Leave that argument to its default.")
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{_key(key)} = {_value(item)}' for key, item in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, float):
        return repr(value)
    # TOML's strings are JSON's, except that DEL must be escaped too.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
