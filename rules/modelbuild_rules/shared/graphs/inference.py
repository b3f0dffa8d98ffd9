"""The types and shapes of a graph's values, worked out without copying its weights."""

import math

import onnx
from onnx import helper

_SMALL = 256


def infer_values(proto: onnx.ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    """The type of each tensor in the main graph, as far as ONNX can infer it."""
    graph = proto.graph
    small = [tensor for tensor in graph.initializer if math.prod(tensor.dims) <= _SMALL]
    stored = [helper.make_tensor_value_info(t.name, t.data_type, list(t.dims)) for t in graph.initializer]
    outline = helper.make_graph(graph.node, "outline", [*graph.input, *stored], graph.output, small)
    model = helper.make_model(
        outline, opset_imports=proto.opset_import, ir_version=proto.ir_version, functions=proto.functions
    )
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    return {v.name: v.type.tensor_type for v in (*inferred.input, *inferred.value_info, *inferred.output)}


def resolve_casts(proto: onnx.ModelProto) -> None:
    """Turns CastLike into Cast, so that a constant no longer seems to depend on the value that it is like."""
    if nodes := [node for node in proto.graph.node if node.op_type == "CastLike"]:
        types = infer_values(proto)
        for node in nodes:
            if (like := types.get(node.input[1])) and like.elem_type:
                node.op_type = "Cast"
                node.attribute.append(helper.make_attribute("to", like.elem_type))
                del node.input[1]
