"""ONNX's `Attention` as one operation. Its unusual forms are left to the nodes that define it."""

import numpy as np
from tvm import relax

from modelbuild_compiler.frontend.node import Expr, Node, dtype, positions, shape
from modelbuild_compiler.frontend.primitives import primitive
from modelbuild_compiler.sizes import lower, varies

_KNOWN = {"is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale", "softcap"}


def fused(node: Node) -> Expr | None:
    if node.proto.op_type != "Attention" or node.proto.domain == "com.microsoft":
        return None
    if any(node.inputs[n] is not None for n in range(4, len(node.inputs))) or any(node.proto.output[1:]):
        return None
    if not node.attributes.keys() <= _KNOWN or any(len(shape(node[n])) != 4 for n in range(3)):
        return None
    if node.has(3) and shape(node[3])[-1:] != shape(node[1])[2:3]:
        return None
    bias = _additive(node, node[3]) if node.has(3) else None
    if node.get("is_causal"):
        rows, columns = (positions(shape(node[n])[2]) for n in (0, 1))
        causal = _additive(node, node.emit(relax.op.greater_equal(relax.op.expand_dims(rows, 1), columns)))
        bias = causal if bias is None else node.emit(bias + causal)
    scale = node.get("scale")
    return attention(node, node[0], node[1], node[2], bias, scale, node.get("softcap", 0.0))


def attention(
    node: Node,
    queries: Expr,
    keys: Expr,
    values: Expr,
    bias: Expr | None,
    scale: float | None,
    softcap: float,
) -> Expr | None:
    """Of [batch, heads, positions, size], unless the kernel cannot take these shapes."""
    (batch, heads, count, depth), (*outer, length, width) = shape(queries), shape(values)
    if (
        varies(heads, depth, width, outer[1])
        or not depth * width
        or depth % 4
        or width % 4
        or not lower(length)
    ):
        return None
    if shape(keys) != (*outer, length, depth) or outer[0] != batch or heads % outer[1]:
        return None
    operands = [queries, keys, values, *([] if bias is None else [bias])]
    if any(dtype(operand) != "float32" for operand in operands):
        return None
    factor = depth**-0.5 if scale is None else scale
    result = (batch, heads, count, width)
    return primitive(node.builder, "attention", operands, result, "float32", scale=factor, softcap=softcap)


def _additive(node: Node, mask: Expr) -> Expr:
    if dtype(mask) != "bool":
        return mask
    return node.emit(relax.op.where(mask, relax.const(0, "float32"), relax.const(-np.inf, "float32")))
