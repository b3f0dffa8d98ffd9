"""The operators that ONNX Runtime's quantizer and optimizer write, in terms of ONNX's own.

A quantized one becomes the float operator between `DequantizeLinear` and `QuantizeLinear`, behind which
lowering finds the bytes again.
"""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from tvm import relax

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.node import (
    Expr,
    Node,
    converts,
    dtype,
    numbered,
    positions,
    shape,
    tensor,
)
from modelbuild_compiler.frontend.operators.matrices import transposed
from modelbuild_compiler.frontend.operators.ranged import part


def _decoded(
    node: Node, values: int, scale: int | None = None, zero: int | None = None, axis: int = -1
) -> Any:
    """Of the inputs at these positions. The scale and the zero point usually follow the values."""
    places = (values, values + 1, values + 2) if scale is None or zero is None else (values, scale, zero)
    return node.apply("DequantizeLinear", *map(node.optional, places), axis=axis)


def _encoded(node: Node, value: Any, scale: int, like: int = 0) -> Any:
    zero = node.inputs[scale + 1] if node.has(scale + 1) else np.zeros((), dtype(node.inputs[like]))
    return node.apply("QuantizeLinear", value, node.inputs[scale], zero)


@converts("QLinearAdd", "QLinearMul")
def _binary(node: Node) -> Any:
    operator = node.proto.op_type.removeprefix("QLinear")
    return _encoded(node, node.apply(operator, _decoded(node, 0), _decoded(node, 3)), 6)


@converts("QLinearLeakyRelu", "QLinearSigmoid", "QLinearAveragePool", "QLinearGlobalAveragePool")
def _unary(node: Node) -> Any:
    x, attributes = node.value(_decoded(node, 0)), dict(node.attributes)
    channels_last, rank = attributes.pop("channels_last", 0), len(shape(x))
    x = relax.op.permute_dims(x, [0, rank - 1, *range(1, rank - 1)]) if channels_last else x
    result = node.value(node.apply(node.proto.op_type.removeprefix("QLinear"), x, **attributes))
    return _encoded(
        node, relax.op.permute_dims(result, [0, *range(2, rank), 1]) if channels_last else result, 3
    )


@converts("QLinearSoftmax")
def _softmax(node: Node) -> Any:
    """Before opset 13, all axes from `axis` on are one."""
    x, sizes, axis = node.value(_decoded(node, 0)), shape(node[0]), node.get("axis", -1)
    if node.get("opset") < 13:
        x, axis = relax.op.reshape(x, [prod(sizes[:axis]), prod(sizes[axis:])]), 1
    return _encoded(node, relax.op.reshape(relax.op.nn.softmax(x, axis), sizes), 3)


@converts("QLinearConcat")
def _concatenation(node: Node) -> Any:
    parts = [_encoded(node, _decoded(node, first), 0, first) for first in range(2, len(node.inputs), 3)]
    return node.apply("Concat", *parts, axis=node.get("axis"))


@converts("QLinearWhere")
def _choice(node: Node) -> Any:
    return _encoded(node, node.apply("Where", node.inputs[0], _decoded(node, 1), _decoded(node, 4)), 7, 1)


@converts("QGemm")
def _general_product(node: Node) -> Any:
    """Its bias is in the units of the integer sums. With no scale for the result, that is float."""
    operands = [_decoded(node, 0), _decoded(node, 3, axis=int(not node.get("transB")))]
    if node.has(6):
        operands.append(relax.op.astype(node[6], "float32") * (node[1] * node[4]))
    flips = {name: node.get(name, 0) for name in ("transA", "transB")}
    result = node.value(node.apply("Gemm", *operands, **flips))
    result = result * tensor(node.get("alpha", 1), "float32")
    return _encoded(node, result, 7) if node.has(7) else result


def _biased(node: Node, value: Any, bias: int) -> Any:
    return node.apply("Add", value, node.inputs[bias]) if node.has(bias) else value


@converts("MatMulIntegerToFloat")
def _integer_product(node: Node) -> Any:
    return _biased(node, node.apply("MatMul", _decoded(node, 0, 2, 4), _decoded(node, 1, 3, 5)), 6)


@converts("DynamicQuantizeMatMul")
def _dynamic_product(node: Node) -> Any:
    data = node.apply("DequantizeLinear", *node.apply("DynamicQuantizeLinear", node.inputs[0], outputs=3))
    return _biased(node, node.apply("MatMul", data, _decoded(node, 1)), 4)


