"""Runs jobs on a Dask cluster. A job that no worker may run stays on this machine."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from typing import Any

from modelbuild.cache.tiered import TieredCache
from modelbuild.core import digests
from modelbuild.core.changes import value_changes
from modelbuild.core.errors import MachineError
from modelbuild.execution.executors import agent
from modelbuild.execution.protocol import Executor, Job, Reply, inputs_of
from modelbuild.inputs.observer import Observer
from modelbuild.inputs.platform import PLATFORM_PARTS
from modelbuild.system import atomic

_CONNECT_SECONDS = 15


def connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise MachineError("--executor needs Dask. Install modelbuild with the extra `dask`.") from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise MachineError(f"cannot reach the Dask scheduler at {address}: {error}") from None


class ClusterExecutor:
    def __init__(
        self,
        address: str,
        local: Executor,
        store: TieredCache,
        observer: Observer,
        warn: Callable[[str], None],
    ) -> None:
        assert store.remote
        self._local = local
        self._store = store
        self._remote = store.remote
        self._observer = observer
        self._warn = warn
        self._client = connect(address)
        self._mutex = threading.Lock()
        #: How each worker differs from what a key says, by that platform and the worker's address.
        self._differences: dict[tuple[str, str], list[str]] = {}
        self._said: set[str] = set()
        self._remote.put_records(store.cache.folder)

    def run(self, job: Job, timeout: float | None, start: Callable[[], bool]) -> Reply | None:
        from distributed import KilledWorker

        try:
            while "user_code" not in job["step"] and (workers := self._fitting(job)) and self._upload(job):
                if not start():
                    return None
                if reply := self._run_on(workers, job, timeout):
                    return reply
        except KilledWorker:
            return {"error": "each cluster worker that tried it died, most likely for lack of memory"}
        except (OSError, RuntimeError) as error:
            self._once(f"the cluster failed ({error or type(error).__name__}); building locally")
        return self._local.run(job, timeout, start)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._client.close(timeout=1)

    def _workers(self) -> dict[str, Any]:
        if self._client.status != "running":
            raise ConnectionError("the scheduler is gone")
        return dict(self._client.scheduler_info(n_workers=-1)["workers"])

    def _platform(self, job: Job) -> dict[str, Any]:
        """What `agent.describe` must give on a worker that runs this job."""
        parts = {part: job["manifest"][part] for part in PLATFORM_PARTS if part in job["manifest"]}
        return {**parts, "engine": self._observer.observe("code:modelbuild")}

    def _fitting(self, job: Job) -> list[str]:
        """The workers that have the job's resources, and on which its key would be the same."""
        step = job["step"]
        wanted = self._platform(job)
        kind = digests.of_value(wanted)
        with self._mutex:
            workers = self._workers()
            if unknown := [address for address in workers if (kind, address) not in self._differences]:
                answers = self._client.run(agent.describe, step, workers=unknown, on_error="return")
                for address in unknown:
                    found = answers.get(address)
                    self._differences[kind, address] = (
                        list(value_changes(wanted, found))
                        if isinstance(found, dict)
                        else [f"it answered {found!r}"]
                    )
        unfit = {
            address: self._differences[kind, address]
            + [
                f"it lacks the resource {name}"
                for name in step.get("resources", ())
                if name not in worker["resources"]
            ]
            for address, worker in workers.items()
        }
        if all(unfit.values()):
            why = next((f"on {address}, {found[0]}" for address, found in unfit.items()), "there is none")
            self._once(f"no cluster worker fits the step '{step['name']}' ({why}); running it locally")
        return [address for address, found in unfit.items() if not found]

    def _upload(self, job: Job) -> bool:
        paths = {
            digest: job["located"].get(digest) or self._store.cache.blobs.path(digest)
            for digest in inputs_of(job)
        }
        return (
            self._remote.readable
            and self._remote.writable
            and all(self._remote.put_file(*item) for item in paths.items())
        )

    def _run_on(self, workers: list[str], job: Job, timeout: float | None) -> Reply | None:
        """None if the one that got it has changed, or all have gone. Dask moves it while any is left."""
        resources = dict.fromkeys(job["step"].get("resources", ()), 1)
        # As text, so that Dask reads nothing in it as a task or a key.
        platform, portable = (
            self._platform(job),
            {**job, "located": {}, "watched": {}, "workers": len(workers)},
        )
        order = digests.encode({"job": portable, "timeout": timeout, "platform": platform})
        name = f"modelbuild-{os.urandom(8).hex()}"
        future = self._client.submit(agent.run, order, key=name, workers=workers, resources=resources or None)
        while True:
            try:
                answer: agent.Answer = future.result(timeout=1)
                break
            except TimeoutError:
                if not self._workers().keys() & set(workers):
                    future.cancel()
                    return None
        if answer.differences:
            with self._mutex:
                self._differences[digests.of_value(platform), answer.worker] = answer.differences
            self._once(f"the worker {answer.worker} has changed ({answer.differences[0]}); passing it over")
            return None
        if answer.reply is None:
            reason = answer.warnings[-1] if answer.warnings else "a file is missing"
            raise ConnectionError(f"a worker cannot use the shared cache: {reason}")
        for warning in answer.warnings:
            self._once(f"on the worker {answer.worker}, {warning}")
        atomic.write(job["log"], answer.log.encode())
        return answer.reply

    def _once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            self._warn(warning)
