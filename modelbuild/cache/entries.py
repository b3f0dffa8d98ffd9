"""The stored form of an action's results, the same in the local index and in a remote cache."""

import json
from typing import Any, NotRequired, TypedDict

from blake3 import blake3

from modelbuild.core import digests
from modelbuild.core.plans import Result

FORMAT = 1
#: Results kept per key. They differ in what the user's Python was seen to read.
MAX_RESULTS = 32

#: Where the JSON starts, after the checksum and a newline.
_BODY = 65
_decode = json.JSONDecoder().raw_decode
_FIELDS = {
    "files": dict,
    "discovered": dict,
    "metrics": dict,
    "measurements": dict,
    "counts": dict,
    "warnings": list,
    "origins": dict,
    "expansion": list,
    "pinned": str,
    "seconds": float,
}


class CacheEntry(TypedDict):
    format: int
    #: Newest first.
    results: list[Result]
    #: When the local cache received the newest.
    stored: NotRequired[float]
    #: The remote caches that are known to hold these results.
    shared: NotRequired[list[str]]


def seal(key: str, value: Any) -> bytes:
    """JSON behind a checksum that also covers the key, so that damage never passes for another value."""
    body = digests.encode(value).encode()
    return digests.hex_of(key.encode() + body).encode() + b"\n" + body


def unseal(key: str, data: bytes) -> Any:
    """The value, or None if the data is damaged."""
    checksum = blake3(key.encode() + data[_BODY:]).hexdigest()
    try:
        return _decode(data.decode(), _BODY)[0] if data.startswith(checksum.encode()) else None
    except (ValueError, RecursionError):
        return None


def with_result(entry: CacheEntry | None, result: Result) -> CacheEntry:
    others = [
        r for r in (entry["results"] if entry else []) if r.get("discovered") != result.get("discovered")
    ]
    return {"format": FORMAT, "results": [result, *others][:MAX_RESULTS]}


def is_file_name(name: object) -> bool:
    """Whether a name in a tree stays inside the tree's folder."""
    return isinstance(name, str) and "\0" not in name and {"", ".", ".."}.isdisjoint(name.split("/"))


def is_sound(entry: Any) -> bool:
    """Whether an entry that somebody else wrote has the right shape."""
    if (
        not isinstance(entry, dict)
        or entry.get("format") != FORMAT
        or not isinstance(entry.get("results"), list)
    ):
        return False
    return all(_is_result(result) for result in entry["results"])


def _is_result(result: Any) -> bool:
    return (
        isinstance(result, dict)
        and all(isinstance(value, _FIELDS.get(name, object)) for name, value in result.items())
        and "files" in result
        and all(is_file_name(name) and digests.is_digest(digest) for name, digest in result["files"].items())
    )
