"""What a compiled model takes and gives. Importing this module does not import TVM."""

from dataclasses import dataclass

import onnx
from onnx import helper

from modelbuild_compiler.dims import Dims
from modelbuild_compiler.errors import CompileError, DimensionError

_DTYPES = {"bool", "float16", "float32", "float64"} | {
    f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class TensorSpec:
    name: str
    #: The greatest, if it varies.
    shape: tuple[int, ...]
    dtype: str
    #: If the shape varies: for each axis that does, its dimension or a formula of several.
    dims: tuple[str | None, ...] = ()


def dtype_of(name: str, element_type: int) -> str:
    if not element_type:
        raise CompileError(f"{name} is not a tensor. A library takes and gives only tensors.")
    dtype = helper.tensor_dtype_to_np_dtype(element_type).name
    if dtype not in _DTYPES:
        shown = onnx.TensorProto.DataType.Name(element_type).lower()
        raise CompileError(
            f"{name} has the type {shown}, which cannot be compiled. Use float32, float16 or int8."
        )
    return dtype


def stored_spec(tensor: onnx.TensorProto) -> TensorSpec:
    return TensorSpec(tensor.name, tuple(tensor.dims), dtype_of(tensor.name, tensor.data_type))


def declared_shape(value: onnx.ValueInfoProto, dims: Dims) -> list[int | str]:
    """The size of each axis of an input, or the name by which `dims` gives it."""
    axes = value.type.tensor_type.shape.dim
    for dim in axes:
        if not dim.HasField("dim_value") and dim.dim_param not in dims:
            raise DimensionError(f"dimension {dim.dim_param} of {value.name} needs a size in `dims`")
    return [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in axes]
