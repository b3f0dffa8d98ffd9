"""The types that NumPy lacks: bfloat16, floats of 8 or 4 bits, and integers of 4 or 2.

Like float16 they are ways to store. Their values are held in a wider type, and rounded where a graph asks
for the narrow one. Importing this module does not import TVM.
"""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from modelbuild_compiler.errors import CompileError

_FLOATS = "BFLOAT16 FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ FLOAT8E8M0 FLOAT4E2M1"
#: What holds each of ONNX's types.
HELD_AS: dict[int, str] = {
    **{getattr(TensorProto, name): "float32" for name in _FLOATS.split()},
    **dict.fromkeys([TensorProto.INT4, TensorProto.INT2], "int8"),
    **dict.fromkeys([TensorProto.UINT4, TensorProto.UINT2], "uint8"),
}
_BY_DTYPE = {helper.tensor_dtype_to_np_dtype(kind): wide for kind, wide in HELD_AS.items()}
_TYPE_ATTRIBUTES = ("to", "output_dtype")


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(_BY_DTYPE[array.dtype]) if array.dtype in _BY_DTYPE else array


def narrow_result(node: onnx.NodeProto) -> int | None:
    """The narrow type that a node's attribute asks for."""
    return next((a.i for a in node.attribute if a.name in _TYPE_ATTRIBUTES and a.i in HELD_AS), None)


def widen_stored(structure: onnx.ModelProto, values: dict[str, np.ndarray]) -> None:
    """Changes the initializers of a split model, and the values of those that are parameters."""
    _state_types(structure)
    for tensor in structure.graph.initializer:
        if tensor.data_type in HELD_AS and tensor.name in values:
            values[tensor.name] = widened(values[tensor.name])
            tensor.data_type = helper.np_dtype_to_tensor_dtype(values[tensor.name].dtype)
        elif tensor.data_type in HELD_AS:
            tensor.CopyFrom(numpy_helper.from_array(widened(numpy_helper.to_array(tensor)), tensor.name))


def _state_types(model: onnx.ModelProto) -> None:
    """Where a node takes its result's narrow type from an input, which will be widened, names that type."""
    graphs = list(_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    stored = {tensor.data_type for graph in graphs for tensor in graph.initializer}
    stored.update(entry.t.data_type for node in nodes for entry in node.attribute)
    if not (stored & HELD_AS.keys() or any(map(narrow_result, nodes))):
        return
    kinds = {tensor.name: tensor.data_type for graph in graphs for tensor in graph.initializer}
    for graph in _graphs(onnx.shape_inference.infer_shapes(model).graph):
        values = (*graph.input, *graph.value_info, *graph.output)
        kinds.update((value.name, value.type.tensor_type.elem_type) for value in values)
    for node in nodes:
        given = [kinds.get(name, 0) for name in node.input]
        if node.op_type == "BitCast" and (given[0] in HELD_AS or narrow_result(node)):
            raise CompileError(
                f"cannot compile the BitCast to {node.output[0]}: a narrow type's bits are not kept"
            )
        if node.op_type == "CastLike" and given[1] in HELD_AS:
            node.op_type = "Cast"
            node.attribute.append(helper.make_attribute("to", given[1]))
            del node.input[1]
        elif (
            node.op_type == "QuantizeLinear" and given[2:] and given[2] in HELD_AS and not narrow_result(node)
        ):
            node.attribute.append(helper.make_attribute("output_dtype", given[2]))


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for entry in (entry for node in graph.node for entry in node.attribute if entry.HasField("g")):
        yield from _graphs(entry.g)
