"""The part of a cluster build that runs inside each Dask worker. It needs no checkout."""

import json
import os
import threading
from typing import Any

from modelbuild.cache.housekeeping import enforce_limit
from modelbuild.cache.local import Cache
from modelbuild.cache.remote import Remote
from modelbuild.cache.tiered import TieredCache
from modelbuild.core import digests
from modelbuild.core.plans import StepPlan
from modelbuild.core.retry import Lost
from modelbuild.execution.executors.local import LocalExecutor
from modelbuild.execution.executors.pool import Pool
from modelbuild.execution.protocol import Job, Reply, inputs_of
from modelbuild.inputs.files import FileDigests
from modelbuild.inputs.folders import Folders
from modelbuild.inputs.observer import Observer
from modelbuild.inputs.platform import platform_of
from modelbuild.inputs.workspace import Workspace

_MAX_LOG = 1 << 20
_NO_WORKSPACE = Workspace("/", {}, "/")

#: By what is installed, so that no warm process outlives the code that it has loaded.
_pools: dict[str, Pool] = {}
_mutex = threading.Lock()


def describe(step: StepPlan) -> dict[str, Any]:
    """What a key for this step would say of this machine."""
    observer = _observer()
    return {**platform_of(step, observer), "engine": observer.observe("code:modelbuild")}


def run(order: str) -> tuple[Reply | None, str]:
    """The reply and the log; or None and the reason why this worker cannot use the shared cache."""
    fields = json.loads(order)
    job: Job = fields["job"]
    assert job["remote"]
    warnings: list[str] = []
    observer, remote = _observer(), Remote(job["remote"], warnings.append)
    cache = Cache(observer.folders.cache, warnings.append)
    with _mutex:
        loaded = digests.of_value([observer.observe("installed:"), job["manifest"]["code"]])
        pool = _pools.setdefault(loaded, Pool(os.cpu_count() or 1))

    with cache.scratch() as scratch:
        job.update({"root": scratch, "cache": cache.folder, "log": f"{scratch}/log"})
        try:
            reply = LocalExecutor(TieredCache(cache, remote, observer.still_true), pool, scratch, 1).run(
                job, fields["timeout"], lambda: True
            )
        except Lost:
            reply = None
        made = list(reply.get("result", {}).get("files", {}).values()) if reply else []
        if not reply or "lost" in reply or not all(remote.put_file(d, cache.blobs.path(d)) for d in made):
            return (
                None,
                f"a worker cannot use the shared cache: {warnings[-1] if warnings else 'a file is missing'}",
            )
        with open(job["log"], "a+b") as file:
            file.seek(max(0, file.tell() - _MAX_LOG))
            log = file.read().decode(errors="replace")
        enforce_limit(cache, _NO_WORKSPACE.cache_limit(), [*inputs_of(job), *made], None, warnings.append)
    return reply, log


def _observer() -> Observer:
    return Observer(FileDigests("/", None), Folders("/", _NO_WORKSPACE.cache_folder(None)))
