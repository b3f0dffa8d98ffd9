"""A tensor that stays in its file and is read a block at a time, and the trees that hold such tensors."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NoReturn

import ml_dtypes
import numpy as np

from modelbuild.api import ActionError

#: Elements in a block. It bounds memory, and is small enough that a block stays in the CPU's cache.
BLOCK = 1 << 20
MAX_TENSORS = 1_000_000
#: Elements in a view that repeats its storage, as `expand` makes. Nothing else bounds its size.
MAX_EXPANDED = 1 << 28
MAX_RANK = 32

#: By their names in safetensors. NumPy and torch agree on the long names.
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype("bool"),
    **{
        f"{kind[0].upper()}{bits}": np.dtype(f"{kind}{bits}")
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "C64": np.dtype("complex64"),
}
DTYPES_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}

#: One slice for each axis, with explicit bounds.
Index = tuple[slice, ...]


class Unreadable(ActionError):
    """What is wrong with a file or tensor, as a predicate ("is empty"). The catcher supplies the subject."""


def damaged(detail: object) -> Unreadable:
    return Unreadable(f"is damaged: {detail}. Copy or save the checkpoint again.")


def truncated(detail: str) -> Unreadable:
    return Unreadable(f"is truncated: {detail}. The download or the save was cut short; do it again.")


@dataclass(frozen=True, eq=False)
class StoredTensor:
    dtype: np.dtype
    shape: tuple[int, ...]
    read: Callable[[Index], np.ndarray]
    #: The file holds it at a lower precision than `dtype`.
    dequantized: bool = False
    #: Why it cannot be read, if that is known beforehand. Its type and shape then mean nothing.
    fault: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype.name

    def whole(self) -> np.ndarray:
        return self.read(tuple(slice(0, extent) for extent in self.shape))

    def blocks(self) -> Iterator[np.ndarray]:
        """The elements in row-major order, as flat arrays whose lengths depend on the shape alone."""
        if not self.size:
            return
        cuts = []
        for axis, extent in enumerate(self.shape):
            step = max(1, BLOCK // math.prod(self.shape[axis + 1 :]))
            cuts.append([slice(start, min(start + step, extent)) for start in range(0, extent, step)])
        for index in itertools.product(*cuts):
            yield np.ascontiguousarray(self.read(index)).reshape(-1)


class Tree(dict[str, "Tree | StoredTensor"]):
    """The part of a checkpoint's nested containers that leads to tensors."""

    #: It is a module or a module's state_dict, whatever its keys look like.
    from_module = False
    #: It is an optimizer or an optimizer's state_dict, whatever it is called.
    from_optimizer = False
    #: The numbers and texts beside the tensors, such as an epoch.
    scalars: Mapping[str, float | str] = MappingProxyType({})

    def flat(self) -> dict[str, StoredTensor]:
        """Every tensor below, by its dotted path."""
        tensors: dict[str, StoredTensor] = {}
        for name, tensor in self._leaves(""):
            if name in tensors:
                raise ActionError(f"two tensors in the checkpoint collide: both are named '{name}'.")
            tensors[name] = tensor
        return tensors

    def _leaves(self, prefix: str) -> Iterator[tuple[str, StoredTensor]]:
        for name, child in self.items():
            if isinstance(child, StoredTensor):
                yield prefix + name, child
            else:
                yield from child._leaves(f"{prefix}{name}.")


def extents(values: object) -> tuple[int, ...]:
    """Validates a shape, strides or offsets that were read from a file."""
    if not isinstance(values, list | tuple) or len(values) > MAX_RANK:
        raise damaged(f"a tensor's shape is not a list of at most {MAX_RANK} sizes")
    if not all(type(value) is int and 0 <= value < 1 << 63 for value in values):
        raise damaged("a tensor has an impossible size, stride or offset")
    return tuple(values)


def view(
    load: Callable[[], memoryview],
    nbytes: int,
    dtype: np.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    offset: int = 0,
) -> StoredTensor:
    """A tensor inside the `nbytes` that `load` returns. Strides and offset count elements."""
    size = math.prod(shape)
    if strides is None:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    last = offset + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    if size and (last + 1) * dtype.itemsize > nbytes:
        raise damaged(f"a tensor of shape {list(shape)} reaches past the {nbytes:,} bytes stored for it")
    if size > max(MAX_EXPANDED, nbytes // dtype.itemsize):
        raise Unreadable(
            f"expands {nbytes:,} bytes to a tensor of shape {list(shape)}. "
            f"The limit for such a view is {MAX_EXPANDED:,} elements."
        )
    steps = [stride * dtype.itemsize * (extent > 1) for extent, stride in zip(shape, strides, strict=True)]

    def read(index: Index) -> np.ndarray:
        return np.ndarray(shape, dtype, load(), offset * dtype.itemsize, steps)[index or ...]

    return StoredTensor(dtype, shape, read)


def unsupported(predicate: str) -> StoredTensor:
    """Stands for a tensor that cannot be read, which is no fault unless somebody wants its values."""

    def read(index: Index) -> NoReturn:
        raise Unreadable(predicate)

    return StoredTensor(np.dtype("uint8"), (), read, fault=predicate)
