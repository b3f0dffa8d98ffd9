"""A table of strings in an append-only file: one read loads it, and a crash loses at most one entry.

A workspace's own state is kept this way because a build with nothing to do needs all of it, and a
query for each entry would cost more than the rest of that build.

After the header, each line is a checksum, then keys and values in turn, all parted by tabs. A line that
is torn or damaged is passed over, so the table never gives a value that was not put there.
"""

import contextlib
import json
import os
import threading
import zlib
from collections.abc import Iterable, Iterator

_HEADER = b"modelbuild journal 1"
#: The entries that `compact` puts on a line. Fewer lines load faster, and damage loses a whole line.
_PER_LINE = 32
#: How many lines a journal may waste however small it is.
_SLACK = 500


def _escape(key: str) -> str:
    return key if key.isprintable() and not key.startswith('"') else json.dumps(key)


def _checksum(body: bytes) -> bytes:
    return b"%08x" % zlib.crc32(body)


def _line(entries: Iterable[tuple[str, str]]) -> bytes:
    body = "\t".join(f"{key}\t{value}" for key, value in entries).encode()
    # The newline leads, to part this line from a torn one.
    return b"\n%s\t%s" % (_checksum(body), body)


class Journal:
    """Values hold no tab or newline. An empty value deletes its key."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file: int | None = None
        self._lock = threading.Lock()
        self._values: dict[str, str] = {}
        lines = []
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            lines = file.read().split(b"\n")
        self._valid = lines[:1] == [_HEADER]
        self._lines = len(lines)
        for line in lines[1:] if self._valid else ():
            checksum, _, body = line.partition(b"\t")
            if checksum == _checksum(body):
                fields = iter(body.decode().split("\t"))
                self._values.update(zip(fields, fields, strict=False))

    def get(self, key: str) -> str:
        return (key[:1] != '"' and self._values.get(key)) or self._values.get(_escape(key), "")

    def __iter__(self) -> Iterator[str]:
        for key, value in list(self._values.items()):
            if value:
                yield json.loads(key) if key.startswith('"') else key

    def set(self, key: str, value: str) -> None:
        key = _escape(key)
        with self._lock:
            if self._file is None:
                fresh = 0 if self._valid else os.O_TRUNC
                self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | fresh, 0o666)
                if fresh:
                    os.write(self._file, _HEADER)
                    self._valid = True
            os.write(self._file, _line([(key, value)]))
            self._values[key] = value
            self._lines += 1

    def compact(self) -> None:
        """Rewrites a file that has twice the lines it needs. The caller holds the workspace's lock."""
        with self._lock:
            if self._lines < 2 * len(self._values) // _PER_LINE + _SLACK:
                return
            entries = [(key, value) for key, value in self._values.items() if value]
            lines = [_line(entries[start : start + _PER_LINE]) for start in range(0, len(entries), _PER_LINE)]
            with open(f"{self._path}.new", "wb") as file:
                file.writelines([_HEADER, *lines])
            os.replace(f"{self._path}.new", self._path)
            self._values, self._lines, self._valid = dict(entries), len(lines), True
            if self._file is not None:
                os.close(self._file)
                self._file = None
