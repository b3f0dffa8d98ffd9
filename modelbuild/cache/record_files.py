"""How records lie in a cache, local or remote: each is one file, named by its digest."""

import os
import re
from collections.abc import Iterator

from modelbuild.cache.layout import part
from modelbuild.core import digests

FORMAT = 1
_NAME = re.compile(r"[\w-]+/[0-9a-f]{32}/([0-9a-f]{64})\.json", re.ASCII)


def is_record(name: str, data: bytes) -> bool:
    """Whether `data` is what a file of this name, from the `records` folder, must hold."""
    match = _NAME.fullmatch(name)
    return match is not None and match[1] == digests.hex_of(data)


def folder_of(namespace: str, key: str) -> str:
    return f"{namespace}/{digests.hex_of(key.encode())[:32]}"


def stamps(cache: str, folder: str) -> set[str]:
    """A short name for each record in one key's folder."""
    try:
        return {name[:12] for name in os.listdir(part(cache, f"records/{folder}")) if name.endswith(".json")}
    except OSError:
        return set()


def record_names(cache: str, prefix: str = "") -> Iterator[str]:
    """The names of the records under a prefix of the `records` folder, in order."""
    top = part(cache, "records")
    for folder, folders, names in os.walk(os.path.join(top, prefix)):
        folders.sort()
        yield from (
            f"{os.path.relpath(folder, top)}/{name}" for name in sorted(names) if name.endswith(".json")
        )


def read_record(cache: str, name: str) -> bytes | None:
    """None if the record is gone or damaged."""
    try:
        with open(part(cache, f"records/{name}"), "rb") as file:
            data = file.read()
    except FileNotFoundError:
        return None
    return data if is_record(name, data) else None
