"""Attribute types that the engine understands: paths, dependencies, Python references and variables."""

import glob
import os
import posixpath
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PlainValidator, ValidationInfo, WithJsonSchema
from pydantic_core import CoreSchema, core_schema

from modelbuild.core.labels import Label
from modelbuild.core.steps import Dep, Source, Sources


@dataclass(frozen=True)
class Place:
    """Where a table was declared; the validation context of its attributes."""

    folder: str
    package: str


@dataclass(frozen=True)
class PythonRef:
    """`file.py:name` or `module:name`. Put `text` in `Step.args` and give it to `Context.load`."""

    text: str
    file: Source | None


def _text(value: object, what: str) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"expected {what}, in quotes, but found {value!r}")
    return value


def _place(info: ValidationInfo) -> Place:
    return info.context if isinstance(info.context, Place) else Place("", "")


def _source(value: object, info: ValidationInfo) -> Source:
    path = os.path.expanduser(_text(value, "a path"))
    return Source(posixpath.normpath(posixpath.join(_place(info).folder, path)))


def _sources(value: object, info: ValidationInfo) -> Sources:
    if not isinstance(value, list):
        raise ValueError(f"expected a list of paths, folders or globs, such as [{value!r}]")
    folder = glob.escape(_place(info).folder)
    patterns = (os.path.expanduser(_text(item, "a path")) for item in value)
    return Sources(tuple(posixpath.normpath(posixpath.join(folder, pattern)) for pattern in patterns))


def _python(value: object, info: ValidationInfo) -> PythonRef:
    text = _text(value, "'file.py:name' or 'module:name'")
    where, _, name = text.rpartition(":")
    is_file = where.endswith(".py")
    if not all(part.isidentifier() for part in name.split(".") + ([] if is_file else where.split("."))):
        raise ValueError(f"expected 'file.py:name' or 'module:name', but found '{text}'")
    return PythonRef(text, _source(where, info) if is_file else None)


def _env(value: object) -> dict[str, str | None]:
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        variables: dict[str, str | None] = dict.fromkeys(value)
    elif isinstance(value, dict) and all(isinstance(text, str) for text in value.values()):
        variables = dict(value)
    else:
        raise ValueError('expected a list of names, ["NAME"], or a table of strings, { NAME = "value" }')
    for name, text in variables.items():
        if not name or "=" in name or "\0" in name + (text or ""):
            raise ValueError(f'{name!r} is not a variable; to set one, write env = {{ NAME = "value" }}')
    return variables


def parse_dep(text: str, place: Place, kinds: tuple[str, ...]) -> Dep:
    return Dep(str(Label.parse(text, place.package)), kinds)


class Needs:
    """Marks a dependency: `Annotated[Dep, Needs("onnx")]`. With no kinds, any target will do.

    With `or_path`, text that does not start with `//` or `:` is a `Source`.
    """

    def __init__(self, *kinds: str, or_path: bool = False) -> None:
        self._kinds = kinds
        self._or_path = or_path

    def _validate(self, value: object, info: ValidationInfo) -> Dep | Source:
        text = _text(value, "a label")
        if self._or_path and not text.startswith(("//", ":")):
            return _source(text, info)
        return parse_dep(text, _place(info), self._kinds)

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        return core_schema.with_info_plain_validator_function(self._validate)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> dict[str, Any]:
        return {"type": "string"} if self._or_path else {"type": "string", "pattern": "^(//|:)"}


_STRING = {"type": "string"}
_STRINGS = {"type": "array", "items": _STRING}

#: A file or folder that must exist, relative to the build file.
SourcePath = Annotated[Source, PlainValidator(_source), WithJsonSchema(_STRING)]
#: A list of files, folders and globs, relative to the build file.
SourceList = Annotated[Sources, PlainValidator(_sources), WithJsonSchema(_STRINGS)]
#: `file.py:name` or `module:name`.
PythonName = Annotated[PythonRef, PlainValidator(_python), WithJsonSchema(_STRING)]
#: A list of variable names or a table of values, in the form of `Step.env`.
Env = Annotated[
    dict[str, str | None],
    PlainValidator(_env),
    WithJsonSchema({"anyOf": [_STRINGS, {"type": "object", "additionalProperties": _STRING}]}),
]
