"""Runs jobs on this machine, each when the cores and resources that it needs are free."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator

from modelbuild.cache.tiered import TieredCache
from modelbuild.core.plans import StepPlan
from modelbuild.execution.executors.pool import Pool
from modelbuild.execution.protocol import Job, Reply, inputs_of


class LocalExecutor:
    """It calls `failed` before a failed job's slot goes to the next."""

    def __init__(
        self,
        store: TieredCache,
        pool: Pool,
        scratch: str,
        jobs: int,
        failed: Callable[[], None] = lambda: None,
    ) -> None:
        self._failed = failed
        self._store = store
        self._pool = pool
        self._scratch = scratch
        self._numbers = itertools.count()
        self._slots = threading.Semaphore(jobs)

    def run(self, job: Job, timeout: float | None, start: Callable[[], bool]) -> Reply | None:
        self._store.fetch(inputs_of(job).difference(job["located"]))
        job["scratch"] = f"{self._scratch}/{next(self._numbers)}"
        with self._slots, self._resources(job["step"]):
            reply = self._pool.run(job, timeout) if start() else None
            if reply and "error" in reply:
                self._failed()
            return reply

    @contextlib.contextmanager
    def _resources(self, step: StepPlan) -> Iterator[None]:
        """These locks are in the cache, so they hold between all the builds that share it."""
        locks = self._store.cache.locks
        with contextlib.ExitStack() as held:
            for resource in sorted(set(step.get("resources", ()))):
                held.enter_context(locks.hold(f"resource {resource}"))
            # Waiting inside the turnstile keeps newcomers from starving an exclusive step.
            with locks.hold("turnstile"):
                held.enter_context(locks.hold("machine", shared="exclusive" not in step))
            yield
