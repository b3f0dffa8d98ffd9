"""Digests of files, read again only when a file may have changed."""

import os
import stat
import time
from collections.abc import Mapping
from typing import Any

from modelbuild.cache import hashing
from modelbuild.core.plans import Digest
from modelbuild.system.journal import Journal

# Timestamps advance once per kernel tick, at most 10 ms; some file systems keep only whole or even seconds.
_TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_020_000_000


def signature_of(status: os.stat_result) -> str:
    # No program can set ctime, so an edit that restores size and mtime still shows.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def signature(path: str) -> str | None:
    """A text that changes whenever the file does, provided that it was taken by `settled_digest`."""
    try:
        return signature_of(os.stat(path))
    except OSError:
        return None


def first_changed(signatures: Mapping[str, str]) -> str | None:
    return next((path for path, before in signatures.items() if signature(path) != before), None)


def _tick_ends(status: os.stat_result) -> int:
    return status.st_ctime_ns + (_TICK_NS if status.st_ctime_ns % 10**9 else _COARSE_TICK_NS)


def is_older(status: os.stat_result, moment_ns: int) -> bool:
    """Whether any edit from that moment on changes the file's signature."""
    return _tick_ends(status) <= moment_ns


def settled_digest(path: str) -> tuple[Digest, str, bool]:
    """The digest, the signature that goes with it, and whether that signature proves a later edit.

    An edit in the same clock tick as the previous one leaves every timestamp alone, so this waits
    for the tick to pass before it reads.
    """
    status = os.stat(path)
    remaining = _tick_ends(status) - time.time_ns()
    if 0 < remaining <= _TICK_NS:
        time.sleep(remaining / 1e9)
    return hashing.of_file(path), signature_of(status), remaining <= _TICK_NS


class FileDigests:
    """Paths are from the workspace root, or absolute."""

    def __init__(self, root: str, journal: Journal | None) -> None:
        self._prefix = os.path.join(root, "")
        self._journal = journal
        #: The signature that each file had when its digest was taken.
        self.signatures: dict[str, str] = {}

    def absolute(self, path: str) -> str:
        return path if path.startswith("/") else self._prefix + path

    def digest(self, path: str) -> Digest | None:
        """None unless the path leads to a regular file."""
        absolute = path if path[:1] == "/" else self._prefix + path
        try:
            status = os.stat(absolute)
        except (OSError, ValueError):
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        digest: Any
        known, _, digest = (self._journal.get(path) if self._journal else "").partition(" ")
        if known != signature_of(status):
            try:
                digest, known, settled = settled_digest(absolute)
            except FileNotFoundError:
                return None
            if settled and self._journal:
                self._journal.set(path, f"{known} {digest}")
        self.signatures[path] = known
        return digest

    def compact(self) -> None:
        if self._journal:
            self._journal.compact()

    def forget(self, path: str) -> None:
        if self._journal and self._journal.get(path):
            self._journal.set(path, "")
