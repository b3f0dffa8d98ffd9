"""Checkpoints that are a run of pickles: `torch.save` before its zip format, and plain `pickle.dump`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from modelbuild_rules.shared.checkpoints.inert import Inert, Persistent, unpickle
from modelbuild_rules.shared.checkpoints.objects import Finder
from modelbuild_rules.shared.checkpoints.rebuild import Storage, storage_dtype
from modelbuild_rules.shared.checkpoints.tensor import (
    DTYPES_BY_NAME,
    StoredTensor,
    Tree,
    damaged,
    extents,
    truncated,
)

_MAGIC = 0x1950A86A20F9469CFC6C


def tensors(data: memoryview) -> Tree | StoredTensor | None:
    first = unpickle(data)
    if first.value != _MAGIC:
        return Finder(_embedded_storage).find(first.value)
    value, storages = _load(first.rest)
    return Finder(storages).find(value)


def _load(data: memoryview) -> tuple[Any, Callable[[Persistent], Storage]]:
    """Reads what follows the magic number: version, system, object, storage keys, then the storages."""
    main = unpickle(unpickle(unpickle(data).rest).rest)
    keys = unpickle(main.rest)
    dtypes = {reference.fields[2]: storage_dtype(reference.fields[1]) for reference in main.references}
    contents, rest = {}, keys.rest
    for key in keys.value:
        size = int.from_bytes(rest[:8], "little") * _width(dtypes[key])
        if 8 + size > len(rest):
            raise truncated(f"a storage needs {8 + size:,} bytes, and {len(rest):,} are left")
        contents[key], rest = rest[8 : 8 + size], rest[8 + size :]

    def storage(reference: Persistent) -> Storage:
        _, _, key, _, _, part = reference.fields
        content = contents[key]
        if part is not None:
            start, length = (count * _width(dtypes[key]) for count in extents(part[1:]))
            content = content[start : start + length]
        return Storage(dtypes[key], len(content), lambda: content)

    return main.value, storage


def _width(dtype: str) -> int:
    if dtype not in (*DTYPES_BY_NAME, "complex128"):
        raise damaged(f"a storage has the unknown type '{dtype}'")
    return np.dtype(dtype).itemsize


def _embedded_storage(call: Inert) -> Storage:
    """Outside `torch.save`, a storage pickles as `_load_from_bytes` of a whole legacy file."""
    (saved,) = call.args
    if isinstance(saved, Inert):  # Protocol 2 spells bytes as `_codecs.encode(text, "latin1")`.
        saved = saved.args[0].encode("latin1")
    reference, storages = _load(unpickle(memoryview(saved)).rest)
    return storages(reference)
