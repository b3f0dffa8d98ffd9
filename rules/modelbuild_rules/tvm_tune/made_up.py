"""Inputs and weights for timing a model, since tuning never sees the real ones."""

import math

import numpy as np
import onnx

from modelbuild_compiler.dims import Dims
from modelbuild_compiler.frontend.parameters import is_parameter


def made_up_values(graph: onnx.ModelProto, dims: Dims) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """Inputs are ones, so that a mask hides nothing. Floats sum to about one, far from slow subnormals."""
    sizes = {name: dim if isinstance(dim, int) else dim.typical for name, dim in dims.items()}
    inputs = []
    for value in graph.graph.input:
        kind = value.type.tensor_type
        shape = [dim.dim_value or sizes[dim.dim_param] for dim in kind.shape.dim]
        inputs.append(np.ones(shape, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)))
    weights = {}
    for tensor in filter(is_parameter, graph.graph.initializer):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        value = 1 / math.prod(tensor.dims[1:]) if dtype.kind == "f" else 0
        weights[tensor.name] = np.full(tuple(tensor.dims), value, dtype)
    return inputs, weights
