"""From requested labels to the validated graph of all that they need."""

import contextlib
import graphlib
import os
from collections.abc import Sequence
from typing import Any

from modelbuild.analysis.packages import Packages
from modelbuild.analysis.planner import TargetPlanner
from modelbuild.analysis.registry import Registry
from modelbuild.core.errors import UsageError
from modelbuild.core.labels import pattern_package
from modelbuild.core.plans import Graph, TargetPlan
from modelbuild.inputs.observer import Observer
from modelbuild.inputs.tomlfile import Keys, TomlFile
from modelbuild.inputs.workspace import BUILD_FILE, Workspace


class Analysis:
    def __init__(self, workspace: Workspace, observer: Observer) -> None:
        self._workspace = workspace
        self._observer = observer
        #: All that the answers so far depend on.
        self.observations: dict[str, Any] = {}
        self._observe("installed:")
        self.registry = Registry()
        for package in sorted(self.registry.packages):
            self._observe(f"code:{package}")
        if paths := workspace.settings.get("rules"):
            self._load_rules(paths)
        self.packages = Packages(workspace.root, self.registry, self._observe)

    def graph(self, request: Sequence[str]) -> Graph:
        """`request` holds canonical labels and patterns."""
        planner = TargetPlanner(self._workspace.root, self.registry, self.packages, self._observe)
        plans: dict[str, TargetPlan] = {}
        edges: dict[str, dict[str, Keys]] = {}
        requested = list(dict.fromkeys(label for text in request for label in self._expand(text)))
        wanted = requested[::-1]
        while wanted:
            if (label := wanted.pop()) not in plans and (declared := self.packages.find(label)):
                plans[label], edges[label] = planner.plan(declared)
                wanted += reversed(edges[label])
        return {"requested": requested, "targets": {label: plans[label] for label in self._ordered(edges)}}

    def _load_rules(self, paths: Sequence[str]) -> None:
        """What the workspace's own rules import and read as they load shapes the graph too."""
        from modelbuild.inputs.discovery.hooks import Hooks
        from modelbuild.inputs.discovery.recorder import Recorder, Surroundings

        root = self._workspace.root
        for index, path in enumerate(paths):
            if not path.endswith(".py") or self._observe(f"kind:{path}") != "file":
                file = TomlFile(os.path.join(root, BUILD_FILE), BUILD_FILE)
                raise file.error(["workspace", "rules", index], f"'{path}' is not a Python file that exists")
        before = Surroundings.now()
        recorder = Recorder(root, self._observer.folders.cache, before, self.registry.packages)
        try:
            with Hooks(recorder, traced=False):
                for path in paths:
                    self.registry.add_file(os.path.normpath(path), root)
        finally:
            # Most builds load no rules here, and all must see the same variables.
            os.environ.clear()
            os.environ.update(before.environ)
        self.observations |= recorder.observations()

    def _expand(self, text: str) -> list[str]:
        package = pattern_package(text)
        if package is not None:
            if labels := self.packages.under(package):
                return labels
            raise UsageError(f"{text} matches no target")
        if self.packages.find(text):
            return [text]
        if group := self.packages.groups.get(text):
            return list(group.values())
        raise UsageError(self.packages.unknown(text))

    def _ordered(self, edges: dict[str, dict[str, Keys]]) -> list[str]:
        # networkx takes longer to import than most graphs take to analyse, so it waits for a cycle.
        with contextlib.suppress(graphlib.CycleError):
            return list(graphlib.TopologicalSorter(edges).static_order())
        import networkx

        cycle = networkx.find_cycle(networkx.DiGraph({label: list(deps) for label, deps in edges.items()}))
        path = [label for label, _ in cycle] + [cycle[0][0]]
        shown = path if len(path) < 40 else [*path[:20], "…", *path[-20:]]
        label, dep = cycle[-1]
        declared = self.packages.find(label)
        assert declared
        raise declared.error(
            edges[label][dep], f"dependency cycle: {' -> '.join(shown)}. Remove one of these links."
        )

    def _observe(self, name: str) -> Any:
        value = self.observations[name] = self._observer.observe(name)
        return value
