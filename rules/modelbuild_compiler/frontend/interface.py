"""What a compiled model takes and gives. Importing this module does not import TVM."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx
from onnx import helper

from modelbuild_compiler.errors import CompileError, DimensionError

_DTYPES = {"bool", "float16", "float32", "float64"} | {
    f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str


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


def input_spec(value: onnx.ValueInfoProto, dims: Mapping[str, int]) -> TensorSpec:
    kind = value.type.tensor_type
    for dim in kind.shape.dim:
        if not dim.HasField("dim_value") and dim.dim_param not in dims:
            raise DimensionError(f"dimension {dim.dim_param} of {value.name} needs a size in `dims`")
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") else dims[dim.dim_param] for dim in kind.shape.dim
    )
    return TensorSpec(value.name, shape, dtype_of(value.name, kind.elem_type))
