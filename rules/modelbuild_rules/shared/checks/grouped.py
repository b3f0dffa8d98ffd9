"""Weights that are quantized in groups. A library rounds the data that they multiply; the graph does not."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modelbuild_compiler.frontend.grouped import is_blocked
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel

#: How many of the data share a scale, at most.
_GROUP = 32


def grouped_products(graph: onnx.GraphProto) -> dict[str, int]:
    """The length of the sums of each such product, by the name of its result."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    depths: dict[str, int] = {}
    products = {}
    for node in graph.node:
        if is_blocked(node) and node.input[0] in shapes:
            depths[node.output[0]] = shapes[node.input[0]][walk.attribute(node, "axis", 1)]
        elif node.op_type in ("Cast", "Identity", "Transpose") and node.input[0] in depths:
            depths[node.output[0]] = depths[node.input[0]]
        elif node.op_type in ("Gemm", "MatMul") and node.input[1] in depths:
            products[node.output[0]] = depths[node.input[1]]
        elif node.op_type == "MatMulNBits":
            products[node.output[0]] = walk.attribute(node, "K")
    return products


def with_rounded_data(model: OnnxModel) -> OnnxModel:
    """The model with the data of those products rounded to 8 bits."""
    model = model.copy()
    graph = model.proto.graph
    names, products = walk.Names(graph), grouped_products(graph)
    nodes: list[onnx.NodeProto] = []

    def emit(operator: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(operator, inputs, [names.fresh(f"rounded_{len(nodes)}")], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    def constant(value: object, dtype: str) -> str:
        return emit("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    for node in graph.node:
        if depth := products.get(node.output[0]):
            data, size = node.input[0], math.gcd(depth, _GROUP)
            groups = emit("Reshape", data, constant([-1, 1, size], "int64"))
            peaks = emit(
                "Add",
                emit("GlobalMaxPool", emit("Abs", groups)),
                emit("CastLike", constant(1e-30, "f"), data),
            )
            scales = emit("Div", peaks, emit("CastLike", constant(127, "f"), data))
            rounded = emit("Mul", emit("Round", emit("Div", groups, scales)), scales)
            node.input[0] = emit("Reshape", rounded, emit("Shape", data))
        nodes.append(node)
    walk.set_nodes(graph, nodes)
    return model
