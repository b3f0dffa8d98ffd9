"""Runs each step in a child of the worker, which traces those that run the user's code."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import BinaryIO

from modelbuild.core import digests
from modelbuild.execution.protocol import Job, Reply
from modelbuild.execution.workers.perform import perform
from modelbuild.execution.workers.watching import Watch
from modelbuild.inputs.discovery.recorder import Surroundings
from modelbuild.system import tracing
from modelbuild.system.processes import ending


class Forker:
    """Made before anything is preloaded, which may change variables and makes forking slower."""

    def __init__(self, *channels: BinaryIO) -> None:

        self._channels = channels
        self._surroundings = Surroundings.now()
        self._traced = tracing.is_possible()

    def perform(self, job: Job) -> Reply:
        if "user_code" not in job["step"]:
            return self._in_child(lambda: perform(job), None)

        with contextlib.closing(Watch(job, self._surroundings, self._traced)) as watch:
            if self._traced:
                return watch.completed(self._in_child(lambda: perform(job, watch.step()), watch.recorder))
            return self._in_child(lambda: watch.completed(perform(job, watch.step())), None)

    def _in_child(self, work: Callable[[], Reply], watcher: tracing.Watcher | None) -> Reply:

        def answer() -> None:
            for channel in self._channels:
                os.close(channel.fileno())
            own = os.getpid()
            reply = digests.encode(work()).encode()
            if os.getpid() == own:
                file.write(reply)
                file.flush()

        # A file in memory, since processes that the step leaves behind would hold a pipe open.
        with open(os.memfd_create("reply"), "w+b") as file:
            code = tracing.run(answer, watcher)
            file.seek(0)
            data = file.read()
        return json.loads(data) if data and code == 0 else {"error": f"its worker {ending(code)}"}
