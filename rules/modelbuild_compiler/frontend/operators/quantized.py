"""Integer operators, as `dequantize` and widening casts, behind which lowering finds the bytes again."""

from math import prod

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper
from tvm import relax

from modelbuild_compiler.frontend.narrow import HELD_AS, narrow_result
from modelbuild_compiler.frontend.node import Expr, Node, converts, dtype, positions, shape, tensor
from modelbuild_compiler.frontend.operators.convolutions import by_channel, convolve
from modelbuild_compiler.frontend.operators.rounding import rounded


@converts("ConvInteger")
def _integer_convolution(node: Node) -> Expr:
    def centred(position: int) -> Expr:
        values = relax.op.astype(node[position], "int32")
        if node.has(position + 2):
            zero = relax.op.reshape(node[position + 2], [-1] + [1] * (len(shape(node[position])) - 1))
            values = relax.op.subtract(values, relax.op.astype(zero, "int32"))
        return node.emit(values)

    return convolve(node, centred(0), centred(1))


def _dequantize(node: Node, position: int, axis: int) -> Expr:
    return node.emit(
        relax.op.dequantize(node[position], node[position + 1], node[position + 2], axis, "float32")
    )


def _quantize(node: Node, value: Expr) -> Expr:
    return relax.op.quantize(node.emit(value), node[6], node[7], 0, dtype(node[7]))


def _by_element(node: Node, position: int) -> Expr:
    """A scale or a zero point of the tensor, of each slice or of each block, to broadcast as float32."""
    sizes, values = shape(node[0]), relax.op.astype(node[position], "float32")
    if prod(shape(node[position])) == 1:
        return relax.op.reshape(values, [])
    axis = node.get("axis", 1) % len(sizes)
    if not node.get("block_size"):
        return relax.op.reshape(values, [sizes[axis], *[1] * (len(sizes) - 1 - axis)])
    return relax.op.take(values, positions(sizes[axis]) / tensor(node.get("block_size")), axis)


@converts("DequantizeLinear")
def _dequantization(node: Node) -> Expr:
    """What Relax's own operator lacks: blocks, and narrow floats."""
    if not (node.get("block_size") or "float" in dtype(node[0]) or narrow_result(node.proto)):
        return None
    values = relax.op.astype(node[0], "float32")
    return (values - _by_element(node, 2) if node.has(2) else values) * _by_element(node, 1)


@converts("QuantizeLinear")
def _quantization(node: Node) -> Expr:
    narrow = narrow_result(node.proto)
    if not (node.get("block_size") or narrow):
        return None
    scaled = relax.op.astype(node[0], "float32") / _by_element(node, 1)
    zero = _by_element(node, 2) if node.has(2) else tensor(0, "float32")
    if narrow and HELD_AS[narrow] == "float32":
        return rounded(node, scaled + zero, narrow)
    named = helper.tensor_dtype_to_np_dtype(narrow or node.get("output_dtype") or TensorProto.UINT8)
    kind = np.dtype(dtype(node[2])) if node.has(2) and not narrow else named
    limits = ml_dtypes.iinfo(kind)
    steps = relax.op.clip(relax.op.round(scaled) + zero, int(limits.min), int(limits.max))
    return relax.op.astype(steps, HELD_AS[narrow] if narrow else kind.name)


@converts("DynamicQuantizeLinear")
def _dynamic_quantization(node: Node) -> list[Expr]:
    x, zero, top = node[0], node.number(0), node.number(255)
    low = node.emit(relax.op.minimum(relax.op.min(x), zero))
    reach = node.emit(relax.op.maximum(relax.op.max(x), zero) - low)
    scale = node.emit(relax.op.where(relax.op.equal(reach, zero), node.number(1), reach / top))
    offset = node.emit(relax.op.astype(relax.op.round(relax.op.clip(zero - low / scale, 0, 255)), "uint8"))
    return [relax.op.quantize(x, scale, offset, 0, "uint8"), scale, offset]


@converts("QLinearConv")
def _quantized_convolution(node: Node) -> Expr:
    result = convolve(node, _dequantize(node, 0, 0), _dequantize(node, 3, 0))
    if node.has(8):
        bias = relax.op.multiply(relax.op.astype(node[8], "float32"), relax.op.multiply(node[1], node[4]))
        result = relax.op.add(result, by_channel(node.emit(bias), result))
    return _quantize(node, result)


@converts("QLinearMatMul")
def _quantized_matmul(node: Node) -> Expr:
    return _quantize(
        node, relax.op.matmul(_dequantize(node, 0, max(-2, -len(shape(node[0])))), _dequantize(node, 3, -1))
    )
