"""Runs work in forked children, so that a schedule that crashes or hangs costs one trial and no more.

It also keeps TVM's thread pool, which spins, out of the step's own process.
"""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from modelbuild.api import MachineError

T = TypeVar("T")

#: Compiling or timing that takes longer than this has hung.
LONGEST_SECONDS = 600


@dataclass(frozen=True)
class Failure:
    reason: str


def isolated(jobs: Sequence[Callable[[], T]], seconds: float) -> list[T | Failure]:
    """Runs the jobs at once. A `MachineError` is no fault of the job's, so it is raised here."""
    forking = multiprocessing.get_context("fork")
    children = []
    for job in jobs:
        answers, replies = forking.Pipe(duplex=False)
        child = forking.Process(target=_serve, args=(job, replies))
        child.start()
        replies.close()
        children.append((child, answers))

    deadline = time.monotonic() + seconds
    results: list[Any] = []
    for child, answers in children:
        try:
            in_time = answers.poll(max(0, deadline - time.monotonic()))
            results.append(answers.recv() if in_time else Failure(f"it took over {seconds:.0f} s"))
        except EOFError:
            child.join()
            results.append(Failure(f"it crashed with status {child.exitcode}"))
        child.kill()
        child.join()
        answers.close()
    for result in results:
        if isinstance(result, MachineError):
            raise result
    return results


def _serve(job: Callable[[], object], replies: Connection) -> None:
    try:
        # TVM keeps a pool for each thread, and any that this one inherited has lost its workers.
        replies.send(ThreadPoolExecutor(1).submit(job).result())
    except MachineError as lack:
        replies.send(lack)
    except Exception as error:
        traceback.print_exc()
        replies.send(Failure(str(error).strip().rpartition("\n")[2] or type(error).__name__))
