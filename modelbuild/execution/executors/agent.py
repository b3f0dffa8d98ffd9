"""The part of a cluster build that runs inside each Dask worker. It needs no checkout."""

import functools
import json
from typing import Any, NamedTuple

from modelbuild.cache.housekeeping import enforce_limit
from modelbuild.cache.local import Cache
from modelbuild.cache.remote import Remote
from modelbuild.cache.tiered import TieredCache
from modelbuild.core import digests
from modelbuild.core.changes import value_changes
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
from modelbuild.runtime import processor

_MAX_LOG = 1 << 20
_NO_WORKSPACE = Workspace("/", {}, "/")
_OUTDATED = "upgraded since the worker started, so restart it"

#: By what is installed, so that no warm process outlives the code that it has loaded.
_pools: dict[tuple[str, str], Pool] = {}


class Answer(NamedTuple):
    """With neither a reply nor differences, the last warning says why the shared cache is of no use here."""

    worker: str
    warnings: list[str]
    #: How this machine now differs from what the job's key says. It ran nothing, or dropped the result.
    differences: list[str]
    reply: Reply | None = None
    log: str = ""


def describe(step: StepPlan) -> dict[str, Any]:
    """What a key for this step would say of this machine."""
    observer = _observer()
    engine = observer.observe("code:modelbuild")
    return {**platform_of(step, observer), "engine": engine if engine == _loaded_engine() else _OUTDATED}


def run(order: str) -> Answer:
    """Packages can change at any time, so the key is checked before the job and again after it."""
    from distributed import get_worker

    fields = json.loads(order)
    job: Job = fields["job"]
    assert job["remote"]
    answer = Answer(get_worker().address, [], [])
    observer = _observer()
    installed = observer.observe("installed:")
    if differences := list(value_changes(fields["platform"], describe(job["step"]))):
        return answer._replace(differences=differences)

    remote = Remote(job["remote"], answer.warnings.append)
    cache = Cache(observer.folders.cache, answer.warnings.append)
    loaded = installed, digests.of_value(job["manifest"]["code"])
    for outdated in [each for each in list(_pools) if each[0] != installed]:
        _retire(outdated)
    pool = _pools.setdefault(loaded, Pool(processor.cores()))
    with cache.scratch() as scratch:
        job.update({"root": scratch, "cache": cache.folder, "log": f"{scratch}/log"})
        executor = LocalExecutor(TieredCache(cache, remote, observer.still_true), pool, scratch, 1)
        try:
            reply = executor.run(job, fields["timeout"], lambda: True)
        except Lost:
            reply = None

        differences = list(value_changes(fields["platform"], describe(job["step"])))
        if differences or _observer().observe("installed:") != installed or _pools.get(loaded) is not pool:
            # Its processes may have loaded a mixture of the old and the new.
            _retire(loaded)
            return answer._replace(differences=differences or ["its packages changed while a step ran"])

        made = list(reply.get("result", {}).get("files", {}).values()) if reply else []
        if not reply or "lost" in reply or not all(remote.put_file(d, cache.blobs.path(d)) for d in made):
            return answer
        with open(job["log"], "a+b") as file:
            file.seek(max(0, file.tell() - _MAX_LOG))
            log = file.read().decode(errors="replace")
        enforce_limit(cache, _NO_WORKSPACE.cache_limit(), [*inputs_of(job), *made], None, lambda note: None)
    return answer._replace(reply=reply, log=log)


def _retire(loaded: tuple[str, str]) -> None:
    """Ends a pool. The jobs that it was running then find it gone, and drop their results."""
    if pool := _pools.pop(loaded, None):
        pool.close()


@functools.cache
def _loaded_engine() -> Any:
    """The engine that this process runs. It is imported for the first `describe`, and stays."""
    return _observer().observe("code:modelbuild")


def _observer() -> Observer:
    return Observer(FileDigests("/", None), Folders("/", _NO_WORKSPACE.cache_folder(None)))
