"""An action is a step with its inputs resolved, and so with a key."""

from modelbuild.core.plans import Manifest, Result, Staged, StepPlan
from modelbuild.engine.keys import Platform, key_of, manifest_of


class Action:
    __slots__ = (
        "_given",
        "_platform",
        "failure",
        "inputs",
        "key",
        "label",
        "ran",
        "result",
        "step",
        "timeout",
    )

    def __init__(
        self, label: str, step: StepPlan, platform: Platform, given: Manifest, timeout: float | None
    ) -> None:
        self.label = label
        self.step = step
        self._platform = platform
        self._given = given
        self.inputs: dict[str, Staged] = given["inputs"]
        self.timeout = timeout
        self.key = key_of(step, platform, given)
        self.result: Result | None = None
        self.failure: ActionFailure | None = None
        #: When it started and ended, if it ran in this build.
        self.ran: tuple[float, float] | None = None

    @property
    def manifest(self) -> Manifest:
        return manifest_of(self.step, self._platform, self._given)


class ActionFailure:
    def __init__(
        self, message: str, exit_code: int = 1, log: str | None = None, reported: Result | None = None
    ) -> None:
        self.message = message
        self.exit_code = exit_code
        self.log = log
        #: What the step had reported before it failed.
        self.reported: Result = reported or {}
