"""Ways for a traced Python to name a file without stopping, since each stop takes 0.1 to 0.5 ms.

Importing torch names installed files 40,000 times, and those say nothing. A small file of the user's is
hashed here instead of by the tracer, which hears of it when the step ends.
"""

import contextlib
import functools
import io
import os
import posix
import stat
import time
from collections.abc import Callable
from typing import Any

from modelbuild.cache import hashing
from modelbuild.inputs.discovery.zones import Zones
from modelbuild.inputs.files import is_older, signature_of
from modelbuild.system.syscalls import UNWATCHED, Operation

#: Beside hashing a larger file, a stop is nothing, and the tracer may have hashed it already.
_MAX_BYTES = 4 << 20
_READING = ("r", "rb", "rt")
_open = io.open


class Shortcuts:
    def __init__(self, zones: Zones) -> None:
        self._zones = zones
        self._process = os.getpid()
        self._began = time.time_ns()
        self._packages: set[str] = set()
        #: By base and path: the operation, and the digest and the signature that the file had.
        self._taken: dict[tuple[str, str], tuple[Operation, str, str]] = {}

    def taken(self) -> list[tuple[str, ...]]:
        return [(*name, *facts) for name, facts in list(self._taken.items())]

    def status(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Stands for `stat` or `lstat`."""

        def status(path: Any, *, dir_fd: int | None = None, **options: Any) -> Any:
            name = os.fspath(path) if isinstance(path, os.PathLike) else path
            if dir_fd is None and self._zones.status_says_nothing(name):
                dir_fd = UNWATCHED
            elif dir_fd is None and (absolute := self._take("stat", name)):
                path, dir_fd = absolute, UNWATCHED
            return function(path, dir_fd=dir_fd, **options)

        return status

    def open(self, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        name = os.fspath(file) if isinstance(file, os.PathLike) else file
        plain = mode in _READING and len(args) < 5 and "opener" not in options
        if plain and (absolute := self._covered(name) or self._take("read", name)):
            options["opener"] = lambda _, flags: posix.open(absolute, flags, dir_fd=UNWATCHED)
        return _open(file, mode, *args, **options)

    def code(self, path: str) -> bytes:
        """A module's file."""
        unseen = self._covered(path)
        with _open(os.open(path, os.O_RDONLY, dir_fd=UNWATCHED), "rb") if unseen else io.open_code(path) as f:
            return f.read()

    def _covered(self, path: Any) -> str | None:
        """The path, if reading it says nothing new. A package's first file is seen, and stands for all."""
        if not self._zones.status_says_nothing(path) or path in self._zones.landmarks:
            return None
        zone, name = self._zones.of(path)
        if zone != "site" or (top := name.partition("/")[0]) in self._packages:
            return path
        if os.path.exists(path):
            self._packages.add(top)
        return None

    def _take(self, operation: Operation, path: object) -> str | None:
        """The absolute path, if the tracer need not be stopped for it.

        Only a file that is older than the step will do. That one cannot be the step's own work, so it does
        not matter in which order the tracer hears of it.
        """
        if not isinstance(path, str) or ".." in path or os.getpid() != self._process:
            return None
        with contextlib.suppress(OSError, ValueError):
            base = "" if path.startswith("/") else os.getcwd()
            absolute = os.path.join(base, path)
            if not self._zones.is_users(os.path.normpath(absolute)):
                return None
            status = posix.stat(absolute, dir_fd=UNWATCHED)
            small = stat.S_ISREG(status.st_mode) and 0 < status.st_size <= _MAX_BYTES
            if not small or not is_older(status, self._began):
                return None
            if (base, path) not in self._taken:
                digest = hashing.of_file(posix.open(absolute, os.O_RDONLY, dir_fd=UNWATCHED))
                self._taken[base, path] = operation, digest, signature_of(status)
            elif operation == "read":
                self._taken[base, path] = operation, *self._taken[base, path][1:]
            return absolute if self._taken[base, path][2] == signature_of(status) else None
        return None


class Builtin:
    """Stands for a built-in function, which a class does not bind and which is pickled by its name."""

    def __init__(self, function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._name, self._replacement = function.__name__, replacement

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._replacement(*args, **options)

    def __reduce__(self) -> str:
        return self._name
