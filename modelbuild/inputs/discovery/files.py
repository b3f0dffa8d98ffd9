"""Follows what a step does to the user's files, to tell its inputs from what it made itself."""

import os
from collections.abc import Iterator
from typing import Any

from modelbuild.inputs.observer import Observer
from modelbuild.system.syscalls import Operation


class FileLog:
    """Paths are normal and absolute. Each is observed before the step first acts on it."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._before: dict[tuple[str, str], Any] = {}
        #: The files whose content was read, in order.
        self.read: dict[str, None] = {}
        #: Real paths: where all that is there now is the step's own work, and where some may be.
        self._made: set[str] = set()
        self._changed: set[str] = set()
        self._real_folders: dict[str, str] = {}

    def note(self, operation: Operation, path: str) -> None:
        if self._is_made(path):
            return
        if operation == "replace" or (operation == "write" and not os.path.lexists(path)):
            self._made.add(self._real(path))
            self._real_folders.clear()
            return
        if operation in ("write", "touch", "update", "move"):
            self._changed.add(self._real(path))
        if operation in ("write", "touch"):
            return
        if operation == "update" and self._observer.observe(f"empty:{path}"):
            self._before.pop(("file", path), None)
            self._observe("empty", path)
        elif operation == "readlink" and os.path.islink(path):
            self._observe("link", path)
        elif operation == "read" and os.path.isdir(path):
            self._observe("listing", path)
        elif ("empty", path) not in self._before:
            # A file that is only looked at counts whole: its size or its date may stand for its content.
            self._observe("file", path)
            if operation in ("read", "execute", "update", "move") and self._before["file", path]:
                self.read[path] = None

    def note_earlier(self, operation: Operation, path: str, digest: str, signature: str) -> None:
        """Of a file that was as described from before the step began until it was read or looked at."""
        self._before["file", path] = digest
        self._observer.files.signatures[path] = signature
        if operation == "read":
            self.read[path] = None

    def note_import(self, stem: str) -> None:
        if not self._is_made(stem):
            self._observe("import", stem)

    def signatures(self) -> dict[str, str]:
        """The files that only somebody else could have changed, as they were when they were hashed."""
        signatures = self._observer.files.signatures
        return {path: signatures[path] for path in signatures if not self._is_touched(path)}

    def inputs(self) -> Iterator[tuple[str, str, Any]]:
        """The kind, path and value of each, once the step has ended."""
        self._observer.refresh()
        self._real_folders.clear()
        filled = {os.path.dirname(path) for path in self._made | self._changed}
        for (kind, path), before in self._before.items():
            touched = self._is_touched(path)
            if kind == "file" and touched and path not in self.read:
                continue
            # What the step wrote is there at the next build, and must not make it run again.
            if (
                kind == "import"
                or (kind == "listing" and self._real(path) in filled)
                or (kind == "file" and touched and self._is_made(path))
            ) and (self._made or self._changed):
                yield kind, path, self._observer.observe(f"{kind}:{path}")
            elif kind != "empty" or self._observer.observe(f"empty:{path}"):
                yield kind, path, before

    def _observe(self, kind: str, path: str) -> None:
        if (kind, path) not in self._before:
            self._before[kind, path] = self._observer.observe(f"{kind}:{path}")

    def _is_touched(self, path: str) -> bool:
        return self._is_made(path) or (bool(self._changed) and self._real(path) in self._changed)

    def _is_made(self, path: str) -> bool:
        path = self._real(path) if self._made else ""
        while path and path not in self._made:
            path = path.rpartition("/")[0]
        return bool(path)

    def _real(self, path: str) -> str:
        folder, _, name = path.rpartition("/")
        if name == ".." or os.path.islink(path):
            return os.path.realpath(path)
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(folder or "/").rstrip("/")
        return f"{self._real_folders[folder]}/{name}"
