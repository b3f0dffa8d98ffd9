"""Records: results too costly to lose, such as measurements, kept apart from the evictable cache.

Each is one immutable file named by its digest. So writers need no lock, two stores merge by copying,
and no index can lose them.
"""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from modelbuild.cache.layout import part
from modelbuild.cache.record_files import FORMAT, folder_of, read_record, record_names
from modelbuild.core import digests
from modelbuild.system import atomic

if TYPE_CHECKING:
    from modelbuild.cache.remote import Remote


class Records:
    """A grow-only set of JSON documents under each key."""

    def __init__(self, cache: str, namespace: str, remote: "Remote | None") -> None:
        if not re.fullmatch(r"[\w-]+", namespace, re.ASCII):
            raise ValueError(f"a namespace is letters, digits, _ and -, not {namespace!r}")
        self._cache = cache
        self._namespace = namespace
        self._remote = remote

    def add(self, key: str, document: Any) -> None:
        """The document is on disk when this returns. Adding it again changes nothing."""
        data = json.dumps({"format": FORMAT, "key": key, "document": document}, sort_keys=True).encode()
        name = f"{folder_of(self._namespace, key)}/{digests.hex_of(data)}.json"
        atomic.write(part(self._cache, f"records/{name}"), data, durable=True)
        if self._remote:
            self._remote.put_record(name, data)

    def read(self, key: str) -> list[Any]:
        """The documents under a key, in an order that depends only on their content."""
        return [record["document"] for record in self._load(folder_of(self._namespace, key))]

    def keys(self) -> list[str]:
        return sorted({record["key"] for record in self._load(self._namespace)})

    def remove(self, key: str) -> None:
        """Removes a key's documents from this machine, never from a remote cache."""
        atomic.discard_tree(part(self._cache, f"records/{folder_of(self._namespace, key)}"))

    def _load(self, prefix: str) -> Iterator[dict[str, Any]]:
        if self._remote:
            for name in self._remote.record_names(prefix):
                if read_record(self._cache, name) is None and (data := self._remote.get_record(name)):
                    atomic.write(part(self._cache, f"records/{name}"), data)
        for name in record_names(self._cache, prefix):
            if (data := read_record(self._cache, name)) and (record := json.loads(data))["format"] == FORMAT:
                yield record
