"""Decides whether an action must run, and if so has it run once, however many builds want it."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from modelbuild.cache.tiered import TieredCache
from modelbuild.core.errors import Error, machine_error
from modelbuild.core.retry import Changed, Lost, Retry
from modelbuild.engine.actions import Action, ActionFailure
from modelbuild.engine.keys import variables_of
from modelbuild.engine.listener import Listener
from modelbuild.engine.notes import Notes
from modelbuild.engine.sources import SourceFiles
from modelbuild.execution.protocol import Job, Reply
from modelbuild.inputs.observer import UNTRACED

if TYPE_CHECKING:
    from modelbuild.execution.protocol import Executor

_UNTRACED_WARNING = (
    "processes cannot be traced here (ptrace or seccomp is forbidden, or MODELBUILD_TRACE is off), so files "
    "that C code or another process reads are not discovered. List them in `srcs`."
)


class Rebuilder:
    """With no `executor`, nothing runs: that is a dry run."""

    def __init__(
        self,
        root: str,
        store: TieredCache,
        sources: SourceFiles,
        executor: "Callable[[], Executor] | None",
        listener: Listener,
        keep_going: bool,
        afresh: str | None,
    ) -> None:
        self._root = root
        self._store = store
        self._sources = sources
        self._executor = executor
        self._listener = listener
        self._keep_going = keep_going
        self._afresh = afresh
        #: What ran in this build, in any pass, by label and key.
        self.finished: dict[tuple[str, str], Action] = {}
        #: Targets of this build that share an action wait for the first without a word.
        self._first: dict[str, Action] = {}
        self.retry: Retry | None = None
        self._halted = False
        self._warned = False
        #: Told the label and the step's name of each action that starts.
        self.starting: Callable[[str, str], None] = lambda label, step: None

    def halt(self) -> None:
        """Starts nothing more after a failure, unless the build keeps going."""
        self._halted = not self._keep_going

    def reuse(self, action: Action) -> bool:
        """Settles an action if that is quick."""
        if action.label == self._afresh:
            return False
        action.result = self._store.quick(action.key)
        if self.finished and (earlier := self.finished.get((action.label, action.key))):
            action.ran, action.failure = earlier.ran, earlier.failure
        return action.result is not None or action.failure is not None

    def make(self, action: Action) -> None:
        """Gives an action its result or its failure; or neither, if it may not run now."""
        try:
            if self._executor is None:
                action.result = self._store.find(action.key, action.step)
                return
            first = self._first.setdefault(action.key, action) is action
            waiting = partial(self._listener.note, f"{action.label}: waiting for another build's same work")
            with self._store.cache.locks.hold(action.key, waiting=waiting if first else None):
                if action.label != self._afresh:
                    action.result = self._store.find(action.key, action.step)
                if action.result is None and self._may_start():
                    self._run(action, self._executor())
                if action.result is not None:
                    self._store.share(action.key)
        except Retry as retry:
            self.retry = retry
        except (Error, OSError) as problem:
            error = machine_error(problem)
            action.result, action.failure = None, ActionFailure(str(error), error.exit_code)
        if action.failure:
            self.halt()

    def _may_start(self) -> bool:
        return not self._halted and not self.retry

    def _run(self, action: Action, executor: "Executor") -> None:
        job = self._job(action)
        started = 0.0
        notes = Notes(job["log"], lambda text: self._listener.note(f"note: {action.label}: {text}"))

        def start() -> bool:
            nonlocal started
            if not started and self._may_start():
                started = time.time()
                self._listener.action_started(action)
                notes.follow()
                self.starting(action.label, action.step["name"])
            return bool(started)

        try:
            reply = executor.run(job, action.timeout, start)
        finally:
            if started:
                action.ran = (started, time.time())
                notes.finish()
                self._listener.action_ended(action)
        if reply is not None:
            self._accept(action, reply, job["log"])

    def _accept(self, action: Action, reply: Reply, log: str) -> None:
        if "changed" in reply:
            raise Changed(reply["changed"].removeprefix(f"{self._root}/"))
        if "lost" in reply:
            raise Lost(reply["lost"])
        if "error" in reply:
            action.failure = ActionFailure(
                reply["error"], reply.get("exit_code", 1), log, reply.get("result")
            )
        else:
            self._store.keep(action.key, reply["result"])
            action.result = reply["result"]
            if UNTRACED in action.result.get("discovered", ()) and not self._warned:
                self._warned = True
                self._listener.warn(_UNTRACED_WARNING)
        self.finished[action.label, action.key] = action

    def _job(self, action: Action) -> Job:
        wanted = {digest for staged in action.inputs.values() for digest in staged["files"].values()}
        located = {digest: path for digest in wanted if (path := self._sources.absolute(digest))}
        manifest = action.manifest
        read = [*(self._sources.paths[digest] for digest in located), *manifest.get("srcs", ())]
        return {
            "step": action.step,
            "manifest": manifest,
            "located": located,
            "watched": self._sources.signatures(read),
            "env": variables_of(action.step),
            "root": self._root,
            "cache": self._store.cache.folder,
            "remote": self._store.remote.config if self._store.remote else None,
            "log": self._store.cache.log(action.key),
        }
