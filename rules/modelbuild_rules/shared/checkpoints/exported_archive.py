"""The state_dict in an archive of `torch.export.save`. Its program is neither read nor run."""

import json
from collections.abc import Callable, Collection
from typing import Any

from modelbuild_rules.shared.checkpoints.tensor import (
    DTYPES_BY_NAME,
    StoredTensor,
    Tree,
    Unreadable,
    damaged,
    extents,
    unsupported,
    view,
)

_WEIGHTS = "data/weights/"
_TABLE = "_weights_config.json"
#: By their numbers in torch.export's schema.
_DTYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"], 1))
_DTYPES |= {10: "complex64", 12: "bool", 13: "bfloat16", 28: "uint16", 34: "uint32", 35: "uint64"}
_DTYPES |= {29: "float8_e4m3fn", 30: "float8_e5m2"}


def is_exported(records: Collection[str]) -> bool:
    return "archive_format" in records


def tensors(sizes: dict[str, int], read: Callable[[str], memoryview]) -> Tree:
    """`sizes` has the length of each record."""
    tables = [name for name in sizes if name.startswith(_WEIGHTS) and name.endswith(_TABLE)]
    if len(tables) != 1:
        raise Unreadable(
            f"is a .pt2 archive with {len(tables)} tables of weights, and not one. "
            "Name it as the `model` of an `onnx` target, or save the state_dict."
        )

    def stored(entry: dict[str, Any]) -> StoredTensor:
        record, meta = _WEIGHTS + entry["path_name"], entry["tensor_meta"]
        if entry["use_pickle"] or meta["dtype"] not in _DTYPES:
            return unsupported("is not a plain tensor of a supported type. Convert it, or `drop` it.")
        if record not in sizes:
            raise damaged(f"its record {record} is missing")
        shape, strides, (offset,) = (
            extents([number["as_int"] for number in numbers])
            for numbers in (meta["sizes"], meta["strides"], [meta["storage_offset"]])
        )
        dtype = DTYPES_BY_NAME[_DTYPES[meta["dtype"]]]
        return view(lambda: read(record), sizes[record], dtype, shape, strides, offset)

    tree = Tree({key: stored(entry) for key, entry in json.loads(bytes(read(tables[0])))["config"].items()})
    tree.from_module = True
    return tree
