"""Elementwise operators, among them quantization and batch normalization."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from modelbuild_compiler.ir.formula import Function, Term, Value
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.lowering.context import Call, Lowering, lowers
from modelbuild_compiler.lowering.encoded import Encoded


def _direct(op: str) -> Function:
    return lambda first, *others: first.apply(op, *others)


def _gelu_tanh(x: Value) -> Value:
    return x * (x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)).apply("sigmoid")


_DIRECT = """divide maximum minimum negative abs less less_equal equal not_equal isnan logical_and logical_or
    logical_not bitwise_and bitwise_xor round sigmoid sqrt floor ceil exp log tanh erf sin cos
    tan sinh cosh asin acos atan asinh acosh atanh"""
_FUNCTIONS: dict[str, Function] = {
    **{op: _direct(op) for op in _DIRECT.split()},
    "add": lambda x, y: x + y,
    "multiply": lambda x, y: x * y,
    "mod": lambda x, y: x.apply("fmod", y),
    "greater": lambda x, y: y < x,
    "greater_equal": lambda x, y: y.apply("less_equal", x),
    "isfinite": lambda x: x.apply("abs") < math.inf,
    "where": lambda condition, x, y: condition.select(x, y),
    "nn.relu": lambda x: x.apply("maximum", 0),
    "nn.gelu": lambda x: x * ((x * math.sqrt(0.5)).apply("erf") * 0.5 + 0.5),
    "nn.gelu_tanh": _gelu_tanh,
}


def _apply(function: Function, lowering: Lowering, call: Call, *operands: View) -> View:
    return lowering.program.compute(function, *operands)


for _name, _function in _FUNCTIONS.items():
    lowers(_name)(partial(_apply, _function))


@lowers("subtract")
def _subtract(lowering: Lowering, call: Call, x: View, y: View) -> View:
    """`MatMulInteger` and `ConvInteger` take their zero points off widened bytes."""
    encoded, zero = lowering.encoded(x), lowering.encoded(y)
    bytes_ = all(side.is_8_bit and lowering.program.known(side.zero) == 0 for side in (encoded, zero))
    if bytes_ and (x.dtype, x.shape) == ("int32", call.shape) and zero.values.dtype == encoded.values.dtype:
        return lowering.decode(replace(encoded, zero=y.broadcast(x.shape)))
    return lowering.program.compute(lambda a, b: a - b, x, y)


@lowers("astype")
def _astype(lowering: Lowering, call: Call, x: View) -> View:
    if (x.dtype, call.dtype) in (("int8", "int32"), ("uint8", "int32"), ("float16", "float32")):
        return lowering.decode(Encoded.plain(lowering.program, x, call.dtype))
    return lowering.program.compute(lambda value: value.cast(call.dtype), x)


@lowers("own.bits")
def _bits(lowering: Lowering, call: Call, x: View) -> View:
    return lowering.program.compute(lambda value: Value(Term("reinterpret", call.dtype), (value,)), x)


@lowers("clip")
def _clip(lowering: Lowering, call: Call, x: View, low: float, high: float) -> View:
    return lowering.program.compute(lambda value: value.clip(low, high), x)


@lowers("power")
def _power(lowering: Lowering, call: Call, x: View, y: View) -> View:
    exponent = lowering.program.known(y)

    def power(base: Value, given: Value) -> Value:
        if exponent in (1, 2, 3, 4):
            return math.prod([base] * (int(exponent) - 1), start=base)
        if "float" not in base.dtype:
            return _whole_power(base, given)
        if exponent in (0.5, -0.5):
            return base.apply("sqrt") if exponent > 0 else 1 / base.apply("sqrt")
        return base.apply("power", given)

    return lowering.program.compute(power, x, y)


def _whole_power(base: Value, exponent: Value) -> Value:
    """By squaring, and so exact. Beyond 63 only 0 and ±1 do not overflow, so only the parity matters."""
    result, square, one = base.like(1), base, base.like(1)
    outside = (exponent < 0).apply("logical_or", exponent.like(63) < exponent)
    bits = outside.select(exponent.apply("bitwise_and", 1) + 62, exponent)
    for bit in range(6):
        result = result * bits.apply("bitwise_and", 1 << bit).cast("bool").select(square, one)
        square = square * square
    fraction = (exponent < 0).apply("logical_and", base.apply("abs").apply("not_equal", 1))
    return fraction.select(base.like(0), result)


@lowers("nn.leakyrelu")
def _leaky_relu(lowering: Lowering, call: Call, x: View) -> View:
    return lowering.program.compute(
        lambda value: (value < 0).select(value * float(call.attrs.alpha), value), x
    )


@lowers("nn.batch_norm")
def _batch_norm(
    lowering: Lowering, call: Call, x: View, gamma: View, beta: View, mean: View, variance: View
) -> tuple[View, ...]:
    """Folds to one multiply-add, which the kernel before applies to results that are still in registers."""
    compute, epsilon = lowering.program.compute, float(call.attrs.epsilon)
    scale = compute(lambda g, v: g / (v + epsilon).apply("sqrt"), gamma, variance)
    shift = compute(lambda b, m, s: b - m * s, beta, mean, scale)
    scale, shift = (along(view, x, int(call.attrs.axis)) for view in (scale, shift))
    return compute(lambda value, s, t: value * s + t, x, scale, shift), mean, variance


@lowers("quantize")
def _quantize(lowering: Lowering, call: Call, x: View, scale: View, zero: View) -> View:
    compute, limits = lowering.program.compute, np.iinfo(call.dtype)
    scale, zero = (along(view, x, int(call.attrs.axis)) for view in (scale, zero))
    zero = compute(lambda value: value.cast(x.dtype), zero)

    def stored(scaled: Value, offset: Value) -> Value:
        return (scaled.apply("round") + offset).clip(limits.min, limits.max).cast(call.dtype)

    if not scale.buffer.static:
        # A scale that follows from the range of the values puts many of them at ties.
        divisor = compute(
            lambda s: (s.apply("abs") < np.finfo(s.dtype).tiny).select(s.like(math.inf), s), scale
        )
        return compute(lambda value, step, offset: stored(value / step, offset), x, divisor, zero)
    # Multiplying is several times faster than dividing, and can differ only where rounding is all but tied.
    inverse = compute(lambda s: (s.apply("abs") < np.finfo(s.dtype).tiny).select(s.like(0), 1 / s), scale)
    return compute(lambda value, factor, offset: stored(value * factor, offset), x, inverse, zero)


@lowers("dequantize")
def _dequantize(lowering: Lowering, call: Call, x: View, scale: View, zero: View) -> View:
    scale, zero = (along(view, x, int(call.attrs.axis)) for view in (scale, zero))
    return lowering.decode(Encoded(x, zero, scale, call.dtype))


def along(vector: View, like: View, axis: int) -> View:
    """A scalar, or a vector that lies along one axis, broadcast to a tensor's shape."""
    if vector.size == 1:
        return vector.splice(0, vector.rank).broadcast(like.shape)
    return vector.splice(1, 1, [1] * (like.rank - 1 - axis % like.rank)).broadcast(like.shape)
