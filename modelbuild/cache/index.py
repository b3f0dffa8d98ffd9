"""The action index: JSON values by key, in diskcache. It can always be rebuilt, so damage resets it."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import diskcache

from modelbuild.cache.entries import seal, unseal
from modelbuild.core.errors import MachineError
from modelbuild.system import atomic
from modelbuild.system.locks import Locks

T = TypeVar("T")

# Raised by SQLite, or by diskcache when the rows that it trusts have been changed.
_DAMAGE = (sqlite3.DatabaseError, ValueError, TypeError, LookupError, AttributeError, MemoryError)


class RawDisk(diskcache.Disk):
    """diskcache unpickles whatever a row says is a pickle. This reads plain columns and nothing else."""

    def get(self, key: Any, raw: bool) -> Any:
        return key if raw else None

    def store(self, value: bytes, read: bool, key: Any = None) -> tuple[int, int, None, Any]:
        return 0, diskcache.core.MODE_RAW, None, sqlite3.Binary(value)

    def fetch(self, mode: int, filename: str, value: Any, read: bool) -> bytes | None:
        return value if mode == diskcache.core.MODE_RAW and isinstance(value, bytes) else None

    def remove(self, file_path: str) -> None:
        """No value is ever in a file, so a row that names one must not delete it."""


def _require_sound(path: str) -> None:
    """Keys out of order make SQLite lose entries without an error, so every build would repeat them."""
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as connection:
        if connection.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("it failed SQLite's integrity check")


class Index:
    def __init__(self, folder: str, locks: Locks, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._database = os.path.join(folder, diskcache.core.DBNAME)
        self._locks = locks
        self._warn = warn
        self._mutex = threading.Lock()
        self._cache: diskcache.Cache | None = None
        self._inode: int | None = None

    def get(self, key: str) -> Any:
        data = self._use(lambda cache: cache.get(key, retry=True))
        return unseal(key, data) if data else None

    def set(self, key: str, value: Any) -> None:
        self._use(lambda cache: cache.set(key, seal(key, value), retry=True))

    def delete(self, key: str) -> None:
        self._use(lambda cache: cache.delete(key, retry=True))

    def all_keys(self) -> list[str]:
        return self._use(lambda cache: [key for key in cache if isinstance(key, str)])

    def _use(self, operation: Callable[[diskcache.Cache], T], *, again: bool = True) -> T:
        with self._mutex:
            try:
                return operation(self._cache if self._cache is not None else self._open())
            except _DAMAGE as error:
                out_of_room = getattr(error, "sqlite_errorname", "").startswith(
                    ("SQLITE_FULL", "SQLITE_IOERR")
                )
                if out_of_room or not again:
                    raise MachineError(
                        f"cannot use the cache index in {self._folder}: {error}. "
                        "Check that the disk has free space and that you may write there."
                    ) from None
                self._reset(error)
        return self._use(operation, again=False)

    def _open(self) -> diskcache.Cache:
        # Opening writes the schema, and two processes that do so at once can each see the other's half.
        with self._locks.hold("index"):
            self._inode = self._current_inode()
            self._cache = diskcache.Cache(
                self._folder,
                disk=RawDisk,
                eviction_policy="none",
                statistics=0,
                cull_limit=0,
                sqlite_synchronous=0,
            )
            self._inode = self._current_inode()
        _require_sound(self._database)
        return self._cache

    def _current_inode(self) -> int | None:
        return os.stat(self._database).st_ino if os.path.exists(self._database) else None

    def _reset(self, error: Exception) -> None:
        self._cache = None
        with self._locks.hold("index"):
            if self._current_inode() != self._inode:
                return  # Another build has replaced it already.
            self._warn(f"the cache index was damaged ({error}); starting a new one. Stored records are kept.")
            for suffix in ("", "-wal", "-shm"):
                atomic.discard(self._database + suffix)
