"""Turns one declaration into its plan: checks what it refers to, and asks its rule for the steps."""

import copy
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from modelbuild.analysis.packages import Declaration, Packages
from modelbuild.analysis.registry import Registry, users_failure
from modelbuild.analysis.validation import dotted
from modelbuild.core import digests
from modelbuild.core.attributes import PythonRef
from modelbuild.core.errors import BadAttribute, Error, suggest
from modelbuild.core.labels import Label
from modelbuild.core.plans import TargetPlan
from modelbuild.core.rule import Planning, references
from modelbuild.core.steps import Dep, Output, Provenance, Source, Sources, Step, UserCode
from modelbuild.inputs.tomlfile import Keys


class TargetPlanner:
    def __init__(
        self, root: str, registry: Registry, packages: Packages, observe: Callable[[str], Any]
    ) -> None:
        self._root = root
        self._registry = registry
        self._packages = packages
        self._observe = observe

    def plan(self, declared: Declaration) -> tuple[TargetPlan, dict[str, Keys]]:
        """The plan, and the attribute that names each dependency."""
        declared = self._with_variants(declared)
        deps: dict[str, Keys] = {}
        for path, reference in references(declared.rule):
            if isinstance(reference, Dep):
                self._check_dep(declared, path, reference)
                deps.setdefault(reference.label, path)
            elif isinstance(reference, Sources):
                for index, pattern in enumerate(reference.patterns):
                    if not self._observe(f"matches:{pattern}"):
                        raise self._missing(declared, (*path, index), pattern)
            else:
                source = reference.file if isinstance(reference, PythonRef) else reference
                if source and not self._observe(f"kind:{source.path}"):
                    raise self._missing(declared, path, source.path)

        in_text: dict[Dep, str] = {}
        steps = self._steps(declared, in_text)
        for dep, attribute in in_text.items():
            self._check_dep(declared, [attribute], dep)
            deps.setdefault(dep.label, [attribute])
        self._check_steps(declared, steps, deps)
        plan: TargetPlan = {
            "rule": declared.rule.rule,
            "file": declared.file.name,
            "attributes": digests.encode(declared.table),
            "deps": list(deps),
            "steps": [step.plan() for step in steps],
        }
        if declared.rule.timeout:
            plan["timeout"] = declared.rule.timeout
        return plan, deps

    def _with_variants(self, declared: Declaration) -> Declaration:
        """Replaces the label of a target that fans out by the matching variant or, in a list, by all."""
        table = declared.table
        for path, reference in reversed(list(references(declared.rule))):
            if not isinstance(reference, Dep) or self._packages.find(reference.label):
                continue
            if group := self._packages.groups.get(reference.label):
                holder = table = copy.deepcopy(table)
                for key in path[:-1]:
                    holder = holder[key]  # type: ignore[index]
                own = table.get(declared.rule.fan_out or "")
                if own in group:
                    holder[path[-1]] = group[own]  # type: ignore[index]
                elif isinstance(holder, list):
                    holder[path[-1] : path[-1] + 1] = group.values()
        if table is declared.table:
            return declared
        return replace(
            declared, table=table, rule=declared.rule.model_validate(table, context=declared.place)
        )

    def _check_dep(self, declared: Declaration, path: Keys, dep: Dep) -> None:
        other = self._packages.find(dep.label)
        if other is None:
            if group := self._packages.groups.get(dep.label):
                choices = ", ".join(group.values())
                raise declared.error(path, f"{dep.label} stands for several targets. Name one: {choices}")
            raise declared.error(path, self._packages.unknown(dep.label))
        if dep.kinds and other.rule.provides not in dep.kinds:
            fitting = [
                name for name, rule in sorted(self._registry.rules.items()) if rule.provides in dep.kinds
            ]
            raise declared.error(
                path,
                f"'{dotted(path)}' needs a target of the rule {' or '.join(fitting or dep.kinds)}, "
                f"but {dep.label} has the rule {other.rule.rule}",
            )

    def _missing(self, declared: Declaration, path: Keys, name: str) -> Error:
        if "*" in name or "?" in name:
            return declared.error(path, f"no file matches '{name}'. Paths are relative to the build file.")
        folder, base = os.path.split(os.path.join(self._root, name))
        hint = suggest(base, os.listdir(folder)) if os.path.isdir(folder) else ""
        if "\\" in name:
            hint = "Write paths with forward slashes."
        elif os.path.islink(os.path.join(folder, base)):
            hint = "It is a link that leads nowhere."
        elif not hint.startswith("Did"):
            hint = "Paths are relative to the build file."
        return declared.error(path, f"'{name}' does not exist. {hint}")

    def _steps(self, declared: Declaration, in_text: dict[Dep, str]) -> list[Step]:
        attributes = {name: value for name, value in declared.table.items() if name != "timeout"}
        simple = {"args": {**attributes, "rule": self._registry.references[declared.rule.rule]}}
        sections = self._packages.sections(declared.place.folder)
        planning = Planning(Label.parse(declared.label).name, declared.place, sections, in_text, simple)
        try:
            steps = list(declared.rule.steps(planning))
        except BadAttribute as error:
            raise declared.error(error.attribute.split("."), str(error)) from None
        except Error as error:
            raise declared.error((), str(error)) from None
        except Exception as error:
            if failure := users_failure(error, self._root):
                raise declared.error((), f"its rule failed at {failure}") from None
            raise
        # A function in a file of the workspace is the user's Python, whether or not the rule says so.
        own = UserCode(declared.place.folder)
        return [
            replace(step, user_code=step.user_code or own) if ".py:" in step.function else step
            for step in steps
        ]

    def _check_steps(self, declared: Declaration, steps: list[Step], deps: dict[str, Keys]) -> None:
        earlier: set[str] = set()
        for step in steps:
            fault = f"the rule's step '{step.name}'"
            if step.name in earlier:
                raise declared.error((), f"{fault} is declared twice")
            for name, value in step.inputs.items():
                if isinstance(value, Output) and value.step not in earlier:
                    raise declared.error((), f"{fault} reads '{value.step}', which is not an earlier step")
                if isinstance(value, Dep | Provenance) and value.label not in deps:
                    raise declared.error((), f"{fault} reads {value.label}, which no attribute names")
                if isinstance(value, Source) and not self._observe(f"kind:{value.path}"):
                    raise self._missing(declared, [name], value.path)
                for pattern in value.patterns if isinstance(value, Sources) else ():
                    if pattern.partition("/")[0] in ("", ".."):
                        message = f"'{pattern}' is outside the workspace. Put a symbolic link to it inside."
                        raise declared.error([name], message)
            earlier.add(step.name)
