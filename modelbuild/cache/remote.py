"""A shared cache on any fsspec store, laid out like the local one.

It only ever saves time. A file that is damaged or gone is a miss, and a store that fails is left alone for
the rest of the build. Either costs one warning.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from blake3 import blake3

from modelbuild.cache import entries, hashing, record_files, stores
from modelbuild.cache.blobs import Blobs
from modelbuild.cache.entries import CacheEntry
from modelbuild.core import digests
from modelbuild.core.plans import Digest, RemoteConfig, Result
from modelbuild.system import atomic

T = TypeVar("T")

_MAX_DOCUMENT_BYTES = 64 << 20
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|KEY|CREDENTIAL")


class _Corrupt(Exception):
    """The store answers, but with something wrong."""


class _Differs(Exception):
    """A local file is not what its digest says."""


def redacted(text: str, url: str = "") -> str:
    """`text` without the credentials of URLs in it, those of `url`, or secret variables' values."""
    secrets = [
        value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name) and len(value) > 5
    ]
    if credentials := re.search(r"://(.+)@", url):
        secrets += [credentials[1], *(word for word in credentials[1].split(":") if len(word) > 3)]
    for secret in secrets:
        text = text.replace(secret, "***")
    return re.sub(r"(://[^\s?]*)\?\S+", r"\1", re.sub(r"://\S+@", "://", text))


