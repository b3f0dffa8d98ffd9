"""Makes an action's key: the digest of its manifest, which `explain` diffs too.

A manifest has three parts: the step's recipe, the machine's platform, and what the step is given. None
holds a label, absolute path, time or host name, so equal work has one key everywhere.
"""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from modelbuild.core import digests
from modelbuild.core.errors import MachineError
from modelbuild.core.plans import Manifest, Staged, StepPlan, Tree, recipe_of
from modelbuild.inputs.observer import Observer
from modelbuild.inputs.platform import platform_of
from modelbuild.inputs.variables import hidden

#: Raise it when discovery sees more, since the results found with less may be stale.
_DISCOVERY = 2
_ADVICE = {"tools": "Run: pip install {}", "programs": "Install it, or put it on PATH."}


def key_of(step: StepPlan, platform: "Platform", given: Manifest) -> str:
    # The first two parts were hashed ahead, which is most of the cost of a build with nothing to do.
    return digests.hex_of(f"{step['recipe']}{platform.digest}{digests.encode(given)}".encode())


def manifest_of(step: StepPlan, platform: "Platform", given: Manifest) -> Manifest:
    return {**recipe_of(step), **platform.parts, **given}


def given_to(step: StepPlan, inputs: Mapping[str, Staged], srcs: Tree, pins: Mapping[str, str]) -> Manifest:
    manifest: Manifest = {"inputs": inputs}
    if "env" in step:
        manifest["env"] = {name: hidden(value) for name, value in sorted(variables_of(step).items())}
    if "user_code" in step:
        manifest["folder"] = step["user_code"]["folder"]
        manifest["srcs"] = srcs
        manifest["discovery"] = _DISCOVERY
    if "pin" in step and step["pin"] in pins:
        manifest["pinned"] = pins[step["pin"]]
    return manifest


class Platform(NamedTuple):
    parts: dict[str, Any]
    digest: str


class Platforms:
    """Remembers `platform_of`, since most steps of a large graph ask for the same."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._last: dict[str, tuple[object, Platform]] = {}

    def required_by(self, step: StepPlan) -> Platform:
        get = step.get
        needs = (get("code"), get("tools"), get("programs"), get("machine"), "user_code" in step)
        last = self._last.get(step["function"])
        if last and last[0] == needs:
            return last[1]
        parts = platform_of(step, self._observer)
        for kind, advice in _ADVICE.items():
            for name, version in parts.get(kind, {}).items():
                if version is None:
                    raise MachineError(f"'{name}' is not installed. {advice.format(name)}")
        platform = Platform(parts, digests.of_value(parts))
        self._last[step["function"]] = needs, platform
        return platform


def variables_of(step: StepPlan) -> dict[str, str]:
    values = {
        name: os.environ.get(name) if value is None else value for name, value in step.get("env", {}).items()
    }
    return {name: value for name, value in values.items() if value is not None}
