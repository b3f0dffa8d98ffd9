"""What a step's function sees while it runs in a worker."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelbuild.core.plans import Result
from modelbuild.execution.protocol import Job

if TYPE_CHECKING:
    from modelbuild.cache.records import Records
    from modelbuild.core.steps import Step


class Context:
    """A step reads its inputs, writes files under `out`, and raises `ActionError` to fail.

    What it prints goes to its log. A line that begins with `note: ` is also shown while it runs.
    A failure shows the end of the log, but nothing before a line `end of trace`.
    """

    def __init__(self, job: Job, inputs: dict[str, Path], out: Path, scratch: Path) -> None:
        self._job = job
        self._inputs = inputs
        self._result: Result = {}
        #: `Step.args`, after a round trip through JSON.
        self.args: dict[str, Any] = job["step"].get("args", {})
        #: The values of `Step.machine`'s probes.
        self.machine: dict[str, Any] = job["manifest"].get("machine", {})
        #: The values of `Step.env`; a variable that is not set is absent.
        self.env: dict[str, str] = job["env"]
        #: What the lock file holds for `Step.pin`, if anything.
        self.pinned: str | None = job["manifest"].get("pinned")
        #: How many machines could have run this step, for one that parts its work into more. It is in no key.
        self.workers = job.get("workers", 1)
        #: An empty folder for the step's outputs.
        self.out = out
        #: An empty folder that is deleted afterwards.
        self.scratch = scratch

    def input(self, name: str) -> Path:
        """Where the input of this name is."""
        return self._inputs[name]

    def has_input(self, name: str) -> bool:
        return name in self._inputs

    def load(self, reference: str) -> Any:
        """Imports `"file.py:name"` or `"module:name"`. Needs `Step.user_code`."""
        from modelbuild.inputs.usercode import load

        return load(reference, self._job["root"], self._job["step"]["user_code"]["folder"])

    def metric(self, name: str, value: Any) -> None:
        """Reports a JSON value that follows from the inputs, such as an error or a size."""
        self._result.setdefault("metrics", {})[name] = value

    def measurement(self, name: str, value: Any) -> None:
        """Reports a JSON value that differs from run to run, such as a latency. Provenance omits it."""
        self._result.setdefault("measurements", {})[name] = value

    def count(self, name: str, value: int, *, when_cached: int = 0) -> None:
        """Reports work done in this run. Counts add up over a target's steps."""
        self._result.setdefault("counts", {})[name] = [value, when_cached]

    def warn(self, message: str) -> None:
        """Shows a warning now and whenever this result is served from the cache."""
        print(f"warning: {message}", file=sys.stderr)
        self._result.setdefault("warnings", []).append(message)

    def origins(self, places: Mapping[str, str]) -> None:
        """Says where named parts of the outputs came from, for any failure downstream that mentions one."""
        for name, place in places.items():
            self._result.setdefault("origins", {}).setdefault(place, []).append(name)

    def pin(self, value: str) -> None:
        """Reports what `Step.pin` resolved to."""
        self._result["pinned"] = value

    def expand(self, steps: Iterable["Step"]) -> None:
        """Adds steps to this target, with functions that `Step.expands` names.

        Their inputs are `Output` and `Inherited` only, and their probes, variables and user code are this
        step's or none.
        """
        self._result.setdefault("expansion", []).extend(step.plan() for step in steps)

    def watch_records(self, namespace: str, key: str) -> None:
        """Keeps this result only until the local store gains a record under `key` that it lacks now.

        Fewer records do not count, so a machine with none still reuses the result.
        """
        from modelbuild.cache.record_files import folder_of, stamps

        folder = folder_of(namespace, key)
        seen = ",".join(sorted(stamps(self._job["cache"], folder)))
        self._result.setdefault("discovered", {})[f"records:{folder}:{seen}"] = True

    def records(self, namespace: str) -> "Records":
        """A store that outlives this step, is shared through the remote cache, and is not in its key."""
        from modelbuild.cache.records import Records
        from modelbuild.cache.remote import Remote

        config = self._job["remote"]
        return Records(self._job["cache"], namespace, Remote(config, print) if config else None)
