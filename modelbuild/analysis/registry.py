"""The rules and sections that build files may use: from entry points, and from the workspace's own files."""

import sys
import traceback
from collections.abc import Iterable
from importlib import metadata
from types import ModuleType
from typing import Any

from modelbuild.core.errors import MachineError, UsageError
from modelbuild.core.rule import Rule, Section
from modelbuild.core.views import MetricView
from modelbuild.inputs.usercode import load_module

ENTRY_POINTS = "modelbuild.rules"


class Registry:
    def __init__(self) -> None:
        self.rules: dict[str, type[Rule]] = {}
        self.sections: dict[str, type[Section]] = {}
        #: How a worker finds each rule's class: `module:Class` or `file.py:Class`.
        self.references: dict[str, str] = {}
        #: The installed top-level packages that define rules.
        self.packages = {"modelbuild"}
        for entry in sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda entry: entry.value):
            self.packages.add(entry.module.partition(".")[0])
            try:
                loaded = entry.load()
            except ImportError as error:
                raise MachineError(f"cannot load the rules of {entry.value}: {error}") from None
            self._add(
                vars(loaded).items() if isinstance(loaded, ModuleType) else [(entry.attr, loaded)],
                entry.module,
            )

    def add_file(self, path: str, root: str) -> None:
        """Runs a Python file of the workspace, and takes the rules in its namespace."""
        search_path = list(sys.path)
        try:
            module = load_module(path, root, "")
        except (Exception, SystemExit) as error:
            raise UsageError(users_failure(error, root) or f"{path}: {error}") from None
        finally:
            sys.path[:] = search_path
        if not self._add(vars(module).items(), path):
            raise UsageError(f'{path} defines no rule: a subclass of modelbuild.api.Rule with rule = "name"')

    def metric_views(self) -> list[MetricView]:
        """One for each metric: that of the first rule to declare it."""
        views: dict[str, MetricView] = {}
        for rule in self.rules.values():
            for view in rule.metric_views:
                views.setdefault(view.metric, view)
        return list(views.values())

    def _add(self, namespace: Iterable[tuple[str, Any]], home: str) -> bool:
        found = False
        for attribute, value in namespace:
            if isinstance(value, type) and issubclass(value, Rule) and "rule" in vars(value):
                if self.rules.setdefault(value.rule, value) is not value:
                    raise UsageError(
                        f"{home} defines the rule '{value.rule}', and so does {self.references[value.rule]}"
                    )
                self.references.setdefault(value.rule, f"{home}:{attribute}")
                found = True
            elif isinstance(value, type) and issubclass(value, Section) and "section" in vars(value):
                self.sections[value.section] = value
                found = True
        return found


def users_failure(error: BaseException, root: str) -> str | None:
    """`file:line: message` if the exception passed through a Python file of the workspace."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
    engine = __file__.rsplit("/", 2)[0]
    for file, line in reversed(places):
        if file.startswith(f"{root}/") and not file.startswith(f"{engine}/") and "site-packages" not in file:
            return f"{file.removeprefix(f'{root}/')}:{line}: {type(error).__name__}: {error}"
    return None
