"""What a compiled model takes and gives. Importing this module does not import TVM."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper

from modelbuild_compiler.dims import Dims
from modelbuild_compiler.errors import CompileError, DimensionError
from modelbuild_compiler.feedback import PAST, TOKENS, Feedback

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


@dataclass(frozen=True)
class Carried:
    """The position of each input that is state, and that of the output that feeds it."""

    pairs: Mapping[int, int]
    generates: bool = False


NOTHING_CARRIED = Carried({})


def carried_by(feedback: Feedback, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Carried:
    pairs = {
        _position(name, inputs, "input"): _position(source, outputs, "output")
        for name, source in feedback.state.items()
    }
    if len(set(pairs.values())) < len(pairs):
        raise CompileError("state: an output can feed only one input")
    if pairs and len(pairs) == len(outputs):
        raise CompileError("state: every output is state, so the library would give nothing")
    if generation := feedback.generation:
        given = [spec for position, spec in enumerate(inputs) if position not in pairs]
        results = [(s.shape, s.dtype) for position, s in enumerate(outputs) if position not in pairs.values()]
        if (
            [spec.name for spec in given] != list(filter(None, (generation.source, generation.tokens)))
            or (given[-1].dtype, given[-1].shape[0], given[-1].dims[1:]) != ("int64", 1, (TOKENS,))
            or results != [((1, 1, generation.vocabulary), "float32")]
            or any([dim for dim in inputs[position].dims if dim] != [PAST] for position in pairs)
        ):
            raise CompileError(
                "the model's inputs and outputs are not those of the generator that it says it is"
            )
        return Carried(pairs, True)
    for before, after in ((inputs[n], outputs[m]) for n, m in pairs.items()):
        if varying := next(filter(None, (*before.dims, *after.dims)), None):
            raise DimensionError(
                f"state: the shape of '{before.name}' must be fixed. In `dims`, give {varying} one size."
            )
        if (before.shape, before.dtype) != (after.shape, after.dtype):
            raise CompileError(
                f"state: the input '{before.name}' is {before.dtype}{list(before.shape)}, but the output "
                f"'{after.name}' is {after.dtype}{list(after.shape)}"
            )
    return Carried(pairs)


def _position(name: str, specs: Sequence[TensorSpec], role: str) -> int:
    names = [spec.name for spec in specs]
    if name not in names:
        nearest = difflib.get_close_matches(name, names, n=1)
        hint = f"Did you mean '{nearest[0]}'?" if nearest else f"It has: {', '.join(names)}."
        raise CompileError(f"state: the model has no {role} '{name}'. {hint}")
    return names.index(name)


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
