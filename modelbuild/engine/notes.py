"""Passes on the lines of a running step's log that are meant for the user."""

import contextlib
import os
import threading
from collections.abc import Callable

_PREFIX = b"note: "
_POLL_SECONDS = 0.25
_MAX_LINE = 2000


class Notes:
    """The log is the channel, so that a program that the step runs can write a note too."""

    def __init__(self, log: str, show: Callable[[str], None]) -> None:
        self._log = log
        self._show = show
        self._offset = 0
        #: Whether the offset is within a line whose start has been dealt with.
        self._skipping = False
        self._reading = threading.Lock()
        self._finished = threading.Event()

    def follow(self) -> None:
        """Before the step starts."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._log)  # An earlier run's.
        threading.Thread(target=self._poll, daemon=True).start()

    def finish(self) -> None:
        self._finished.set()
        self._read()

    def _poll(self) -> None:
        while not self._finished.wait(_POLL_SECONDS):
            self._read()

    def _read(self) -> None:
        with self._reading, contextlib.suppress(OSError), open(self._log, "rb") as log:
            log.seek(self._offset)
            while (line := log.readline(_MAX_LINE)).endswith(b"\n") or len(line) == _MAX_LINE:
                if line.startswith(_PREFIX) and not self._skipping:
                    self._show(line.removeprefix(_PREFIX).decode(errors="replace").rstrip())
                self._offset += len(line)
                self._skipping = not line.endswith(b"\n")
