"""The plain data that flows through the engine. It is all JSON, so it is cached and sent as it is."""

from typing import Any, NewType, NotRequired, TypedDict

#: `blake3:<hex>`, then `+x` for an executable file.
Digest = NewType("Digest", str)

#: Files by their relative, slash-separated names.
Tree = dict[str, Digest]

#: Everything that a step's key covers. See `modelbuild.engine.keys`.
Manifest = dict[str, Any]

#: Raise it when the engine runs an unchanged step differently.
_KEY_FORMAT = 1


class StepPlan(TypedDict, total=False):
    """A serialized `Step`. Only the first three fields are always present."""

    name: str
    function: str
    #: The digest of `recipe_of` this step.
    recipe: str
    args: dict[str, Any]
    inputs: dict[str, list[Any]]
    tools: list[str]
    code: list[str]
    programs: list[str]
    machine: dict[str, list[str]]
    env: dict[str, str | None]
    user_code: dict[str, Any]
    pin: str
    private: bool
    forward: list[str]
    expands: list[str]
    links: list[str]
    preload: list[str]
    exclusive: bool
    resources: list[str]
    measured: bool
    doctor: str


def recipe_of(step: StepPlan) -> Manifest:
    """The part of a manifest that the build file alone decides."""
    return {
        "format": _KEY_FORMAT,
        "step": step["name"],
        "function": step["function"],
        "args": step.get("args"),
    }


class TargetPlan(TypedDict):
    """An analysed target."""

    rule: str
    #: The build file, from the workspace root.
    file: str
    #: As typed, encoded as JSON text: few commands read them, and every build loads the plan.
    attributes: str
    deps: list[str]
    steps: list[StepPlan]
    timeout: NotRequired[float]


class Graph(TypedDict):
    """The requested labels and every target that they need, dependencies first."""

    requested: list[str]
    targets: dict[str, TargetPlan]


class Result(TypedDict, total=False):
    """What a step produced and reported."""

    files: Tree
    #: What the user's Python observed, as `modelbuild.inputs.observer` names it.
    discovered: dict[str, Any]
    metrics: dict[str, Any]
    measurements: dict[str, Any]
    #: Each is [in the run itself, when served from the cache].
    counts: dict[str, list[int]]
    warnings: list[str]
    #: For a place in the user's source, the names of what came from it.
    origins: dict[str, list[str]]
    expansion: list[StepPlan]
    pinned: str
    seconds: float


class RemoteConfig(TypedDict):
    url: str
    writable: bool
    #: Seconds without progress after which the store is given up.
    timeout: float


class Staged(TypedDict):
    """One input of a step, resolved to content."""

    files: Tree
    #: The one file that `Context.input` gives, when it does not give the folder.
    entry: NotRequired[str]
