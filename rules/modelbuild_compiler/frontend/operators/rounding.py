"""Casts to the types of `frontend/narrow.py`: each gives a value of the narrow type, in the wider one."""

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper
from tvm import relax

from modelbuild_compiler.frontend.narrow import HELD_AS, narrow_result
from modelbuild_compiler.frontend.node import Expr, Node, converts, shape, tensor
from modelbuild_compiler.frontend.primitives import primitive

_EXPONENT_BITS = 0x7F800000
#: What a value beyond a type's range becomes, if it does not saturate and is not NaN.
_OVERFLOWS: dict[int, float] = {TensorProto.BFLOAT16: np.inf, TensorProto.FLOAT8E5M2: np.inf}
#: The types for which a node has no say in that.
_SATURATES: dict[int, bool] = {TensorProto.BFLOAT16: False, TensorProto.FLOAT4E2M1: True}


@converts("Cast")
def _cast(node: Node) -> Expr:
    if (kind := narrow_result(node.proto)) is None:
        return None
    if HELD_AS[kind] == "float32":
        return rounded(node, relax.op.astype(node[0], "float32"), kind)
    limits = ml_dtypes.iinfo(helper.tensor_dtype_to_np_dtype(kind))
    least, mask = (tensor(n, "int32") for n in (limits.min, limits.max - limits.min))
    whole = node.value(node.apply("Cast", node.inputs[0], to=TensorProto.INT32))
    return relax.op.astype(relax.op.bitwise_and(whole - least, mask) + least, HELD_AS[kind])


def rounded(node: Node, x: Expr, kind: int) -> Expr:
    """float32 values, to the nearest of a narrow type. The node says what becomes of those beyond it."""
    x, limits = node.emit(x), ml_dtypes.finfo(helper.tensor_dtype_to_np_dtype(kind))
    least, most = (_float(float(limit)) for limit in (limits.smallest_normal, limits.max))
    saturates = _SATURATES.get(kind, node.get("saturate", 1))
    bits = relax.op.bitwise_and(
        primitive(node.builder, "bits", [x], shape(x), "int32"), tensor(_EXPONENT_BITS, "int32")
    )
    # The power of two at or below each value, kept finite.
    power = primitive(node.builder, "bits", [bits], shape(x), "float32")
    power = node.emit(relax.op.minimum(relax.op.maximum(power, least), _float(2.0**127)))
    if kind == TensorProto.FLOAT8E8M0:
        ratio = relax.op.abs(x) / power
        steps = {"up": relax.op.ceil(ratio), "down": relax.op.floor(ratio)}
        result = steps.get(node.get("round_mode", "up"), relax.op.floor(ratio + _float(0.5))) * power
        held = node.emit(relax.op.minimum(relax.op.maximum(result, least), most))
        return held if saturates else relax.op.where(relax.op.equal(held, result), held, _float(np.nan))
    steps = _float(2.0**limits.nmant)
    result = node.emit(relax.op.round(x / power * steps) / steps * power)
    if saturates:
        return relax.op.minimum(relax.op.maximum(result, relax.op.negative(most)), most)
    return relax.op.where(relax.op.abs(result) > most, result * _float(_OVERFLOWS.get(kind, np.nan)), result)


def _float(value: float) -> Expr:
    return tensor(value, "float32")
