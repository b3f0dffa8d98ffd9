"""The local cache and the remote one behind it, seen as one."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from modelbuild.cache import entries
from modelbuild.cache.local import Cache
from modelbuild.cache.snapshot import IndexSnapshot
from modelbuild.core.expansion import could_add
from modelbuild.core.plans import Digest, Result, StepPlan
from modelbuild.core.retry import Lost

if TYPE_CHECKING:
    from modelbuild.cache.entries import CacheEntry
    from modelbuild.cache.remote import Remote


class TieredCache:
    def __init__(
        self, cache: Cache, remote: "Remote | None", still_true: Callable[[Mapping[str, Any]], bool]
    ) -> None:
        """`still_true` says whether the observations behind a result hold now."""
        self.cache = cache
        self.remote = remote
        self._still_true = still_true
        #: Files are normally checked only when they are used. Once one is lost, each hit is checked first.
        self.careful = False
        #: Whether anything was offered to the remote cache.
        self.uploaded = False
        #: The files of the results that were added to the local cache.
        self.received: list[Digest] = []
        self._snapshot: IndexSnapshot | None = None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Makes `quick` quicker, on this thread."""
        with contextlib.closing(self.cache.snapshot()) as self._snapshot:
            yield
        self._snapshot = None

    def quick(self, key: str) -> Result | None:
        """A local result, unless anything slow has to happen before it counts."""
        entry = self.cache.entry(key, self._snapshot)
        if entry is None or self.careful or (self.remote and self._unshared(entry)):
            return None
        return self._valid(entry)

    def find(self, key: str, step: StepPlan) -> Result | None:
        entry = self.cache.entry(key)
        if entry and (result := self._valid(entry)):
            return result
        entry = self.remote.entry(key, lambda result: could_add(step, result)) if self.remote else None
        if entry and (result := self._valid(entry)):
            self.keep(key, result, shared=True)
            return result
        return None

    def keep(self, key: str, result: Result, *, shared: bool = False) -> None:
        entry = entries.with_result(self.cache.entry(key), result)
        entry["stored"] = round(time.time(), 3)
        if shared and self.remote and len(entry["results"]) == 1:
            entry["shared"] = [self.remote.name]
        self.cache.index.set(key, entry)
        self.received += result["files"].values()

    def share(self, key: str) -> None:
        """Uploads a key's results, unless the remote cache is known to have them."""
        entry = self.cache.entry(key) if self.remote else None
        if self.remote and entry and self._unshared(entry):
            self.uploaded = True
            # A list, so that a result whose files were evicted does not hold back a newer one.
            if [self.remote.put(key, result, self.cache.blobs) for result in entry["results"][::-1]][-1]:
                self.cache.index.set(key, {**entry, "shared": [*entry.get("shared", ()), self.remote.name]})

    def fetch(self, wanted: Iterable[Digest]) -> None:
        """Downloads what is not here yet."""
        for digest in wanted:
            if not self.cache.blobs.has(digest) and not self._download(digest):
                raise Lost(digest)

    def _download(self, digest: Digest) -> bool:
        if not self.remote:
            return False
        with self.cache.locks.hold(f"download {digest}"):
            return self.cache.blobs.has(digest) or self.remote.fetch(digest, self.cache.blobs)

    def _unshared(self, entry: "CacheEntry") -> bool:
        return bool(self.remote and self.remote.writable and self.remote.name not in entry.get("shared", ()))

    def _valid(self, entry: "CacheEntry") -> Result | None:
        for result in entry["results"]:
            if "discovered" in result and not self._still_true(result["discovered"]):
                continue
            if not self.careful or all(
                self.cache.blobs.secure(digest) or self._download(digest)
                for digest in result["files"].values()
            ):
                return result
        return None
