"""One build: passes over the graph until one sees a world that held still."""

import contextlib
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from modelbuild.cache import hashing
from modelbuild.cache.tiered import TieredCache
from modelbuild.core.errors import Error, machine_error
from modelbuild.core.labels import output_folder
from modelbuild.core.plans import Digest, Graph
from modelbuild.core.retry import Changed, Lost, Retry
from modelbuild.engine.actions import ActionFailure
from modelbuild.engine.evaluation import Describe, Evaluation
from modelbuild.engine.history import History
from modelbuild.engine.listener import Listener
from modelbuild.engine.origins import with_origins
from modelbuild.engine.outputs import Outputs
from modelbuild.engine.rebuilder import Rebuilder
from modelbuild.engine.scheduler import Scheduler, Task
from modelbuild.engine.sources import SourceFiles
from modelbuild.engine.targets import Target
from modelbuild.inputs.observer import Observer

if TYPE_CHECKING:
    from modelbuild.execution.protocol import Executor

_MAX_PASSES = 5


class Options(NamedTuple):
    jobs: int
    #: Writes the document behind a `Provenance` input.
    provenance: Describe
    keep_going: bool = False
    dry_run: bool = False
    #: The address of a Dask scheduler.
    cluster: str | None = None
    pins: Mapping[str, str] = {}
    #: A target that runs whatever the cache holds.
    afresh: str | None = None
    #: Whether the steps that steps add are run.
    expand: bool = True


class Build:
    """Without `outputs` and `history` it leaves the workspace alone."""

    def __init__(
        self,
        root: str,
        store: TieredCache,
        observer: Observer,
        options: Options,
        listener: Listener,
        outputs: Outputs | None = None,
        history: History | None = None,
    ) -> None:
        self.root = root
        self.store = store
        self.observer = observer
        self._options = options
        self._listener = listener
        self._outputs = outputs
        self._history = history
        self.sources = SourceFiles(observer)
        self.began = time.time()
        self._resources = contextlib.ExitStack()
        self._executor: Executor | None = None
        self._unavailable: Error | None = None
        self._starting = threading.Lock()
        executor = None if options.dry_run else self._start_executor
        self.rebuilder = Rebuilder(
            root, store, self.sources, executor, listener, options.keep_going, options.afresh
        )
        self.targets: dict[str, Target] = {}
        #: The targets that have their results in this pass.
        self._ok: set[str] = set()

    def run(self, graph: Graph) -> dict[str, Target]:
        self._graph = graph
        with self._resources:
            self._resources.callback(self._listener.end)
            for remaining in reversed(range(_MAX_PASSES)):
                with self.store.reading():
                    self._pass(graph, last=not remaining)
                if not self.rebuilder.retry or not remaining:
                    break
                self._prepare_retry(self.rebuilder.retry)
            if self._outputs:
                for label in sorted(self.targets.keys() - self._ok):
                    self._outputs.withdraw(output_folder(label))
                self._outputs.settle()
        return self.targets

    def _pass(self, graph: Graph, last: bool) -> None:
        self.targets = targets = {label: Target(label, plan) for label, plan in graph["targets"].items()}
        self._ok.clear()
        blobs, pins = self.store.cache.blobs, self._options.pins
        evaluation = Evaluation(
            targets,
            self.rebuilder,
            self.sources,
            self.observer,
            blobs,
            pins,
            self._options.expand,
            self._options.provenance,
        )
        requested = set(graph["requested"])
        self._listener.begin(len(targets))
        # Threads also wait for other builds, the network and a cluster, none of which takes a core.
        threads = self._options.jobs + (64 if self._options.cluster else 6 if self.store.remote else 1)
        Scheduler(threads).run(
            (label, target.plan["deps"], self._task(target, evaluation, label in requested, last))
            for label, target in targets.items()
        )

    def _task(self, target: Target, evaluation: Evaluation, requested: bool, last: bool) -> Task:
        try:
            if self._ok.issuperset(target.plan["deps"]):
                yield from evaluation.evaluate(target)
                if target.ok and self._outputs:
                    folder = output_folder(target.label)
                    # What an earlier build put there must not stay behind the target's dependents.
                    if requested or self._outputs.has(folder):
                        self._outputs.publish(folder, target.files, self._copy)
        except Retry as retry:
            target.status, self.rebuilder.retry = "skipped", retry
        except (Error, OSError) as problem:
            error = machine_error(problem)
            target.failure = ActionFailure(str(error), error.exit_code)
        if last and self.rebuilder.retry and target.actions and not target.ok and not target.failure:
            target.failure = ActionFailure(f"{_describe(self.rebuilder.retry)}, {_MAX_PASSES} times in a row")
        if target.failure:
            target.status = "failed"
            target.failure.message = with_origins(target.failure.message, target, self.targets)
            self.rebuilder.halt()
        elif target.ok:
            self._ok.add(target.label)
        if self._history and target.status != "skipped":
            self._history.note(target, self.began)
        self._listener.target_ended(target)

    def _copy(self, digest: Digest, destination: str) -> None:
        if source := self.sources.absolute(digest):
            if not hashing.copy_checked(source, destination, digest):
                raise Changed(self.sources.paths[digest])
            return
        self.store.fetch([digest])
        if not self.store.cache.blobs.copy_out(digest, destination):
            raise Lost(digest)

    def _prepare_retry(self, retry: Retry) -> None:
        self._listener.note(f"{_describe(retry)}; building what that affects")
        self.store.careful |= isinstance(retry, Lost)
        # A write through a memory map can leave the timestamps alone, so they prove nothing now.
        if isinstance(retry, Changed):
            self.observer.files.forget(str(retry))
        self.observer.refresh()
        self.sources.paths.clear()
        self.rebuilder.retry = None

    def _start_executor(self) -> "Executor":
        """Most builds run nothing, and so never load or start any of this."""
        with self._starting:
            if self._unavailable:
                raise self._unavailable
            if self._executor is None:
                from modelbuild.execution.executors.local import LocalExecutor
                from modelbuild.execution.executors.pool import Pool
                from modelbuild.execution.executors.warmup import Warmup

                scratch = self._resources.enter_context(self.store.cache.scratch())
                pool = self._resources.enter_context(contextlib.closing(Pool(self._options.jobs)))
                self._executor = LocalExecutor(
                    self.store, pool, scratch, self._options.jobs, self.rebuilder.halt
                )
                if self._options.cluster:
                    from modelbuild.execution.executors.cluster import ClusterExecutor

                    try:
                        cluster = ClusterExecutor(
                            self._options.cluster,
                            self._executor,
                            self.store,
                            self.observer,
                            self._listener.warn,
                        )
                    except Error as error:
                        self._unavailable = error
                        raise
                    self._executor = self._resources.enter_context(contextlib.closing(cluster))
                else:
                    warmup = Warmup(pool, self._options.jobs, self._graph)
                    self.rebuilder.starting = self._resources.enter_context(contextlib.closing(warmup)).after
            return self._executor


def _describe(retry: Retry) -> str:
    if isinstance(retry, Changed):
        return f"{retry} changed during the build"
    return "a file in the cache was missing or damaged"
