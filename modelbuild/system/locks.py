"""Named locks between threads and processes alike. The kernel releases them when the holder dies."""

import contextlib
import fcntl
import os
import struct
from collections.abc import Callable, Iterator

from blake3 import blake3


class Locks:
    """Each name is one byte of a single empty file, so there is nothing to clean up."""

    def __init__(self, path: str) -> None:
        self._path = path

    @contextlib.contextmanager
    def hold(
        self, name: str, *, shared: bool = False, waiting: Callable[[], None] | None = None
    ) -> Iterator[None]:
        """Waits for the lock; calls `waiting` first if somebody else has it."""
        file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            request = _request(name, fcntl.F_RDLCK if shared else fcntl.F_WRLCK)
            try:
                fcntl.fcntl(file, fcntl.F_OFD_SETLK, request)
            except BlockingIOError:
                if waiting:
                    waiting()
                fcntl.fcntl(file, fcntl.F_OFD_SETLKW, request)
            yield
        finally:
            os.close(file)

    def is_held(self, name: str) -> bool:
        with open(self._path, "ab") as file:
            answer = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _request(name, fcntl.F_WRLCK))
        return struct.unpack_from("h", answer)[0] != fcntl.F_UNLCK


def _request(name: str, kind: int) -> bytes:
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, int(blake3(name.encode()).hexdigest()[:15], 16), 1, 0)
