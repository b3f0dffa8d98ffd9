"""What last happened to each target of a workspace, for `explain`, `log` and `report`.

It never decides what runs.
"""

import contextlib
import json
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NotRequired, TypedDict

from modelbuild.core import digests
from modelbuild.core.plans import Manifest
from modelbuild.engine.targets import Target
from modelbuild.inputs.observer import Observer
from modelbuild.system.journal import Journal

_LAST_BUILD = "last build"


class PastStep(TypedDict):
    key: str
    manifest: Manifest
    discovered: dict[str, Any]
    #: When it started and ended, if it ran.
    ran: list[float] | None


class Past(TypedDict):
    """The last time that a target ran, failed, or took another result from the cache."""

    status: str
    #: When that build began.
    build: float
    why: list[str]
    steps: dict[str, PastStep]
    error: NotRequired[str]
    metrics: NotRequired[dict[str, Any]]


class History:
    """A short stamp says whether a target's record is current, so a build that changes none reads none."""

    def __init__(self, journal: Callable[[str], Journal], observer: Observer) -> None:
        self._open = journal
        self._stamps = journal("stamps")
        self._observer = observer

    @cached_property
    def _records(self) -> Journal:
        return self._open("history")

    def of(self, label: str) -> Past | None:
        try:
            return json.loads(self._records.get(label))
        except ValueError:
            return None

    @cached_property
    def _attached(self) -> Journal:
        return self._open("measurements")

    def attach(self, target: Target, measurements: Mapping[str, Any]) -> None:
        self._attached.set(
            target.label, digests.encode([target.files, self.attached(target) | {**measurements}])
        )
        self._attached.compact()

    def attached(self, target: Target) -> dict[str, Any]:
        """What commands have measured of the very files that a target has now."""
        files, measurements = json.loads(self._attached.get(target.label) or "[null, null]")
        return measurements if target.ok and files == target.files else {}

    def last_build(self) -> tuple[float, list[str]] | None:
        """When it began, and what it was asked for."""
        try:
            began, request = json.loads(self._stamps.get(_LAST_BUILD))
        except ValueError:
            return None
        return began, request

    def note_build(self, began: float, request: list[str]) -> None:
        self._stamps.set(_LAST_BUILD, digests.encode([began, request]))
        self._stamps.compact()
        if "_records" in vars(self):
            self._records.compact()

    def is_current(self, target: Target) -> bool:
        """Whether the results that a target has now are those on record."""
        return self._stamps.get(target.label) == _stamp(target)

    def note(self, target: Target, began: float) -> None:
        if target.status == "cached" and self.is_current(target):
            return
        past: Past = {"status": target.status, "build": began, "why": self.why(target), "steps": {}}
        for name, action in target.actions.items():
            past["steps"][name] = {
                "key": action.key,
                "manifest": action.manifest,
                "discovered": (action.result or {}).get("discovered", {}),
                "ran": list(action.ran) if action.ran else None,
            }
        if target.failure:
            past["error"], past["metrics"] = target.failure.message, target.metrics()
        with contextlib.suppress(OSError):  # On a full disk the failure itself matters more.
            self._records.set(target.label, digests.encode(past))
            self._stamps.set(target.label, "failed" if target.failure else _stamp(target))

    def why(self, target: Target) -> list[str]:
        """How the actions that were resolved for a target differ from the last ones."""
        from modelbuild.engine.reasons import brief, reasons

        past = self.of(target.label)
        if past is None:
            return ["it had not been built in this workspace"]
        found: list[str] = []
        inner: list[str] = []
        declared = {step["name"] for step in target.plan["steps"]}
        for name, action in target.actions.items():
            if old := past["steps"].get(name):
                changes = reasons(
                    action.step, old["manifest"], action.manifest, self._observer.changes(old["discovered"])
                )
                # The steps that other steps add are not in the user's terms, so they are the last resort.
                (found if name in declared else inner).extend(changes)
            else:
                inner.append(f"its step '{name}' is new")
        if past["status"] == "failed":
            return brief([*found, "it failed the time before"])
        return brief(found or inner) or ["its result was no longer in the cache"]

    def changed_attributes(self, target: Target) -> list[str]:
        """What can be told of a target whose inputs are not known yet."""
        from modelbuild.core.changes import value_changes
        from modelbuild.engine.reasons import brief

        steps = past["steps"] if (past := self.of(target.label)) else {}
        pairs = [(steps[s["name"]]["manifest"], s) for s in target.plan["steps"] if s["name"] in steps]
        return brief(
            [text for old, new in pairs for text in value_changes(old["args"] or {}, new.get("args", {}))]
        )


def _stamp(target: Target) -> str:
    stamp = ""
    for action in target.actions.values():
        discovered = action.result and action.result.get("discovered")
        stamp += (digests.of_value([action.key, discovered]) if discovered else action.key)[:12]
    return stamp
