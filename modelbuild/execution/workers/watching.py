"""Runs a step of the user's code under discovery, and adds what was found to its reply."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from modelbuild.core import digests
from modelbuild.execution.protocol import WORKER_ENV, Job, Reply
from modelbuild.inputs.discovery.hooks import Hooks
from modelbuild.inputs.discovery.recorder import Recorder, Surroundings
from modelbuild.inputs.files import first_changed


class Watch:
    """Made before the fork. If `traced` the parent's recorder hears the step, and otherwise the child's."""

    def __init__(self, job: Job, surroundings: Surroundings, traced: bool) -> None:
        self._job = job
        self._traced = traced
        temporary = f"{job['scratch']}/tmp"
        os.makedirs(temporary)
        # A socket's path is at most 107 bytes, and multiprocessing puts some here. So it gets a short name.
        self._descriptor = os.open(temporary, os.O_PATH)
        self._short = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self._env = {"TMPDIR": self._short, "PYTHONDONTWRITEBYTECODE": "1"}
        self.recorder = Recorder(
            job["root"],
            job["cache"],
            surroundings,
            keyed_code=job["manifest"]["code"],
            keyed_env=[*job["step"].get("env", ()), *WORKER_ENV, *self._env],
            temporary=[self._short, temporary, f"{job['scratch']}/work"],
        )

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """In the child, around the step's function."""
        tempfile.tempdir = self._short
        os.environ.update({**self._env, **self._job["env"]})
        with Hooks(self.recorder, self._traced):
            os.chdir(os.path.join(self._job["root"], self._job["step"]["user_code"]["folder"]))
            yield

    def completed(self, reply: Reply) -> Reply:
        if changed := first_changed(self.recorder.signatures()):
            return {"changed": changed}
        if "result" in reply and "error" not in reply:
            reply["result"].setdefault("discovered", {}).update(self.observations())
        return reply

    def observations(self) -> dict[str, Any]:
        return self.recorder.observations(digests.encode(self._job["step"].get("args")))

    def close(self) -> None:
        os.close(self._descriptor)
