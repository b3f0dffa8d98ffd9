"""Finds the weights of the products that a graph computes in float16, before importing widens them all."""

import onnx
from onnx import TensorProto

from modelbuild_compiler.frontend.parameters import all_nodes

#: The attribute of an imported `main` that lists the positions of those among its arguments.
HALF_WEIGHTS = "half_weights"

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MOVES = ("Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def half_weights(graph: onnx.GraphProto) -> set[str]:
    """A product's operands have one type, so the data that meets these weights is float16 too.

    A weight that the graph casts is only stored in float16, and may meet data that float16 cannot hold.
    """
    origins = {t.name: t.name for t in graph.initializer if t.data_type == TensorProto.FLOAT16}
    multiplied, cast = set(), set()
    for node in all_nodes(graph):
        if node.op_type in _PRODUCTS and node.input[1] in origins:
            multiplied.add(origins[node.input[1]])
        elif node.op_type in _MOVES and node.input[0] in origins:
            origins[node.output[0]] = origins[node.input[0]]
        elif node.op_type in ("Cast", "CastLike") and node.input[0] in origins:
            cast.add(origins[node.input[0]])
    return multiplied - cast
