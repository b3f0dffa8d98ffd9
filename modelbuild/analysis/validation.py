"""Validates a table against its model, and says what is wrong in a build file's terms."""

import json
import typing
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from modelbuild.core.attributes import Place
from modelbuild.core.errors import suggest
from modelbuild.inputs.tomlfile import Keys, TomlFile

ModelT = TypeVar("ModelT", bound=BaseModel)

_EXPECTED = {
    "string_type": "text in quotes",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "a list, [ … ]",
    "dict_type": "a table, { … }",
    "model_type": "a table, { … }",
}


def validated(
    model: type[ModelT], table: Any, place: Place, file: TomlFile, keys: Keys, subject: str
) -> ModelT:
    """`keys` lead to the table in `file`, and `subject` is what messages call it."""
    try:
        return model.model_validate(table, context=place)
    except ValidationError as failure:
        # A misspelt attribute is also a missing one, and the first of the two has the suggestion.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    path = _typed_part(table, error["loc"])
    raise file.error([*keys, *path], f"{subject}: {_message(model, error, path)}")


def dotted(path: Keys) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")


def _typed_part(value: Any, location: Keys) -> list[str | int]:
    """A location without the names that pydantic adds for the members of a union."""
    path = []
    for key in location:
        if (isinstance(value, dict) and key in value) or (isinstance(value, list) and isinstance(key, int)):
            path.append(key)
            value = value[key]  # type: ignore[index]
    return path


def _message(model: type[BaseModel], error: Mapping[str, Any], path: Keys) -> str:
    name, found = dotted(path), error["input"]
    if error["type"] == "extra_forbidden":
        return f"unknown attribute '{name}'. {suggest(str(path[-1]), _fields(model, path[:-1]))}"
    if error["type"] == "missing":
        return f"the attribute '{dotted([*path, error['loc'][-1]])}' is required"
    shown = json.dumps(found, ensure_ascii=False, default=str)[:200]
    if error["type"] == "literal_error":
        choices = [choice.strip("'") for choice in error["ctx"]["expected"].replace(" or ", ", ").split(", ")]
        return f"'{name}' cannot be {shown}. {suggest(str(found), choices)}"
    if expected := _EXPECTED.get(error["type"]):
        return f"'{name}' must be {expected}, but is {shown}.{_repair(error['type'], found, shown)}"
    text = error["msg"].removeprefix("Value error, ")
    if error["type"] != "value_error":
        text = f"{text.replace('Input should', 'it must')}, but is {shown}"
    return f"'{name}': {text}" if name else text


def _repair(kind: str, found: Any, shown: str) -> str:
    if kind == "list_type" and not isinstance(found, dict):
        return f" Did you mean [{shown}]?"
    if kind == "string_type" and isinstance(found, int | float):
        return f' Did you mean "{shown}"?'
    if kind in ("int_type", "float_type", "bool_type") and isinstance(found, str):
        return " Write it without quotes."
    return ""


def _fields(model: type[BaseModel], path: Keys) -> set[str]:
    """The attributes that the table at `path` may have."""
    models = [model]
    for key in path:
        fields = [m.model_fields[key] for m in models if isinstance(key, str) and key in m.model_fields]
        models = [inner for field in fields for inner in _models(field.annotation)] or models
    return {field.alias or name for m in models for name, field in m.model_fields.items()}


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models(argument)
