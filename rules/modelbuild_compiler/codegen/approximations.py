"""Vectorized float32 functions. LLVM would call libm once for each lane.

The coefficients are minimax fits. Every function has a relative error below 5e-7, and passes NaN on.
"""

import math
from collections.abc import Sequence

from tvm import tirx

from modelbuild_compiler.codegen.writer import Expr, Writer, cast, lanes_of, number, vector

_EXP = (1.0, 1.0, 0.500000008, 0.166665168, 0.0416662695, 0.00836908349, 0.00139460958)
_EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272)
# An odd function is x * P(x²) / Q(x²) up to a limit, from which on it rounds to ±1.
_ERF = (
    3.9,
    (1.12837915, 0.189668963, 0.0526683419, 0.00373843201, 0.00028506309, 2.0664425e-06),
    (1.0, 0.501422523, 0.113819821, 0.0149144491, 0.00115739513, 3.82697506e-05),
)
_TANH = (
    9.0,
    (0.999999979, 0.133810181, 0.00349557916, 2.06089355e-05, 1.33544587e-08),
    (1.0, 0.467143336, 0.025876948, 0.000328562019, 7.77647521e-07),
)
# ln 2 in two parts, of which the first times any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds a float to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**23
_MANTISSA_BITS = 23


def exp(writer: Writer, x: Expr) -> Expr:
    """Results below 2e-38 are 0, so masked attention scores give no denormals."""
    x = writer.let(_clamp(x, -87.5, 89.2))
    # The power of two is one too small and the polynomial doubled, so that the largest floats are reached.
    rounded = writer.let(x * number(math.log2(math.e), x) + number(_ROUNDER + 126, x))
    exponent = writer.let(rounded - number(_ROUNDER + 126, x))
    rest = writer.let(exponent * number(-_LN2_LOW, x) + (exponent * number(-_LN2_HIGH, x) + x))
    bits = _reinterpret(rounded, "int32")
    power = _reinterpret(bits << number(_MANTISSA_BITS, bits), "float32")
    return writer.let(_polynomial([2 * coefficient for coefficient in _EXP], rest) * power)


def decay(writer: Writer, x: Expr) -> Expr:
    """exp of what is at most 0. Its error is below 3e-7 of 1, which is the precision that a softmax needs."""
    x, factor = writer.let(tirx.Max(number(-88.0, x), x)), number(math.log2(math.e), x)
    rounded = writer.let(x * factor + number(_ROUNDER + 127, x))
    rest = writer.let(x * factor + writer.let(number(_ROUNDER + 127, x) - rounded))
    bits = _reinterpret(rounded, "int32")
    power = _reinterpret(bits << number(_MANTISSA_BITS, bits), "float32")
    return writer.let(_polynomial(_EXP2, rest) * power)


def sigmoid(writer: Writer, x: Expr) -> Expr:
    return tirx.Div(number(1, x), exp(writer, number(0, x) - x) + number(1, x))


def erf(writer: Writer, x: Expr) -> Expr:
    return _saturating(writer, x, *_ERF)


def tanh(writer: Writer, x: Expr) -> Expr:
    return _saturating(writer, x, *_TANH)


def log(writer: Writer, x: Expr) -> Expr:
    """With x = m * 2**e and m near 1, this is e * ln 2 + 2 * atanh((m - 1) / (m + 1))."""
    x = writer.let(x)
    denormal = writer.let(x < number(2.0**-126, x))
    bits = writer.let(_reinterpret(tirx.Select(denormal, x * number(2.0**24, x), x), "int32"))
    shift, root_half = number(_MANTISSA_BITS, bits), number(0x3F3504F3, bits)
    exponent = writer.let((bits - root_half) >> shift)
    mantissa = writer.let(_reinterpret(bits - (exponent << shift), "float32"))
    ratio = writer.let(tirx.Div(mantissa - number(1, x), mantissa + number(1, x)))
    series = _polynomial([2 / odd for odd in range(1, 10, 2)], writer.let(ratio * ratio))
    scale = cast(exponent, "float32") - tirx.Select(denormal, number(24, x), number(0, x))
    finite = tirx.Select(x < number(math.inf, x), ratio * series + scale * number(math.log(2), x), x)
    undefined = tirx.Select(tirx.EQ(x, number(0, x)), number(-math.inf, x), number(math.nan, x))
    return tirx.Select(x > number(0, x), finite, undefined)


def _saturating(writer: Writer, x: Expr, limit: float, top: Sequence[float], bottom: Sequence[float]) -> Expr:
    x = writer.let(x)
    square = writer.let(x * x)
    ratio = tirx.Div(x * _polynomial(top, square), _polynomial(bottom, square))
    # Exactly ±1 far out, or x * (1 + erf(x)) would grow with a very negative x.
    return tirx.Select(square > number(limit * limit, x), _clamp(x, -1, 1), ratio)


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    result = number(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + number(coefficient, x)
    return result


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return tirx.Min(number(high, x), tirx.Max(number(low, x), x))


def _reinterpret(x: Expr, dtype: str) -> Expr:
    return tirx.reinterpret(vector(dtype, lanes_of(x)), x)
