"""What the engine asks of an executor, and an executor of a worker. Jobs and replies travel as JSON."""

from collections.abc import Callable
from typing import NotRequired, Protocol, TypedDict

from modelbuild.core.plans import Digest, Manifest, RemoteConfig, Result, StepPlan

#: Every worker has these variables, whatever the engine has.
WORKER_ENV = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"}


class Job(TypedDict):
    """All that a worker needs to run a step."""

    step: StepPlan
    manifest: Manifest
    #: Content to read from the workspace rather than the cache: absolute paths by digest.
    located: dict[Digest, str]
    #: The signatures that these source files must still have when the step ends.
    watched: dict[str, str]
    env: dict[str, str]
    root: str
    cache: str
    remote: RemoteConfig | None
    #: How many workers of a cluster could run it.
    workers: NotRequired[int]
    #: Given by the machine that runs it.
    scratch: NotRequired[str]
    log: str


class Reply(TypedDict, total=False):
    """A worker's answer. The result counts only if it is the sole field."""

    result: Result
    error: str
    exit_code: int
    #: A source file that was edited while the step ran.
    changed: str
    #: An input that the cache no longer holds.
    lost: Digest


class Executor(Protocol):
    def run(self, job: Job, timeout: float | None, start: Callable[[], bool]) -> Reply | None:
        """Calls `start` when the job's turn has come, and gives None if that says no."""


def inputs_of(job: Job) -> set[Digest]:
    return {digest for staged in job["manifest"]["inputs"].values() for digest in staged["files"].values()}
