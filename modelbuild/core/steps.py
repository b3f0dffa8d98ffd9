"""Steps and their inputs: what a rule asks the engine to run.

A step is keyed on exactly what it names here, never on its target's label.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from modelbuild.core import digests
from modelbuild.core.plans import StepPlan, recipe_of


@dataclass(frozen=True)
class Source:
    """A file or folder, by its path from the workspace root. `Context.input` gives that file or folder."""

    path: str


@dataclass(frozen=True)
class Sources:
    """Files, folders and globs from the workspace root. `Context.input` gives a folder laid out like it."""

    patterns: tuple[str, ...]


@dataclass(frozen=True)
class Dep:
    """Another target's outputs, or those of its `step`. `Context.input` gives a folder.

    `kinds` are the values of `Rule.provides` that are acceptable; none means any.
    """

    label: str
    kinds: tuple[str, ...] = ()
    step: str | None = None


@dataclass(frozen=True)
class Output:
    """The files of an earlier step of this target, or `only` those named. `Context.input` gives a folder."""

    step: str
    only: tuple[str, ...] = ()


@dataclass(frozen=True)
class Inherited:
    """In a step passed to `Context.expand`: the expanding step's input of this name."""

    name: str


@dataclass(frozen=True)
class Provenance:
    """How a target and all that it needs were built. `Context.input` gives a JSON file:

    `{label: {"rule", "attributes", "files": {name: digest}, "sources": {path: digest},
    "tools": {name: version}, "pins": {name: value}, "metrics": {...}}}`, without counts or measurements.
    """

    label: str


Input = Source | Sources | Dep | Output | Inherited | Provenance


@dataclass(frozen=True)
class Probe:
    """A fact about the machine: `function` (`"module:name"`) is called with `args` and returns JSON.

    It runs in the engine on every build, even one with nothing to do, so its module should import
    only the standard library and `modelbuild.core.errors`.
    """

    function: str
    args: tuple[str, ...] = ()


@dataclass(frozen=True)
class UserCode:
    """Marks a step that runs the workspace's Python in `folder`; what it imports and reads joins the key."""

    folder: str
    srcs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finding:
    """Something that `modelbuild doctor` reports. The build cannot succeed while a `fatal` one stands."""

    problem: str
    fix: str
    fatal: bool = True


@dataclass(frozen=True)
class Step:
    """One cached action: `function` (`"module:name"`) is called with a `Context` in a worker."""

    name: str
    function: str

    # These join the key.
    #: JSON values. `explain` shows their differences, so name them as the user does.
    args: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Input] = field(default_factory=dict)
    #: Installed distributions whose versions matter. A missing one fails the step with exit code 3.
    tools: Sequence[str] = ()
    #: Packages or sub-packages whose files matter, beside the top-level package of `function`.
    code: Sequence[str] = ()
    #: Executables, by path or found on PATH, whose bytes matter. A missing one fails with exit code 3.
    programs: Sequence[str] = ()
    machine: Mapping[str, Probe] = field(default_factory=dict)
    #: Environment variables: set to the value, or taken from the caller's environment where it is None.
    env: Mapping[str, str | None] = field(default_factory=dict)
    user_code: UserCode | None = None
    #: The name under which `modelbuild lock` records the value that this step gives to `Context.pin`.
    pin: str | None = None

    # These decide what the target's outputs are.
    #: Whether the files written to `Context.out` are among the target's outputs.
    publish: bool = True
    #: Inputs that become the target's outputs as they are, without a copy in the cache.
    forward: Sequence[str] = ()

    # These decide how it runs.
    #: The functions of the steps that it may pass to `Context.expand`.
    expands: Sequence[str] = ()
    #: Inputs staged as symbolic links rather than private copies. The step must not write to them.
    links: Sequence[str] = ()
    #: Modules that the worker imports once, before it forks for each step. Equal lists share workers.
    preload: Sequence[str] = ()
    #: Nothing else runs meanwhile. For tuning and timing.
    exclusive: bool = False
    #: Equipment (`"gpu"`, `"board:NAME"`) held by one step at a time, and asked of a cluster's workers.
    resources: Sequence[str] = ()
    #: The outputs depend on timings, so `modelbuild reproduce` reuses them.
    measured: bool = False
    #: `"module:name"`, called by `modelbuild doctor` with `args`; returns a list of `Finding`.
    doctor: str | None = None

    def plan(self) -> StepPlan:
        """The serialized form, without the fields that have their default value."""
        plan: dict[str, Any] = {
            **vars(self),
            "args": dict(self.args),
            "inputs": {name: _input_plan(value) for name, value in self.inputs.items()},
            "machine": {name: [probe.function, *probe.args] for name, probe in self.machine.items()},
            "env": dict(self.env),
            "user_code": self.user_code and {"folder": self.user_code.folder, "srcs": self.user_code.srcs},
            "private": not self.publish,
            "publish": None,
        }
        short = cast(StepPlan, {name: value for name, value in plan.items() if value})
        short["recipe"] = digests.of_value(recipe_of(short))
        return short


def _input_plan(value: Input) -> list[Any]:
    match value:
        case Source(path):
            return ["source", path]
        case Sources(patterns):
            return ["sources", *patterns]
        case Dep(label, _, step):
            return ["dep", label, step]
        case Output(step, only):
            return ["output", step, *only]
        case Inherited(name):
            return ["inherited", name]
        case Provenance(label):
            return ["provenance", label]
    raise TypeError(f"{value!r} cannot be a step's input")
