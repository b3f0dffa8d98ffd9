"""What a command works with: the workspace, its caches and its graph. Each is opened on first use."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from modelbuild.analysis import memo
from modelbuild.cache.local import Cache
from modelbuild.cache.tiered import TieredCache
from modelbuild.core import digests
from modelbuild.core.errors import UsageError, error_for
from modelbuild.core.labels import canonical, output_folder
from modelbuild.core.plans import Graph, StepPlan
from modelbuild.engine.build import Build, Options
from modelbuild.engine.history import History
from modelbuild.engine.listener import Listener
from modelbuild.engine.outputs import Outputs
from modelbuild.engine.targets import Target
from modelbuild.inputs.files import FileDigests
from modelbuild.inputs.folders import Folders
from modelbuild.inputs.observer import Observer
from modelbuild.inputs.workspace import Workspace
from modelbuild.release.lockfile import Lock
from modelbuild.release.provenance import provenance
from modelbuild.runtime import processor
from modelbuild.system.journal import Journal
from modelbuild.system.locks import Locks

if TYPE_CHECKING:
    from pathlib import Path

    from modelbuild.cache.records import Records
    from modelbuild.cache.remote import Remote
    from modelbuild.core.steps import Step


class TargetReport(NamedTuple):
    status: str
    #: From the workspace root; None for a target that was not requested.
    dir: str | None
    files: dict[str, str]
    metrics: dict[str, Any]


class TargetInfo(NamedTuple):
    label: str
    rule: str
    #: As typed.
    attributes: dict[str, Any]
    deps: list[str]
    #: The build file's folder, from the workspace root.
    folder: str
    steps: list[StepPlan]


class Settings(NamedTuple):
    """The flags that every command takes."""

    jobs: int | None = None
    cache_dir: str | None = None
    remote_cache: str | None = None
    remote_cache_mode: str | None = None
    executor: str | None = None


class Session:
    """The public members are `root`, `at`, `build`, `describe`, `perform` and `records`."""

    def __init__(self, settings: Settings, listener: Listener) -> None:
        self.settings = settings
        self.listener = listener
        #: What the graph that was resolved last rests on.
        self.graph_observations: dict[str, Any] = {}

    @property
    def root(self) -> "Path":
        from pathlib import Path

        return Path(self.workspace.root)

    def at(self, folder: "str | Path") -> "Session":
        """A session whose root is `folder`. It needs no build file in order to `perform`."""
        session, root = Session(self.settings, self.listener), os.path.realpath(folder)
        session.workspace = Workspace(root, {}, root)
        return session

    def build(self, labels: Sequence[str]) -> dict[str, TargetReport]:
        """Builds like `modelbuild build`, and raises if any target fails."""
        graph, targets = self.run(labels)
        self.require_success(targets)
        return reports(graph, targets)

    def describe(self, label: str) -> TargetInfo:
        graph = self.graph([label])
        if len(graph["requested"]) != 1:
            raise UsageError(
                f"{label} stands for several targets. Name one: {', '.join(graph['requested'][:20])}"
            )
        label = graph["requested"][0]
        plan = graph["targets"][label]
        attributes, folder = json.loads(plan["attributes"]), os.path.dirname(plan["file"])
        return TargetInfo(label, plan["rule"], attributes, plan["deps"], folder, plan["steps"])

    def perform(self, step: "Step") -> dict[str, Any]:
        """Runs a step afresh in a worker and gives what it reported. What it reads is built first."""
        return self._run_step(json.loads(digests.encode(step.plan())), self.options(), fresh=True).metrics()

    def attach(self, label: str, measurements: Mapping[str, Any]) -> None:
        """Gives `report` more measurements of a built target, which it shows until the target changes."""
        with self.exclusive():
            graph, build = self.dry_run([label])
            self.history().attach(build.targets[graph["requested"][0]], measurements)

    def records(self, namespace: str) -> "Records":
        from modelbuild.cache.records import Records

        return Records(self.cache_folder, namespace, self.remote)

    @cached_property
    def workspace(self) -> Workspace:
        return Workspace.find(os.getcwd())

    @cached_property
    def cache_folder(self) -> str:
        return self.workspace.cache_folder(self.settings.cache_dir)

    @cached_property
    def cache(self) -> Cache:
        return Cache(self.cache_folder, self.listener.warn)

    @cached_property
    def remote(self) -> "Remote | None":
        config = self.workspace.remote_cache(self.settings.remote_cache, self.settings.remote_cache_mode)
        if config is None:
            return None
        from modelbuild.cache.remote import Remote

        return Remote(config, self.listener.warn)

    @cached_property
    def observer(self) -> Observer:
        root, journal = self.workspace.root, self.journal("digests") if self.workspace.exists() else None
        return Observer(FileDigests(root, journal), Folders(root, self.cache_folder))

    def journal(self, name: str) -> Journal:
        self.workspace.require()
        return Journal(self.workspace.state(name))

    def store(self) -> TieredCache:
        return TieredCache(self.cache, self.remote, self.observer.still_true)

    def history(self) -> History:
        return History(self.journal, self.observer)

    def graph(self, labels: Sequence[str]) -> Graph:
        self.workspace.require()
        graph, self.graph_observations = memo.resolve(self.workspace, self.observer, self._canonical(labels))
        return graph

    def run(
        self, labels: Sequence[str], *, keep_going: bool = False, locked: bool = False
    ) -> tuple[Graph, dict[str, Target]]:
        """Builds, and brings `out` up to date."""
        with self.exclusive():
            graph, options = self._prepare(labels, locked)
            store, history = self.store(), self.history()
            outputs = Outputs(self.journal("outputs"), self.observer.files)
            options = options._replace(keep_going=keep_going)
            build = Build(self.workspace.root, store, self.observer, options, self.listener, outputs, history)
            targets = build.run(graph)
            with contextlib.suppress(OSError):  # Bookkeeping must not hide how the build ended.
                history.note_build(build.began, self._canonical(labels))
                self.observer.files.compact()
                self._tend_caches(build, store)
        return graph, targets

    def dry_run(self, labels: Sequence[str], *, locked: bool = False) -> tuple[Graph, Build]:
        graph, options = self._prepare(labels, locked)
        store = self.store()
        build = Build(self.workspace.root, store, self.observer, options._replace(dry_run=True), Listener())
        build.run(graph)
        return graph, build

    def resolve_pin(self, step: StepPlan, *, fresh: bool) -> str | None:
        """What a step's pin stands for without the lock file. The steps that it adds are not run."""
        target = self._run_step(step, self.options()._replace(pins={}, expand=False), fresh=fresh)
        return (target.actions[step["name"]].result or {}).get("pinned")

    def require_success(self, targets: Mapping[str, Target]) -> None:
        if failed := [target.label for target in targets.values() if target.failure]:
            raise error_for(exit_code_of(targets), f"{', '.join(failed)} failed")

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Only one process at a time may change a workspace's `out` folder and state."""
        self.workspace.require()
        waiting = "waiting for another build in this workspace"
        with Locks(self.workspace.state("lock")).hold(
            "workspace", waiting=lambda: self.listener.note(waiting)
        ):
            vars(self).pop("observer", None)  # What was seen before the wait may be out of date.
            yield

    def _run_step(self, step: StepPlan, options: Options, *, fresh: bool) -> Target:
        """Runs one step outside any target, on this machine."""
        deps = [source[1] for source in step.get("inputs", {}).values() if source[0] in ("dep", "provenance")]
        graph = self.graph(deps) if deps else Graph(requested=[], targets={})
        label = step["name"]
        graph["targets"][label] = {"rule": "", "file": "", "attributes": "{}", "deps": deps, "steps": [step]}
        options = options._replace(cluster=None, afresh=label if fresh else None)
        store = self.store()
        targets = Build(self.workspace.root, store, self.observer, options, self.listener).run(graph)
        self.require_success(targets)
        return targets[label]

    def _canonical(self, labels: Sequence[str]) -> list[str]:
        try:
            return [canonical(text, self.workspace.package) for text in labels]
        except ValueError as error:
            raise UsageError(str(error)) from None

    def options(self) -> Options:
        lock = Lock.read(self.workspace.root)
        cluster = self.settings.executor or os.environ.get("MODELBUILD_EXECUTOR") or "local"
        jobs = self.settings.jobs or processor.cores()
        if cluster != "local" and "://" not in cluster:
            raise UsageError(
                f"the executor is 'local' or a Dask scheduler's tcp://HOST:PORT, not '{cluster}'"
            )
        if cluster != "local" and not (self.remote and self.remote.writable):
            raise UsageError(
                "a cluster gets its files through a shared cache: add a read-write --remote-cache"
            )
        return Options(
            jobs, provenance, cluster=None if cluster == "local" else cluster, pins=lock.pins if lock else {}
        )

    def _prepare(self, labels: Sequence[str], locked: bool) -> tuple[Graph, Options]:
        graph = self.graph(labels)
        if locked:
            lock = Lock.read(self.workspace.root)
            if lock is None:
                raise UsageError(
                    "--locked needs a lock file. Run `modelbuild lock`, and commit what it writes."
                )
            lock.enforce(graph, self.observer.installed)
        return graph, self.options()

    def _tend_caches(self, build: Build, store: TieredCache) -> None:
        self.cache.note_use(
            action.key for target in build.targets.values() for action in target.actions.values()
        )
        if self.remote and store.uploaded:
            self.remote.put_records(self.cache_folder)
        if store.received:
            from modelbuild.cache.housekeeping import enforce_limit

            enforce_limit(
                self.cache, self.workspace.cache_limit(), store.received, build.began, self.listener.note
            )


def exit_code_of(targets: Mapping[str, Target]) -> int:
    """A failed action outranks a machine that lacks something: installing would not make the build pass."""
    return min((target.failure.exit_code for target in targets.values() if target.failure), default=0)


def reports(graph: Graph, targets: Mapping[str, Target]) -> dict[str, TargetReport]:
    requested = set(graph["requested"])
    return {
        label: TargetReport(
            target.status,
            output_folder(label) if label in requested else None,
            {name: digests.content(digest) for name, digest in target.files.items()} if target.ok else {},
            target.metrics(),
        )
        for label, target in targets.items()
    }
