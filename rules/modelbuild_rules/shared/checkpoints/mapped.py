"""Files as read-only memory. Their pages belong to the file, so the kernel can drop them at any time."""

import io
import mmap
import os
import resource
from pathlib import Path
from typing import IO

#: Linux allows a process no more mappings than this by default.
_MAX_MAPPINGS = 1 << 16


def map_path(path: Path) -> memoryview:
    with path.open("rb") as file:
        return map_file(file)


def map_file(file: IO[bytes]) -> memoryview:
    if not os.fstat(file.fileno()).st_size:
        return memoryview(b"")
    # Each mapping holds a descriptor, and a checkpoint can have more shards or records than the usual 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < min(hard, _MAX_MAPPINGS):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _MAX_MAPPINGS), hard))
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class MemoryStream(io.RawIOBase):
    """A stream over memory. Unlike `BytesIO`, it copies only what is read."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._position = 0

    def read(self, size: int = -1) -> bytes:
        piece = self._data[self._position : self._position + size if size >= 0 else None]
        self._position += len(piece)
        return bytes(piece)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
