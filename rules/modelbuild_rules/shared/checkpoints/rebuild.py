"""Turns the recorded calls to torch's `_rebuild_*` functions into tensors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modelbuild_rules.shared.checkpoints.inert import Inert, origin
from modelbuild_rules.shared.checkpoints.tensor import (
    DTYPES_BY_NAME,
    Index,
    StoredTensor,
    extents,
    unsupported,
    view,
)

_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
}


@dataclass(frozen=True)
class Storage:
    #: The name of its elements' type.
    dtype: str
    nbytes: int
    load: Callable[[], memoryview]


#: Finds the storage that a pickled value refers to.
Storages = Callable[[Any], Storage]


def storage_dtype(storage_class: object) -> str:
    name = origin(storage_class).rpartition(".")[2].removesuffix("Storage")
    return _STORAGE_DTYPES.get(name, name)


def sizes(value: object) -> tuple[int, ...]:
    """A tuple of sizes or a `torch.Size`."""
    return extents(value.args[0] if isinstance(value, Inert) else value)


def rebuild(call: Inert, storages: Storages) -> StoredTensor | None:
    """The tensor that `call` would have made, if it would have made one."""
    module, _, function = call.origin.rpartition(".")
    if module not in ("torch._utils", "torch._tensor", "torch.tensor") or not function.startswith(
        "_rebuild_"
    ):
        return None
    kind, args = function.removeprefix("_rebuild_"), call.args
    match kind:
        case "tensor" | "tensor_v2":
            return _flagged(_strided(storages(args[0]), args), *args[6:7])
        case "tensor_v3":
            storage = replace(storages(args[0]), dtype=origin(args[6]).removeprefix("torch."))
            return _flagged(_strided(storage, args), *args[7:8])
        case "parameter" | "parameter_with_state" | "device_tensor_from_cpu_tensor":
            return rebuild(args[0], storages)
        case "from_type" | "from_type_v2":
            return rebuild(args[0](*args[2]), storages)
        case "qtensor":
            return _dequantized(_strided(storages(args[0]), args), args[4], storages)
        case "meta_tensor_no_storage":
            return unsupported(
                "has no values: it was saved from the meta device, before weights were loaded."
            )
        case "wrapper_subclass":
            return unsupported(
                f"is a {origin(args[0])}, whose values only its own code can read. Save plain tensors."
            )
    return unsupported(f"is a {kind.replace('_', ' ')}. Save it as a dense CPU tensor, or `drop` it.")


def _strided(storage: Storage, args: tuple[Any, ...]) -> StoredTensor:
    if storage.dtype not in DTYPES_BY_NAME:
        return unsupported(f"has the type {storage.dtype}, which is not supported. Convert it, or `drop` it.")
    (offset,) = extents(args[1:2])
    return view(
        storage.load, storage.nbytes, DTYPES_BY_NAME[storage.dtype], sizes(args[2]), sizes(args[3]), offset
    )


def _flagged(tensor: StoredTensor, flags: Any = None) -> StoredTensor:
    """Applies the negation and conjugation that torch records as flags rather than computes."""
    operations = [apply for flag, apply in (("neg", np.negative), ("conj", np.conj)) if flag in (flags or ())]
    if not operations:
        return tensor
    return replace(
        tensor, read=lambda index: functools.reduce(lambda x, f: f(x), operations, tensor.read(index))
    )


def _dequantized(integers: StoredTensor, quantizer: tuple[Any, ...], storages: Storages) -> StoredTensor:
    scheme, scale, zero_point, *axis = quantizer
    along = [-1 if [position] == axis else 1 for position in range(len(integers.shape))]

    def spread(value: Any) -> np.ndarray:
        tensor = rebuild(value, storages) if isinstance(value, Inert) else None
        values = np.asarray(tensor.whole() if tensor else value, np.float64)
        return np.broadcast_to(values.reshape(along), integers.shape)

    scales, zero_points = spread(scale), spread(zero_point)
    # The same precision as torch's own dequantize(), so that the results are equal to the bit.
    precision = np.float64 if origin(scheme) == "torch.per_channel_affine" else np.float32

    def read(index: Index) -> np.ndarray:
        centred = integers.read(index).astype(precision) - zero_points[index].astype(precision)
        return np.asarray(centred * scales[index].astype(precision), np.float32)

    return StoredTensor(np.dtype("float32"), integers.shape, read, dequantized=True)
