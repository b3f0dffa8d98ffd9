"""Reads the action index quickly, for builds that find most of their results there.

Going through diskcache costs an import, a write on opening, and a transaction for each key. This reads
its table in one transaction, and all at once when a build uses much of it. Whatever it fails to find
is looked up again in the index itself.
"""

import contextlib
import os
import sqlite3
from typing import Any

from modelbuild.cache.entries import unseal

_ALL = "SELECT key, value FROM Cache WHERE raw = 1 AND mode = 1 AND typeof(value) = 'blob'"
_ONE = f"{_ALL} AND key = ?"
#: A build that has asked for one row in this many is likely to ask for many more.
_READ_AHEAD = 32
# SQLite quotes a damaged schema in its message, which Python may then fail to decode.
_DAMAGE = (sqlite3.Error, ValueError, MemoryError)


class IndexSnapshot:
    """For one thread."""

    def __init__(self, folder: str) -> None:
        self._connection: sqlite3.Connection | None = None
        self._rows: dict[str, bytes] = {}
        self._until_read_ahead = 0
        if os.path.exists(path := f"{folder}/cache.db"):
            with contextlib.suppress(*_DAMAGE):
                self._connection = sqlite3.connect(path, timeout=1, isolation_level=None)
                self._connection.executescript("PRAGMA mmap_size = 268435456; BEGIN")
                (count,) = self._connection.execute("SELECT max(rowid) FROM Cache").fetchone()
                self._until_read_ahead = (count or 0) // _READ_AHEAD

    def get(self, key: str) -> Any:
        if data := self._rows.pop(key, None):
            return unseal(key, data)
        if self._connection is None:
            return None
        try:
            if row := self._connection.execute(_ONE, (key,)).fetchone():
                self._until_read_ahead -= 1
                if not self._until_read_ahead:
                    self._rows = dict(self._connection.execute(_ALL))
                return unseal(key, row[1])
            # Something will be written now, and an open transaction would make the log of writes pile up.
            self._connection.commit()
        except _DAMAGE:
            self.close()
        return None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
