"""Print a JSON Schema of build files, with this workspace's own rules, for editors."""

import argparse
import ast
import contextlib
import inspect
import itertools
import json
import textwrap
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from modelbuild.analysis.graph import Analysis
from modelbuild.analysis.registry import Registry
from modelbuild.cli.session import Session
from modelbuild.core.rule import Attributes
from modelbuild.inputs.workspace import REMOTE_MODES, SETTINGS


class _ForToml(GenerateJsonSchema):
    """TOML has no null, and the defaults of paths and labels are not values that a build file can hold."""

    def model_schema(self, schema: Any) -> Any:
        result = super().model_schema(schema)
        for name, text in _docstrings(schema["cls"]).items():
            if field := schema["cls"].model_fields.get(name):
                result["properties"][field.alias or name].setdefault("description", text)
        return result

    def nullable_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> Any:
        inner, default = self.generate_inner(schema["schema"]), schema.get("default")
        return {**inner, "default": default} if isinstance(default, str | int | float) else inner


def _docstrings(model: type) -> dict[str, str]:
    """The text under each field. pydantic can read these too, but then does so in every build."""
    found = {}
    for base in reversed(model.__mro__):
        if issubclass(base, Attributes):
            with contextlib.suppress(OSError, TypeError):
                (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
                for pair in itertools.pairwise(ast.iter_child_nodes(definition)):
                    match pair:
                        case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                            found[name] = inspect.cleandoc(text)
    return found


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has no flags of its own."""


def run(args: argparse.Namespace, session: Session) -> int:
    print(json.dumps(_schema(Analysis(session.workspace, session.observer).registry), indent=2))
    return 0


def _schema(registry: Registry) -> dict[str, Any]:
    models = [*registry.rules.values(), *registry.sections.values()]
    found, top = models_json_schema([(model, "validation") for model in models], schema_generator=_ForToml)
    references, definitions = {model: schema for (model, _), schema in found.items()}, top["$defs"]

    cases = []
    for name, rule in sorted(registry.rules.items()):
        properties = definitions[references[rule]["$ref"].rpartition("/")[2]]["properties"]
        properties["rule"] = {"const": name}
        if rule.fan_out:
            several = {"type": "array", "items": {"type": "string"}, "minItems": 1, "uniqueItems": True}
            properties[rule.fan_out] = {"anyOf": [properties[rule.fan_out], several]}
        cases.append({"if": {"properties": {"rule": {"const": name}}}, "then": references[rule]})
    package = {"type": "object", "additionalProperties": {"$ref": "#/$defs/targetOrPackage"}}
    definitions["targetOrPackage"] = {
        "type": "object",
        "if": {"required": ["rule"], "properties": {"rule": {"not": {"type": "object"}}}},
        "then": {"properties": {"rule": {"enum": sorted(registry.rules)}}, "allOf": cases},
        "else": package,
    }

    kinds: dict[type, Any] = {str: {"type": "string"}, list: {"type": "array", "items": {"type": "string"}}}
    settings: dict[str, Any] = {
        name: {**kinds[kind], "description": text} for name, (kind, text) in SETTINGS.items()
    }
    settings["remote_cache_mode"]["enum"] = REMOTE_MODES
    sections = {
        name: {"type": "object", "additionalProperties": references[model]}
        for name, model in registry.sections.items()
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "buildfile.toml",
        "type": "object",
        "properties": {
            "workspace": {"type": "object", "properties": settings, "additionalProperties": False},
            "target": package,
            **sections,
        },
        "additionalProperties": False,
        "$defs": definitions,
    }
