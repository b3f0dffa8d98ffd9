"""A cache folder and its parts."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from modelbuild.cache.blobs import Blobs
from modelbuild.cache.entries import FORMAT, CacheEntry
from modelbuild.cache.layout import part
from modelbuild.cache.snapshot import IndexSnapshot
from modelbuild.core import digests
from modelbuild.system import atomic
from modelbuild.system.locks import Locks
from modelbuild.system.mounts import network_file_system

if TYPE_CHECKING:
    from modelbuild.cache.index import Index


def hazard(folder: str, existing: str | None = None) -> tuple[str, str] | None:
    """Why a folder is unsafe for a cache, and what to do. It may be yet to be made, under `existing`."""
    if kind := network_file_system(existing or folder):
        return (
            f"the cache {folder} is on a network file system ({kind}), where its index and locks are unsafe",
            "point MODELBUILD_CACHE_DIR at a local disk, and MODELBUILD_REMOTE_CACHE at this folder",
        )
    return None


class Cache:
    def __init__(self, folder: str, warn: Callable[[str], None]) -> None:
        self.folder = folder
        for name in ("logs", "scratch"):
            os.makedirs(part(folder, name), exist_ok=True)
        if unsafe := hazard(folder):
            warn("; ".join(unsafe))
        self.locks = Locks(part(folder, "locks"))
        self.blobs = Blobs(part(folder, "blobs"))
        self._warn = warn

    @cached_property
    def index(self) -> "Index":
        from modelbuild.cache.index import Index

        return Index(part(self.folder, "index"), self.locks, self._warn)

    def snapshot(self) -> IndexSnapshot:
        return IndexSnapshot(part(self.folder, "index"))

    def entry(self, key: str, snapshot: IndexSnapshot | None = None) -> CacheEntry | None:
        entry = (snapshot or self.index).get(key)
        return entry if isinstance(entry, dict) and entry.get("format") == FORMAT else None  # type: ignore[return-value]

    def log(self, key: str) -> str:
        """The log of the latest run of this action."""
        return part(self.folder, f"logs/{key}.log")

    def note_use(self, keys: Iterable[str]) -> None:
        """Dates the use of a build's actions by one file, since a write for each would slow every no-op."""
        data = "\n".join(keys).encode()
        path = part(self.folder, f"uses/{digests.hex_of(data)}")
        try:
            os.utime(path)
        except FileNotFoundError:
            atomic.write(path, data)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[str]:
        """A folder for one build. It also tells `cache gc` that a build is running, and since when."""
        self.running_builds()
        name = os.urandom(6).hex()
        folder = part(self.folder, f"scratch/{name}")
        with self.locks.hold(f"scratch {name}"):
            atomic.write(f"{folder}/started", b"")
            try:
                yield folder
            finally:
                atomic.discard_tree(folder)

    def running_builds(self) -> list[float]:
        """When each running build began. Removes the scratch folders of builds that were killed."""
        began = []
        for name in os.listdir(part(self.folder, "scratch")):
            folder = part(self.folder, f"scratch/{name}")
            if self.locks.is_held(f"scratch {name}"):
                with contextlib.suppress(FileNotFoundError):
                    began.append(os.path.getmtime(f"{folder}/started"))
            else:
                atomic.discard_tree(folder)
        return began
