"""Takes one target through its steps: resolves their inputs, and hands each action to the rebuilder."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from modelbuild.cache.blobs import Blobs
from modelbuild.core.errors import ActionError
from modelbuild.core.expansion import admitted
from modelbuild.core.plans import Staged, StepPlan, Tree
from modelbuild.engine.actions import Action
from modelbuild.engine.keys import Platforms, given_to
from modelbuild.engine.rebuilder import Rebuilder
from modelbuild.engine.scheduler import Task
from modelbuild.engine.sources import SourceFiles
from modelbuild.engine.targets import Target
from modelbuild.inputs.observer import Observer

#: Gives a document on the target of a label, and all that it needs.
Describe = Callable[[str, Mapping[str, Target]], bytes]


class Evaluation:
    def __init__(
        self,
        targets: Mapping[str, Target],
        rebuilder: Rebuilder,
        sources: SourceFiles,
        observer: Observer,
        blobs: Blobs,
        pins: Mapping[str, str],
        expand: bool,
        provenance: Describe,
    ) -> None:
        self._targets = targets
        self._rebuilder = rebuilder
        self._sources = sources
        self._platforms = Platforms(observer)
        self._blobs = blobs
        self._pins = pins
        self._expand = expand
        self._provenance = provenance

    def evaluate(self, target: Target) -> Task:
        """Steps go in waves: all those whose inputs are ready, then those that read them."""
        pending: list[tuple[StepPlan, Action | None]] = [(step, None) for step in target.plan["steps"]]
        while pending:
            wave, later, slow = [], [], []
            for step, parent in pending:
                if action := self._action(target, step, parent):
                    wave.append(action)
                else:
                    later.append((step, parent))
            if not wave:
                raise ActionError(f"its step '{later[0][0]['name']}' reads a step that does not exist")
            for action in wave:
                if target.actions.setdefault(action.step["name"], action) is not action:
                    raise ActionError(f"it has two steps called '{action.step['name']}'")
                if not self._rebuilder.reuse(action):
                    slow.append(partial(self._rebuilder.make, action))
            if slow:
                yield slow  # type: ignore[misc]
            for action in wave:
                if action.result is None:
                    target.failure = next((a.failure for a in wave if a.failure), None)
                    return
                if "expansion" in action.result and self._expand:
                    later += [(admitted(step, action.step), action) for step in action.result["expansion"]]
            pending = later

        ran = False
        for action in target.actions.values():
            ran = ran or action.ran is not None
            if "private" not in action.step:
                target.files |= _files(action)
            for name in action.step.get("forward", ()):
                target.files |= action.inputs[name]["files"] if name in action.inputs else {}
        target.status = "built" if ran else "cached"

    def _action(self, target: Target, step: StepPlan, parent: Action | None) -> Action | None:
        """None while the step has to wait for another."""
        inputs = {}
        for name, source in step.get("inputs", {}).items():
            if source[0] == "output" and source[1] not in target.actions:
                return None
            if staged := self._resolve(source, target, parent):
                inputs[name] = staged
        srcs = self._sources.matching(step["user_code"]["srcs"]) if "user_code" in step else {}
        given = given_to(step, inputs, srcs, self._pins)
        return Action(
            target.label, step, self._platforms.required_by(step), given, target.plan.get("timeout")
        )

    def _resolve(self, source: list[Any], target: Target, parent: Action | None) -> Staged | None:
        match source:
            case ["dep", label, None]:
                return {"files": self._targets[label].files}
            case ["sources", *patterns]:
                return {"files": self._sources.matching(patterns) if patterns else {}}
            case ["source", path]:
                return self._sources.one(path)
            case ["dep", label, step]:
                action = self._targets[label].actions.get(step)
                return {"files": _files(action)} if action else None
            case ["output", step, *only]:
                files = _files(target.actions[step])
                return {"files": {name: files[name] for name in only if name in files} if only else files}
            case ["provenance", label]:
                name = "provenance.json"
                return {
                    "files": {name: self._blobs.put(self._provenance(label, self._targets))},
                    "entry": name,
                }
            case ["inherited", name] if parent:
                return parent.inputs.get(name)
        raise ActionError(f"a step has the input {source}, which only an added step can have")


def _files(action: Action) -> Tree:
    assert action.result is not None
    return action.result["files"]
