"""Content digests of bytes and JSON values."""

import json
import re
from typing import Any

from blake3 import blake3

from modelbuild.core.plans import Digest

EXECUTABLE = "+x"
_FORM = re.compile(r"blake3:[0-9a-f]{64}(\+x)?")

quote = json.encoder.encode_basestring_ascii
# What `json.dumps` builds anew for each call, at a third of the cost of hashing a small manifest.
_encoder = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, json.JSONEncoder().default, quote, None, ":", ",", False, False, True
)


def encode(value: Any) -> str:
    """Compact JSON. It keeps the order of keys, because a rule may depend on the order of a table."""
    return "".join(_encoder(value, 0))


def hex_of(data: bytes) -> str:
    return blake3(data).hexdigest()


def of_bytes(data: bytes) -> Digest:
    return Digest(f"blake3:{hex_of(data)}")


def of_value(value: Any) -> str:
    return blake3("".join(_encoder(value, 0)).encode()).hexdigest()


def content(digest: Digest) -> str:
    """`blake3:<hex>`, without the mode."""
    return digest.removesuffix(EXECUTABLE)


def hexadecimal(digest: Digest) -> str:
    return content(digest).partition(":")[2]


def is_digest(value: object) -> bool:
    return isinstance(value, str) and _FORM.fullmatch(value) is not None