@converts("DynamicQuantizeLSTM")
def _dynamic_lstm(node: Node) -> Any:
    """The weights stay bytes. ONNX Runtime also rounds the inputs and states, and this does not."""

    def weights(position: int, scale: int) -> Expr:
        values = node.emit(transposed(node[position]))
        factor, zero = (relax.op.reshape(node[n], [shape(values)[0], -1, 1]) for n in (scale, scale + 1))
        return node.emit((relax.op.astype(values, "float32") - relax.op.astype(zero, "float32")) * factor)

    operands = [node.inputs[0], weights(1, 8), weights(2, 10), *node.inputs[3:8]]
    return node.apply("LSTM", *operands, outputs=3, **node.attributes)


@converts("FusedMatMul")
def _fused_product(node: Node) -> Expr:
    def operand(position: int, side: str) -> Expr:
        x, rank = node[position], len(shape(node[position]))
        if node.get(f"transBatch{side}"):
            x = node.emit(relax.op.permute_dims(x, [*range(1, rank - 1), 0, rank - 1]))
        return transposed(x, node.get(f"trans{side}"))

    product = node.value(node.apply("MatMul", operand(0, "A"), operand(1, "B")))
    return product * node.number(node.get("alpha", 1))


@converts("QuickGelu")
def _quick_gelu(node: Node) -> Expr:
    return node[0] * relax.op.sigmoid(node[0] * node.number(node.get("alpha", 1.702)))


@converts("QAttention")
def _quantized_attention(node: Node) -> list[Expr]:
    operands = [_decoded(node, 0, 3, 6), _decoded(node, 1, 4, 7), *map(node.optional, (2, 5, 8))]
    return _attention(replace(node, inputs=operands))


@converts("Attention")
def _attention(node: Node) -> list[Expr]:
    """ONNX Runtime's, which projects its input. ONNX's own of this name is expanded before it gets here."""
    if node.has(4) or node.get("do_rotary"):
        raise CompileError("its past state and its rotary embedding are not supported")
    (batch, length, _), heads = shape(node[0]), node.get("num_heads")
    projected = node.value(_biased(node, node.apply("MatMul", *node.inputs[:2]), 2))
    widths = node.get("qkv_hidden_sizes") or [shape(projected)[2] // 3] * 3
    query, key, value = (
        relax.op.reshape(part(projected, 2, sum(widths[:n]), width), [batch, length, heads, width // heads])
        for n, width in enumerate(widths)
    )
    scores = relax.op.matmul(
        relax.op.permute_dims(query, [0, 2, 1, 3]), relax.op.permute_dims(key, [0, 2, 3, 1])
    )
    scores = scores * node.number(node.get("scale") or (widths[0] // heads) ** -0.5)
    scores, keys = scores + node[5] if node.has(5) else scores, node.emit(positions(length))
    if node.has(3):
        scores = scores + relax.op.where(
            _attended(node, keys), node.number(0), node.number(node.get("mask_filter_value", -10000))
        )
    if node.get("unidirectional"):
        scores = relax.op.where(keys <= numbered([length, 1]), scores, node.number(-np.inf))
    mixed = relax.op.matmul(relax.op.nn.softmax(scores, -1), relax.op.permute_dims(value, [0, 2, 1, 3]))
    return [relax.op.reshape(relax.op.permute_dims(mixed, [0, 2, 1, 3]), [batch, length, widths[2]])]


def _attended(node: Node, keys: Expr) -> Expr:
    """From each row's length, or from a mask of keys, or of queries and keys."""
    mask, sizes, batch = relax.op.astype(node[3], "int64"), shape(node[3]), shape(node[0])[0]
    if sizes == (batch,):
        return keys < relax.op.reshape(mask, [batch, 1, 1, 1])
    if len(sizes) not in (2, 3):
        raise CompileError(f"its mask of shape {list(sizes)} is not supported")
    return relax.op.reshape(mask, [sizes[0], *[1] * (4 - len(sizes)), *sizes[1:]]) > tensor(0)


@converts("QEmbedLayerNormalization")
def _quantized_embedding(node: Node) -> list[Any]:
    stored = [_decoded(node, n, n + 6, n + 11) if node.has(n) else None for n in range(2, 7)]
    return _embedding(replace(node, inputs=[*node.inputs[:2], *stored, node.inputs[7]]))


@converts("EmbedLayerNormalization")
def _embedding(node: Node) -> list[Any]:
    """Gives the normalized sum of three embeddings, the length of each row, and the sum itself."""
    batch, length = shape(node[0])
    places = node[8] if node.has(8) else positions(length)
    total = relax.op.take(node[2], node[0], 0) + relax.op.take(node[3], places, 0)
    total = node.emit(total + relax.op.take(node[4], node[1], 0) if node.has(1) else total)
    lengths = (
        relax.op.sum(node[7], [1]) if node.has(7) else relax.op.broadcast_to(tensor(0, "int32"), [batch])
    )
    normalized = node.apply(
        "LayerNormalization", total, *node.inputs[5:7], epsilon=node.get("epsilon", 1e-12)
    )
    return [normalized, lengths, total]
