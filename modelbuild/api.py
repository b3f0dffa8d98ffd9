"""The public API for rules and commands. The built-in rules import nothing else from the engine.

Names load on first use, so that a worker or probe that needs only the light ones never imports pydantic.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modelbuild.cache.records import Records
    from modelbuild.cli.session import Session
    from modelbuild.core.attributes import Env, Needs, PythonName, PythonRef, SourceList, SourcePath
    from modelbuild.core.errors import ActionError, BadAttribute, MachineError, UsageError, suggest
    from modelbuild.core.rule import Attributes, Planning, PythonRule, Rule, Section
    from modelbuild.core.steps import (
        Dep,
        Finding,
        Inherited,
        Input,
        Output,
        Probe,
        Provenance,
        Source,
        Sources,
        Step,
        UserCode,
    )
    from modelbuild.core.views import MetricBars, MetricColumn, MetricCurves
    from modelbuild.execution.workers.context import Context

__all__ = [
    "ActionError",
    "Attributes",
    "BadAttribute",
    "Context",
    "Dep",
    "Env",
    "Finding",
    "Inherited",
    "Input",
    "MachineError",
    "MetricBars",
    "MetricColumn",
    "MetricCurves",
    "Needs",
    "Output",
    "Planning",
    "Probe",
    "Provenance",
    "PythonName",
    "PythonRef",
    "PythonRule",
    "Records",
    "Rule",
    "Section",
    "Session",
    "Source",
    "SourceList",
    "SourcePath",
    "Sources",
    "Step",
    "UsageError",
    "UserCode",
    "suggest",
]

_HOMES = {
    "Context": ["execution.workers.context"],
    "Records": ["cache.records"],
    "Session": ["cli.session"],
}
_LIGHTEST_FIRST = ["core.errors", "core.steps", "core.views", "core.attributes", "core.rule"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES.get(name, _LIGHTEST_FIRST):
            module = importlib.import_module(f"modelbuild.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'modelbuild.api' has no attribute '{name}'")
