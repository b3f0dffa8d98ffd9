"""Writes .tar.gz and .zip files whose bytes depend only on the members' names and contents, and one date.

Python's `zlib` is whichever library the system has, and each compresses differently. So these compress with
a pinned zlib-ng, which its wheel holds. A step that calls them names "zlib-ng" among its tools.
"""

import shutil
import struct
import tarfile
import time
import zipfile
from collections.abc import Container, Mapping
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from zlib_ng import zlib_ng

_PIECE = 1 << 20
#: No name and no date, from an unknown system.
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
#: The dates that a zip can hold: 1980 to 2107.
_ZIP_EPOCHS = (315_532_800, 4_354_819_198)
_UNIX = 3


def write_tar_gz(archive: Path, files: Mapping[str, Path], programs: Container[str], epoch: int) -> None:
    """`files` are by their names in the archive, and `programs` are the names that are executable."""
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents} - {"."}
    with archive.open("wb") as raw:
        compressed = _Gzip(raw)
        with tarfile.open(fileobj=compressed, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as tar:  # type: ignore[call-overload]
            for name in sorted(folders | files.keys(), key=lambda name: name.split("/")):
                member = tarfile.TarInfo(name)
                member.mtime = epoch
                member.mode = 0o755 if name in folders or name in programs else 0o644
                if name in folders:
                    member.type = tarfile.DIRTYPE
                    tar.addfile(member)
                else:
                    member.size = files[name].stat().st_size
                    with files[name].open("rb") as file:
                        tar.addfile(member, file)
        compressed.finish()


def write_zip(archive: Path, files: Mapping[str, Path], programs: Container[str], epoch: int) -> None:
    """Like `write_tar_gz`, but members keep the order of `files`, since a wheel's metadata goes last."""
    date = time.gmtime(min(max(epoch, _ZIP_EPOCHS[0]), _ZIP_EPOCHS[1]))[:6]
    with zipfile.ZipFile(archive, "w") as zipped:
        for name, path in files.items():
            member = zipfile.ZipInfo(name, date)
            member.compress_type, member.create_system = zipfile.ZIP_DEFLATED, _UNIX
            member.external_attr = (0o100755 if name in programs else 0o100644) << 16
            member.file_size = path.stat().st_size  # This decides whether it needs Zip64.
            with path.open("rb") as source, zipped.open(member, "w") as destination:
                # zipfile has no public way to take another compressor.
                destination._compressor = _Deflate()  # type: ignore[attr-defined]
                shutil.copyfileobj(source, destination)


class _Deflate:
    """Feeds the compressor in pieces of one size, since where the input is cut can change its output."""

    def __init__(self) -> None:
        self._compressor = zlib_ng.compressobj(level=6, wbits=-zlib_ng.MAX_WBITS)
        self._waiting = bytearray()

    def compress(self, data: bytes) -> bytes:
        self._waiting += data
        output = []
        while len(self._waiting) >= _PIECE:
            output.append(self._compressor.compress(self._waiting[:_PIECE]))
            del self._waiting[:_PIECE]
        return b"".join(output)

    def flush(self) -> bytes:
        return self._compressor.compress(self._waiting) + self._compressor.flush()


class _Gzip:
    """As much of a file as `tarfile` writes to."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._deflate = _Deflate()
        self._crc = self._length = 0
        file.write(_GZIP_HEADER)

    def write(self, data: bytes) -> None:
        self._crc = zlib_ng.crc32(data, self._crc)
        self._length += len(data)
        self._file.write(self._deflate.compress(data))

    def tell(self) -> int:
        return self._length

    def finish(self) -> None:
        self._file.write(self._deflate.flush() + struct.pack("<II", self._crc, self._length % 2**32))
