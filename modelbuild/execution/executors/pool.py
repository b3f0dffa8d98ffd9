"""The engine's side of the workers: starts them, keeps them warm, and ends them."""

import contextlib
import fcntl
import json
import os
import select
import signal
import subprocess
import sys
import threading

from modelbuild.core import digests
from modelbuild.core.plans import StepPlan
from modelbuild.execution.protocol import WORKER_ENV, Job, Reply
from modelbuild.system.processes import ending

_MAIN = "from modelbuild.execution.workers.main import serve; serve()"

Kind = tuple[str, ...] | None


def kind_of(step: StepPlan) -> Kind:
    """Workers that fork are told apart by what they preload; the rest (None) run steps themselves."""
    return tuple(step.get("preload", ())) if "preload" in step or "user_code" in step else None


class _Worker:
    def __init__(self, kind: Kind) -> None:
        lifeline, self._lifeline = os.pipe()
        loaded, loading = os.pipe()
        #: The worker closes the other end when its libraries are loaded.
        self._loaded = open(loaded, "rb", buffering=0)  # noqa: SIM115
        self.kind = kind
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _MAIN, str(loading), *(() if kind is None else ("fork", *kind))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **WORKER_ENV},
            pass_fds=[lifeline, loading],
            start_new_session=True,
        )
        # When this process dies, however it dies, the pipe closes and the kernel kills the worker's group.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -self._process.pid)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        os.close(lifeline)
        os.close(loading)
        self._ending = threading.Lock()
        self.alive = True

    def is_usable(self) -> bool:
        return self.alive and self._process.poll() is None

    def wait_until_loaded(self) -> None:
        self._loaded.read()

    def run(self, job: Job, timeout: float | None) -> Reply:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(digests.encode(job).encode() + b"\n")
            self._process.stdin.flush()
        if timeout and not select.select([self._process.stdout], [], [], min(timeout, 1e8))[0]:
            self.end()
            return {
                "error": f"timed out after {timeout:g} s; raise the target's `timeout` if it needs longer"
            }
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            self.end()
            return {"error": f"its worker {ending(self._process.returncode)}"}
        return json.loads(line)

    def end(self) -> None:
        with self._ending:
            if self.alive:
                self.alive = False
                if self._process.returncode is None:
                    os.killpg(self._process.pid, signal.SIGKILL)
                os.close(self._lifeline)
                self._process.wait()


class Pool:
    """Runs each job on an idle worker of its kind, or a new one. The caller limits how many run at once."""

    def __init__(self, size: int) -> None:
        self._max_idle = size + 4
        self._mutex = threading.Lock()
        self._all: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._closed = False
        #: How many jobs are running, and whether one of them needs the machine to itself.
        self.running = 0
        self._exclusive = False

    def run(self, job: Job, timeout: float | None) -> Reply:
        kind = kind_of(job["step"])
        with self._mutex:
            if self._closed:
                return {"error": "the build was interrupted"}
            worker = next((w for w in reversed(self._idle) if w.kind == kind and w.is_usable()), None)
            if worker:
                self._idle.remove(worker)
            worker = worker or self._start(kind)
            self.running += 1
            self._exclusive = "exclusive" in job["step"]
            others = list(self._idle) if self._exclusive else []
        for other in others:
            other.wait_until_loaded()
        reply = worker.run(job, timeout)
        with self._mutex:
            self.running -= 1
            self._exclusive = False
            self._idle.append(worker)
            if not worker.alive or len(self._idle) > self._max_idle:
                surplus = self._idle.pop(0 if worker.alive else -1)
                self._all.discard(surplus)
                surplus.end()
        return reply

    def warm(self, kind: Kind) -> bool:
        """Sees to it that a worker of this kind has loaded its libraries. False if now is not the time."""
        with self._mutex:
            if self._closed or any(worker.kind == kind for worker in self._all):
                return True
            if self._exclusive or len(self._idle) >= self._max_idle:
                return False
            self._idle.append(worker := self._start(kind))
        worker.wait_until_loaded()
        return True

    def _start(self, kind: Kind) -> _Worker:
        worker = _Worker(kind)
        self._all.add(worker)
        return worker

    def close(self) -> None:
        with self._mutex:
            self._closed = True
            for worker in self._all:
                worker.end()
