"""Measures, checks and shrinks a cache. Nothing here ever evicts a record."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from modelbuild.cache.entries import CacheEntry
from modelbuild.cache.layout import part
from modelbuild.cache.local import Cache
from modelbuild.cache.record_files import read_record, record_names
from modelbuild.core import digests
from modelbuild.core.plans import Digest
from modelbuild.core.sizes import show_size
from modelbuild.system import atomic

_GROWTH = "growth"
#: File times lag the clock, by whole seconds on some file systems.
_CLOCK_SLACK = 2.0


class Stats(NamedTuple):
    results: int
    files: int
    bytes: int
    records: int
    record_bytes: int


class Damage(NamedTuple):
    files: int
    results: int
    records: int


def stats(cache: Cache) -> Stats:
    sizes = [status.st_size for _, _, status in cache.blobs.scan()]
    records = [_size(part(cache.folder, f"records/{name}")) for name in record_names(cache.folder)]
    logs = sum(status.st_size for _, status in _listing(cache, "logs"))
    results = sum(len(entry["results"]) for _, entry in _entries(cache) if entry)
    return Stats(results, len(sizes), sum(sizes) + logs, len(records), sum(records))


def verify(cache: Cache) -> Damage:
    """Reads everything, and removes what is damaged so that the next build makes it again."""
    files = sum(
        not cache.blobs.intact(digest) for digest, _, _ in cache.blobs.scan() if digests.is_digest(digest)
    )
    results = 0
    for key, entry in _entries(cache):
        # A result from a remote cache comes without the files that nobody has asked for yet.
        if entry is None or not ("shared" in entry or all(map(cache.blobs.has, _blobs_of(entry)))):
            cache.index.delete(key)
            results += 1
    records = [name for name in record_names(cache.folder) if read_record(cache.folder, name) is None]
    for name in records:
        # Set aside rather than deleted: a person may still be able to repair it.
        os.replace(path := part(cache.folder, f"records/{name}"), f"{path}.damaged")
    return Damage(files, results, len(records))


def collect(
    cache: Cache, max_bytes: int, max_age: float | None = None, spare_since: float | None = None
) -> tuple[int, int]:
    """Evicts the least recently used results; gives how many, and the bytes freed.

    What a running build has stored is spared. One that loses an older result makes it again.
    """
    with cache.locks.hold("gc"):
        now = time.time()
        began = [*cache.running_builds(), *([spare_since] if spare_since else [])]
        recent = min(began) - _CLOCK_SLACK if began else now
        blobs = {digest: (path, status) for digest, path, status in cache.blobs.scan()}
        entries = dict(_entries(cache))
        used = _last_uses(cache, entries)
        users = Counter(digest for entry in entries.values() for digest in _blobs_of(entry))
        logs = {
            os.path.basename(path).removesuffix(".log"): status for path, status in _listing(cache, "logs")
        }
        total = sum(blobs[d][1].st_size for d in users if d in blobs) + sum(
            logs[k].st_size for k in entries if k in logs
        )

        evicted = 0
        for key in sorted(entries, key=used.__getitem__):
            expired = max_age is not None and used[key] <= now - max_age
            if used[key] >= recent or not (expired or total > max_bytes or not max_bytes):
                break
            cache.index.delete(key)
            evicted += 1
            total -= logs[key].st_size if key in logs else 0
            for digest in _blobs_of(entries.pop(key)):
                users[digest] -= 1
                if not users[digest] and digest in blobs:
                    total -= blobs[digest][1].st_size

        unused = [path for digest, (path, _) in blobs.items() if not users[digest]]
        unused += [cache.log(key) for key in logs if key not in entries]
        oldest = min((used[key] for key in entries), default=recent)
        unused += [path for path, status in _listing(cache, "uses") if status.st_mtime < oldest]
        cache.index.delete(_GROWTH)
        return evicted, sum(_remove_if_older(path, recent) for path in unused)


def enforce_limit(
    cache: Cache, limit: int, received: Iterable[Digest], began: float | None, note: Callable[[str], None]
) -> None:
    """Collects whenever the cache has grown by a twentieth of its limit, so most builds never scan it."""
    growth = (cache.index.get(_GROWTH) or 0) + sum(_size(cache.blobs.path(digest)) for digest in received)
    if growth < limit / 20:
        cache.index.set(_GROWTH, growth)
        return
    evicted, freed = collect(cache, limit, spare_since=began)
    if evicted:
        note(f"evicted {evicted} old results ({show_size(freed)}) to keep the cache under {show_size(limit)}")


def _entries(cache: Cache) -> Iterator[tuple[str, CacheEntry | None]]:
    return ((key, cache.entry(key)) for key in cache.index.all_keys() if key != _GROWTH)


def _blobs_of(entry: CacheEntry | None) -> set[Digest]:
    results = entry["results"] if entry else []
    return {Digest(digests.content(digest)) for result in results for digest in result["files"].values()}


def _last_uses(cache: Cache, entries: dict[str, CacheEntry | None]) -> dict[str, float]:
    used = {key: entry.get("stored", 0.0) if entry else 0.0 for key, entry in entries.items()}
    for path, status in _listing(cache, "uses"):
        with contextlib.suppress(FileNotFoundError), open(path, errors="replace") as file:
            for key in used.keys() & file.read().split():
                used[key] = max(used[key], status.st_mtime)
    return used


def _listing(cache: Cache, name: str) -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(FileNotFoundError), os.scandir(part(cache.folder, name)) as listing:
        for entry in listing:
            with contextlib.suppress(FileNotFoundError):
                yield entry.path, entry.stat()


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


def _remove_if_older(path: str, moment: float) -> int:
    """Looks again at the last instant, since a build may have stored the same content meanwhile."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return 0
    if status.st_ctime >= moment:
        return 0
    atomic.discard(path)
    return status.st_size
