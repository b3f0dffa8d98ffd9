"""Reads and writes safetensors files a block at a time, which the `safetensors` package does not offer."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors

from modelbuild_rules.shared.checkpoints.mapped import map_path
from modelbuild_rules.shared.checkpoints.tensor import (
    DTYPES,
    StoredTensor,
    Tree,
    Unreadable,
    damaged,
    extents,
    truncated,
    unsupported,
    view,
)

#: The format's own limit.
_MAX_HEADER = 100_000_000
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def read(path: Path) -> Tree:
    data = map_path(path)
    length = int.from_bytes(data[:8], "little")
    if length > _MAX_HEADER:
        raise damaged(f"it claims a header of {length:,} bytes")
    if 8 + length > len(data):
        raise truncated("it ends inside its header")
    header = json.loads(bytes(data[8 : 8 + length]), object_pairs_hook=_unique)
    notes = header.pop("__metadata__", None) or {}
    body = data[8 + length :]
    needed = max((entry["data_offsets"][1] for entry in header.values()), default=0)
    if needed > len(body):
        raise truncated(f"its tensors need {needed:,} bytes, and it holds {len(body):,}")
    try:
        # The reference reader checks that the offsets fit the shapes, and tile the file.
        safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise damaged(error) from None

    tree = Tree({name: _tensor(entry, body) for name, entry in header.items()})
    # safetensors.torch.save_model stores tied tensors once, and notes each name that it left out.
    tree.update(
        {
            name: tree[kept]
            for name, kept in notes.items()
            if "." in name and name not in tree and kept in tree
        }
    )
    tree.from_module = True
    return tree


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    table: dict[str, object] = {}
    for name, value in pairs:
        if name in table:
            raise Unreadable(f"has keys that collide: '{name}' is in its header twice.")
        table[name] = value
    return table


def _tensor(entry: dict, body: memoryview) -> StoredTensor:
    if entry["dtype"] not in DTYPES:
        return unsupported(
            f"has the type {entry['dtype']}, which is not supported. Convert it, or `drop` it."
        )
    content = body[slice(*entry["data_offsets"])]
    return view(lambda: content, len(content), DTYPES[entry["dtype"]], extents(entry["shape"]))


def write(tensors: Mapping[str, StoredTensor], path: Path) -> None:
    """The bytes depend on names, types, shapes and values alone."""
    # Widest types first, so that every tensor is aligned without padding.
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    header, end = {}, 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for block in tensors[name].blocks():
                file.write(block.view(np.uint8).data)
