"""What a build knows about one target."""

from typing import Any

from modelbuild.core.plans import Result, TargetPlan, Tree
from modelbuild.engine.actions import Action, ActionFailure


class Target:
    __slots__ = ("actions", "failure", "files", "label", "plan", "status")

    def __init__(self, label: str, plan: TargetPlan) -> None:
        self.label = label
        self.plan = plan
        #: `built`, `cached`, `failed` or `skipped`. A dry run calls the last `stale`.
        self.status = "skipped"
        #: By step, as far as the build got.
        self.actions: dict[str, Action] = {}
        self.files: Tree = {}
        self.failure: ActionFailure | None = None

    @property
    def ok(self) -> bool:
        return self.status in ("built", "cached")

    def metrics(self) -> dict[str, Any]:
        """All that its steps reported. Counts add up, tables merge, and otherwise a later step wins."""
        merged: dict[str, Any] = {}
        for action, result in self._results():
            for name, value in (*result.get("metrics", {}).items(), *result.get("measurements", {}).items()):
                both = isinstance(value, dict) and isinstance(merged.get(name), dict)
                merged[name] = {**merged[name], **value} if both else value
            for name, (when_run, when_cached) in result.get("counts", {}).items():
                merged[name] = merged.get(name, 0) + (when_run if action.ran else when_cached)
        return merged

    def warnings(self) -> list[str]:
        return list(
            dict.fromkeys(text for _, result in self._results() for text in result.get("warnings", ()))
        )

    def _results(self) -> list[tuple[Action, Result]]:
        return [
            (action, action.result or (action.failure.reported if action.failure else {}))
            for action in self.actions.values()
        ]
