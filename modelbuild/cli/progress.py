"""Shows a build as it goes: plain lines, and on a terminal also the running actions."""

import os
import threading
import time
from typing import TYPE_CHECKING, TextIO

from modelbuild.engine.actions import Action, ActionFailure
from modelbuild.engine.listener import Listener
from modelbuild.engine.targets import Target

if TYPE_CHECKING:
    from rich.live import Live

_TAIL_LINES = 30
_TAIL_BYTES = 8000
#: What a step printed before this line is only for those who open its log.
_END_OF_TRACE = "end of trace\n"


def progress_for(stream: TextIO) -> "Lines":
    interactive = stream.isatty() and os.environ.get("TERM") != "dumb" and not os.environ.get("CI")
    return Terminal(stream) if interactive else Lines(stream)


def failure_text(failure: ActionFailure) -> str:
    """The message and the end of the log."""
    if failure.log is None or not os.path.isfile(failure.log):
        return failure.message
    with open(failure.log, "rb") as log:
        log.seek(max(0, os.path.getsize(failure.log) - _TAIL_BYTES))
        text = log.read().decode(errors="replace").rpartition(_END_OF_TRACE)[2]
    for warning in failure.reported.get("warnings", ()):
        text = text.replace(f"warning: {warning}\n", "")
    tail = text.rstrip().splitlines()[-_TAIL_LINES:]
    return failure.message + "".join(f"\n  | {line}" for line in tail)


class Lines(Listener):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._mutex = threading.RLock()
        self._total = self._done = 0
        #: A second pass over the graph meets the same targets again.
        self._said: set[tuple[str, str]] = set()

    def begin(self, targets: int) -> None:
        self._total, self._done = targets, 0

    def action_started(self, action: Action) -> None:
        self._print(f"[{self._done}/{self._total}] {action.label}: {action.step['name']}")

    def target_ended(self, target: Target) -> None:
        self._done += 1
        for action in target.actions.values():
            if not action.result or "warnings" in action.result:
                for warning in target.warnings():
                    self._once(target, f"warning: {target.label}: {warning}", "yellow")
                break
        if target.failure:
            log = f"\n  log: {target.failure.log}" if target.failure.log else ""
            self._once(target, f"error: {target.label}: {failure_text(target.failure)}{log}", "red")
        elif target.status == "built":
            seconds = sum(action.ran[1] - action.ran[0] for action in target.actions.values() if action.ran)
            self._once(
                target, f"{target.label} built in {seconds:.1f} s", "", f"[{self._done}/{self._total}] "
            )

    def note(self, message: str) -> None:
        self._print(message)

    def warn(self, message: str) -> None:
        self._print(f"warning: {message}", "yellow")

    def _once(self, target: Target, text: str, colour: str, prefix: str = "") -> None:
        if (target.label, text) not in self._said:
            self._said.add((target.label, text))
            self._print(prefix + text, colour)

    def _print(self, text: str, colour: str = "") -> None:
        with self._mutex:
            self._stream.write(f"{text}\n")
            self._stream.flush()


class Terminal(Lines):
    """rich is loaded when the first action starts, so a build with nothing to do never pays for it."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._live: Live | None = None
        self._running: dict[Action, float] = {}

    def action_started(self, action: Action) -> None:
        with self._mutex:
            self._running[action] = time.monotonic()
            if self._live is None:
                from rich.console import Console
                from rich.live import Live

                console = Console(file=self._stream, markup=False, highlight=False, emoji=False)
                self._live = Live(
                    console=console, get_renderable=self._status, transient=True, redirect_stdout=False
                )
                self._live.start()

    def action_ended(self, action: Action) -> None:
        self._running.pop(action, None)

    def end(self) -> None:
        with self._mutex:
            if self._live:
                self._live.stop()
                self._live = None

    def _status(self) -> str:
        lines = [f"[{self._done}/{self._total}] building"]
        for action, since in list(self._running.items())[:12]:
            lines.append(f"  {time.monotonic() - since:4.0f} s  {action.label}: {action.step['name']}")
        return "\n".join(lines)

    def _print(self, text: str, colour: str = "") -> None:
        with self._mutex:
            if self._live:
                self._live.console.print(text, style=colour or None, soft_wrap=True)
            else:
                super()._print(text)
