"""Hashes files, and copies them under the check of a digest."""

import os
import stat
from contextlib import nullcontext

from blake3 import blake3

from modelbuild.core.digests import EXECUTABLE, content
from modelbuild.core.plans import Digest

_CHUNK = 1 << 20


def of_file(path: str | int, copy_to: str | None = None) -> Digest:
    """Hashes a file, and in the same pass writes the very bytes that were hashed to `copy_to`.

    A descriptor is closed.
    """
    hasher = blake3()
    with open(path, "rb", buffering=0) as source, open(copy_to, "wb") if copy_to else nullcontext() as copy:
        status = os.fstat(source.fileno())
        while chunk := source.read(min(status.st_size + 4096, _CHUNK)):
            hasher.update(chunk)
            if copy:
                copy.write(chunk)
    executable = status.st_mode & stat.S_IXUSR
    return Digest(f"blake3:{hasher.hexdigest()}{EXECUTABLE if executable else ''}")


def copy_checked(source: str, destination: str, digest: Digest) -> bool:
    """Copies a file and gives it the digest's mode. False, with nothing left, if the content differs."""
    if not os.path.isfile(source):
        return False
    if content(of_file(source, destination)) != content(digest):
        os.unlink(destination)
        return False
    if digest.endswith(EXECUTABLE):
        mode = os.stat(destination).st_mode
        os.chmod(destination, mode | (mode & 0o444) >> 2)
    return True
