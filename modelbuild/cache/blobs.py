"""Files by the digest of their content.

A blob appears by rename and is hashed whenever it is used, so neither a crash nor a bad disk can
hand out wrong bytes, and nothing needs an fsync.
"""

import contextlib
import os
import stat
from collections.abc import Iterator

from modelbuild.cache import hashing
from modelbuild.core import digests
from modelbuild.core.plans import Digest
from modelbuild.system import atomic


class Blobs:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def path(self, digest: Digest) -> str:
        name = digests.hexadecimal(digest)
        return f"{self._folder}/{name[:2]}/{name}"

    def has(self, digest: Digest) -> bool:
        return os.path.isfile(self.path(digest))

    def intact(self, digest: Digest) -> bool:
        """Reads the blob, and removes it if it is damaged."""
        try:
            if digests.content(hashing.of_file(self.path(digest))) == digests.content(digest):
                return True
        except FileNotFoundError:
            return False
        atomic.discard(self.path(digest))
        return False

    def secure(self, digest: Digest) -> bool:
        """Like `intact`, and marks the blob as new so that `cache gc` spares it while this build runs."""
        with contextlib.suppress(OSError):
            os.utime(self.path(digest))
        return self.intact(digest)

    def copy_out(self, digest: Digest, destination: str) -> bool:
        """False if the blob is missing or damaged."""
        if hashing.copy_checked(self.path(digest), destination, digest):
            return True
        atomic.discard(self.path(digest))
        return False

    def take(self, path: str, spare: str) -> Digest:
        """Moves a file in. One that other names lead to is copied instead, by way of `spare`."""
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode) or status.st_nlink > 1:
            digest, path = hashing.of_file(path, spare), spare
        else:
            digest = hashing.of_file(path)
        os.chmod(path, 0o444)
        destination = self.path(digest)
        try:
            os.replace(path, destination)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(destination), exist_ok=True)
            os.replace(path, destination)
        return digest

    def put(self, data: bytes) -> Digest:
        digest = digests.of_bytes(data)
        if not self.intact(digest):
            atomic.write(self.path(digest), data)
        return digest

    def scan(self) -> Iterator[tuple[Digest, str, os.stat_result]]:
        """Every file in the store: its digest by name, its path and its status."""
        for folder, _, names in os.walk(self._folder):
            for name in names:
                try:
                    yield Digest(f"blake3:{name}"), f"{folder}/{name}", os.stat(f"{folder}/{name}")
                except FileNotFoundError:
                    continue
