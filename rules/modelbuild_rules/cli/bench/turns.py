"""Times runtimes in turns, each in its own process.

A runtime is stopped while it waits, so its spinning threads take nothing from the one being timed, and
its memory is its own.
"""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from modelbuild.api import ActionError

#: Loads a model, and returns the function that runs one inference.
Loader = Callable[[], Callable[[], object]]

_TURN_SECONDS = 0.1
_FEWEST_ROUNDS = 3


@dataclass
class Timing:
    #: For each round, the time of each inference.
    rounds: list[list[float]] = field(default_factory=list)
    #: How far the process grew by importing the runtime, loading the model and running it.
    peak_bytes: int = 0


class _Contestant:
    def __init__(self, name: str, loader: Loader) -> None:
        self._name = name
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=(loader, theirs))
        self._process.start()
        theirs.close()
        assert self._process.pid
        self._pid = self._process.pid

    def turn(self) -> tuple[list[float], int]:
        os.kill(self._pid, signal.SIGCONT)
        try:
            self._pipe.send(None)
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            answer = "its process died"
        if isinstance(answer, str):
            raise ActionError(f"{self._name} failed: {answer}")
        os.kill(self._pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self._pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        return answer

    def end(self) -> None:
        self._process.kill()
        self._process.join()


def take_turns(
    loaders: Mapping[str, Loader], seconds: float, optional: Collection[str] = ()
) -> dict[str, Timing]:
    """Spends about `seconds` on timing in all. An `optional` runtime that cannot start is left out."""
    contestants: dict[str, _Contestant] = {}
    timings = {name: Timing() for name in loaders}
    try:
        for name, loader in loaders.items():
            contestants[name] = _Contestant(name, loader)
            try:
                contestants[name].turn()  # Loads and warms up.
            except ActionError as error:
                if name not in optional:
                    raise
                print(f"note: {' '.join(str(error).split())[:400]}. It is left out.", flush=True)
                del timings[name]
        order, rounds, deadline = list(timings), 0, time.monotonic() + seconds
        while rounds < _FEWEST_ROUNDS or time.monotonic() < deadline:
            for name in order:
                times, timings[name].peak_bytes = contestants[name].turn()
                timings[name].rounds.append(times)
            order, rounds = order[1:] + order[:1], rounds + 1
    finally:
        for contestant in contestants.values():
            contestant.end()
    return timings


def _serve(loader: Loader, pipe: Connection) -> None:
    try:
        pipe.recv()
        before = _memory("VmRSS")
        infer = loader()
        while True:
            infer()  # The last turn was another's, and left the caches cold.
            times: list[float] = []
            end = time.perf_counter() + _TURN_SECONDS
            while (start := time.perf_counter()) < end or not times:
                infer()
                times.append(time.perf_counter() - start)
            pipe.send((times, _memory("VmHWM") - before))
            pipe.recv()
    except Exception as error:
        pipe.send(str(error).strip() or type(error).__name__)


def _memory(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{name}:"))
