"""`torch.distributed.checkpoint` folders: a pickled index of chunks, each a small `torch.save` archive."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelbuild_rules.shared.checkpoints.inert import origin, unpickle
from modelbuild_rules.shared.checkpoints.rebuild import sizes
from modelbuild_rules.shared.checkpoints.tensor import (
    DTYPES_BY_NAME,
    Index,
    StoredTensor,
    Tree,
    Unreadable,
    damaged,
    extents,
    unsupported,
)

#: Reads the tensor that is saved in a shard, given the shard's name, an offset and a length.
ChunkReader = Callable[[str, int, int], StoredTensor]


@dataclass(frozen=True)
class _Chunk:
    start: tuple[int, ...]
    shape: tuple[int, ...]
    tensor: StoredTensor

    @functools.cached_property
    def box(self) -> Index:
        return tuple(slice(at, at + extent) for at, extent in zip(self.start, self.shape, strict=True))


class Metadata:
    def __init__(self, data: memoryview) -> None:
        self._fields = unpickle(data).value.state
        self._places: dict[str, dict[tuple[int, ...], tuple[str, int, int]]] = defaultdict(dict)
        #: The files that it refers to.
        self.shards: set[str] = set()
        for index, info in self._fields["storage_data"].items():
            if info.state.get("transform_descriptors"):
                raise Unreadable("describes compressed or encrypted shards. Save it without extensions.")
            shard = info.state["relative_path"]
            offset, length = extents([info.state["offset"], info.state["length"]])
            self.shards.add(shard)
            self._places[index.state["fqn"]][sizes(index.state.get("offset") or ())] = shard, offset, length

    def tensors(self, read: ChunkReader) -> Tree:
        root = Tree()
        paths = self._fields.get("planner_data") or {}
        for name, entry in self._fields["state_dict_metadata"].items():
            if not origin(entry).endswith(".TensorStorageMetadata"):
                continue
            *parents, leaf = map(str, paths.get(name, [name]))
            tree: Any = root
            for parent in parents:
                tree = tree.setdefault(parent, Tree())
            tree[leaf] = self._tensor(name, entry.state, read)
        return root

    def _tensor(self, name: str, entry: dict[str, Any], read: ChunkReader) -> StoredTensor:
        properties = entry["properties"].state
        kind = origin(properties["dtype"] if isinstance(properties, dict) else properties[0])
        if (dtype := DTYPES_BY_NAME.get(kind.removeprefix("torch."))) is None:
            return unsupported(f"has the type {kind}, which is not supported. Convert it, or `drop` it.")
        shape = sizes(entry["size"])
        chunks = []
        for chunk in entry["chunks"]:
            start, extent = sizes(chunk.state["offsets"]), sizes(chunk.state["sizes"])
            if math.prod(extent):
                chunks.append(_Chunk(start, extent, read(*self._places[name][start])))
        inside = all(cut.stop <= extent for c in chunks for cut, extent in zip(c.box, shape, strict=True))
        if not inside or sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape):
            raise damaged(f"the chunks of '{name}' do not add up to its shape {list(shape)}")
        for chunk in chunks:
            if (chunk.tensor.shape, chunk.tensor.dtype) != (chunk.shape, dtype):
                raise damaged(f"a chunk of '{name}' does not have the shape and type given for it")
        return StoredTensor(dtype, shape, functools.partial(_assemble, chunks, dtype))


def _assemble(chunks: list[_Chunk], dtype: np.dtype, index: Index) -> np.ndarray:
    block = np.empty([cut.stop - cut.start for cut in index], dtype)
    filled = np.zeros(block.shape, bool)
    for chunk in chunks:
        common = [
            slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(index, chunk.box, strict=True)
        ]
        if all(cut.start < cut.stop for cut in common):
            block[_within(common, index)] = chunk.tensor.read(_within(common, chunk.box))
            filled[_within(common, index)] = True
    if not filled.all():
        raise damaged("its chunks overlap and leave a gap")
    return block


def _within(part: list[slice], box: Index) -> Index:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, box, strict=True))