class Remote:
    def __init__(self, config: RemoteConfig, warn: Callable[[str], None]) -> None:
        self._config = config
        self._warn = warn
        self._mutex = threading.Lock()
        self._connecting = threading.Lock()
        self._connection: stores.Store | None = None
        #: The kinds of warning that have been given.
        self._said: set[str] = set()
        #: Once the store has served damage, what it holds is overwritten rather than trusted.
        self._trusted = True
        self._progress = threading.local()
        self.name = redacted(config["url"], config["url"])
        self.readable = True
        self.writable = config["writable"]

    @property
    def config(self) -> RemoteConfig | None:
        """How a worker reaches this cache, unless it has failed."""
        return {**self._config, "writable": self.writable} if self.readable else None

    def entry(self, key: str, acceptable: Callable[[Result], bool]) -> CacheEntry | None:
        def download() -> CacheEntry | None:
            entry = self._entry(key)
            if entry and not all(map(acceptable, entry["results"])):
                raise _Corrupt("an entry is not one that its step could have made")
            return entry

        return self._read(download)

    def fetch(self, digest: Digest, blobs: Blobs) -> bool:
        """Downloads a blob that an entry named."""

        def download() -> bool:
            store = self._store()
            with atomic.replacing(blobs.path(digest)) as temporary:
                try:
                    with store.reading(_blob_name(digest)) as source, open(temporary, "wb") as copy:
                        copy.writelines(self._chunks(source))
                except FileNotFoundError:
                    raise _Corrupt("a file that it lists is missing") from None
                if hashing.of_file(temporary) != digests.content(digest):
                    raise _Corrupt("a file does not match its digest")
                os.chmod(temporary, 0o444)
            return True

        return bool(self._read(download))

    def put(self, key: str, result: Result, blobs: Blobs) -> bool:
        """Uploads a result: the files first, so that an entry never names what is not there."""

        def upload() -> bool:
            if not all(self._put_file(digest, blobs.path(digest)) for digest in result["files"].values()):
                return False
            try:
                known = self._entry(key)
            except _Corrupt:
                known = None
            self._put_bytes(_entry_name(key), entries.seal(key, entries.with_result(known, result)))
            return True

        return bool(self._write(upload))

    def put_file(self, digest: Digest, path: str) -> bool:
        return bool(self._write(lambda: self._put_file(digest, path)))

    def record_names(self, prefix: str) -> list[str]:
        return self._read(lambda: self._record_names(prefix)) or []

    def get_record(self, name: str) -> bytes | None:
        def download() -> bytes | None:
            data = self._get_bytes(f"records/{name}")
            if data is not None and not record_files.is_record(name, data):
                raise _Corrupt("a record does not match its digest")
            return data

        return self._read(download)

    def put_record(self, name: str, data: bytes) -> None:
        self._write(lambda: self._put_bytes(f"records/{name}", data))

    def put_records(self, cache: str) -> None:
        """Uploads the local records that it lacks."""
        local = set(record_files.record_names(cache))
        there = self._write(lambda: self._record_names("")) if local else None
        for name in sorted(local.difference(there)) if there is not None else ():
            if data := record_files.read_record(cache, name):
                self.put_record(name, data)

    def _entry(self, key: str) -> CacheEntry | None:
        data = self._get_bytes(_entry_name(key))
        entry = data and entries.unseal(key, data)
        if data is not None and not entries.is_sound(entry):
            raise _Corrupt("an entry is damaged")
        return entry  # type: ignore[return-value]

    def _record_names(self, prefix: str) -> list[str] | None:
        try:
            found = self._store().names("records", prefix)
        except stores.ListingRefused:
            self._say("may not be listed, which sharing tuned schedules needs; grant s3:ListBucket")
            return None
        return [name for name in found if name.endswith(".json") and entries.is_file_name(name)]

    def _get_bytes(self, name: str) -> bytes | None:
        store = self._store()
        try:
            with store.reading(name) as file:
                return bytes(file.read(_MAX_DOCUMENT_BYTES))
        except FileNotFoundError:
            return None

    def _put_bytes(self, name: str, data: bytes) -> None:
        with self._store().writing(name) as file:
            file.write(data)

    def _put_file(self, digest: Digest, path: str) -> bool:
        """False if the store lacks it, and the file here is gone or has changed."""
        there = self._size(_blob_name(digest)) if self._trusted else None
        if not os.path.isfile(path):
            return there is not None
        if there == os.path.getsize(path):
            return True
        hasher = blake3()
        try:
            with open(path, "rb") as source, self._store().writing(_blob_name(digest)) as destination:
                for chunk in self._chunks(source):
                    hasher.update(chunk)
                    destination.write(chunk)
                if hasher.hexdigest() != digests.hexadecimal(digest):
                    raise _Differs
        except _Differs:
            return False
        return True

    def _size(self, name: str) -> int | None:
        store = self._store()
        try:
            return store.size(name)
        except FileNotFoundError:
            return None

    def _chunks(self, source: Any) -> Iterator[bytes]:
        while chunk := source.read(stores.CHUNK):
            yield chunk
            self._progress.last[0] = time.monotonic()

    def _store(self) -> stores.Store:
        with self._connecting:
            if self._connection is None:
                store = stores.connect(self._config, self._say)
                self._progress.last[0] = time.monotonic()
                store.check()
                self._connection = store
        return self._connection

    def _say(self, predicate: str, kind: str | None = None) -> None:
        with self._mutex:
            if (kind or predicate) not in self._said:
                self._said.add(kind or predicate)
                self._warn(f"the remote cache {self.name} {predicate}")

    def _read(self, operation: Callable[[], T]) -> T | None:
        return self._attempt(operation, writing=False) if self.readable else None

    def _write(self, operation: Callable[[], T]) -> T | None:
        return self._attempt(operation, writing=True) if self.writable else None

    def _attempt(self, operation: Callable[[], T], *, writing: bool) -> T | None:
        try:
            return self._bounded(operation)
        except _Corrupt as error:
            self._trusted = False
            self._say(f"is not whole ({error}); what it lacks is built locally", "damage")
        except Exception as error:  # Each store raises classes of its own.
            with self._mutex:
                self.readable &= writing and not isinstance(error, TimeoutError)
                self.writable = False
            reason = redacted(str(error) or type(error).__name__, self._config["url"])
            if isinstance(error, ImportError) and self.name.startswith("s3"):
                reason = "install modelbuild with the extra `s3`"
            outcome = "nothing more is uploaded" if writing else "building locally"
            self._say(f"failed ({reason}); {outcome}", "failure")
        return None

    def _bounded(self, operation: Callable[[], T]) -> T:
        """Abandons an operation that makes no progress, whatever time-outs its store's client has."""
        outcome: list[Any] = []
        last = [time.monotonic()]

        def work() -> None:
            self._progress.last = last
            try:
                outcome.extend((operation(), None))
            except Exception as error:
                outcome.extend((None, error))

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        while thread.is_alive():
            remaining = last[0] + self._config["timeout"] - time.monotonic()
            if remaining <= 0:
                raise TimeoutError(f"no answer in {self._config['timeout']:g} s")
            thread.join(remaining)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]


def _blob_name(digest: Digest) -> str:
    name = digests.hexadecimal(digest)
    return f"blobs/{name[:2]}/{name}"


def _entry_name(key: str) -> str:
    return f"actions/{key[:2]}/{key}"
