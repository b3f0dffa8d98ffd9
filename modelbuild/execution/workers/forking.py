"""Runs each step in a child of the worker, which traces those that run the user's code."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

from modelbuild.core import digests
from modelbuild.execution.protocol import Job, Reply
from modelbuild.execution.workers.perform import perform
from modelbuild.execution.workers.watching import Watch
from modelbuild.inputs.discovery.recorder import Surroundings
from modelbuild.inputs.observer import UNTRACED
from modelbuild.system import atomic, tracing
from modelbuild.system.processes import ending

_PARTLY_TRACED = (
    "it needs {need}, and cannot be traced beyond that. Files that C code or another process reads "
    "afterwards may not be discovered; list them in `srcs`."
)


class Forker:
    """Made before anything is preloaded, which may change variables and makes forking slower."""

    def __init__(self, *channels: BinaryIO) -> None:
        self._channels = channels
        self._surroundings = Surroundings.now()
        self._traced = tracing.is_possible()

    def perform(self, job: Job) -> Reply:
        if "user_code" not in job["step"]:
            return self._in_child(lambda: perform(job), None)

        if not self._traced:
            return self._untraced(job, {UNTRACED: True})
        with contextlib.closing(Watch(job, self._surroundings, traced=True)) as watch:
            reply = watch.completed(self._in_child(lambda: perform(job, watch.step()), watch.recorder))
            if not (need := watch.recorder.denied) or "changed" in reply:
                return reply
            seen = watch.observations()
        # Even if it succeeded, it may have made something else of the refusal.
        print(f"note: it needs {need}, so it runs again without tracing", file=sys.stderr)
        atomic.discard_tree(job["scratch"])
        reply = self._untraced(job, seen)
        if "result" in reply:
            reply["result"].setdefault("warnings", []).append(_PARTLY_TRACED.format(need=need))
        return reply

    def _untraced(self, job: Job, known: dict[str, Any]) -> Reply:
        with contextlib.closing(Watch(job, self._surroundings, traced=False)) as watch:
            reply = self._in_child(lambda: watch.completed(perform(job, watch.step())), None)
        if "result" in reply and "error" not in reply:
            reply["result"]["discovered"] = {**known, **reply["result"]["discovered"]}
        return reply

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
