"""Starts the workers that later steps will want, on a core that would otherwise be idle.

Loading torch or TVM takes seconds, and a pipeline is mostly a chain of steps that each wait for that.
"""

import os
import queue
import threading

from modelbuild.core.plans import Graph
from modelbuild.execution.executors.pool import Kind, Pool, kind_of

_PATIENCE = 0.05


class Warmup:
    def __init__(self, pool: Pool, jobs: int, graph: Graph) -> None:
        self._pool = pool
        self._jobs = jobs
        self._graph = graph
        self._wanted: queue.SimpleQueue[Kind] = queue.SimpleQueue()
        self._asked: set[Kind] = {None}
        self._closed = threading.Event()
        #: The kinds of worker that each target's dependents use, direct or not, nearest first.
        self._downstream: dict[str, dict[Kind, None]] = {}
        for label, plan in reversed(graph["targets"].items()):
            kinds = dict.fromkeys(map(kind_of, plan["steps"])) | self._downstream.get(label, {})
            for dep in plan["deps"]:
                self._downstream[dep] = kinds | self._downstream.get(dep, {})
        threading.Thread(target=self._serve, daemon=True).start()

    def after(self, label: str, step: str) -> None:
        """This step has to run, so those after it probably will."""
        steps = self._graph["targets"][label]["steps"]
        position = next((index for index, each in enumerate(steps) if each["name"] == step), len(steps))
        for kind in (*map(kind_of, steps[position + 1 :]), *self._downstream.get(label, ())):
            if kind not in self._asked:
                self._asked.add(kind)
                self._wanted.put(kind)

    def close(self) -> None:
        self._closed.set()
        self._wanted.put(None)

    def _serve(self) -> None:
        for kind in iter(self._wanted.get, None):
            while not self._closed.wait(_PATIENCE):
                if self._pool.running < self._jobs and _a_core_is_idle() and self._pool.warm(kind):
                    break


def _a_core_is_idle() -> bool:
    with open("/proc/loadavg") as file:
        runnable = int(file.read().split()[3].partition("/")[0])
    return runnable <= (os.cpu_count() or 1)  # This thread is one of them.
