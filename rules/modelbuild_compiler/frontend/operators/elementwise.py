"""Elementwise operators that TVM's importer lacks, gets wrong, or would leave in loops of their own."""

from functools import reduce

import numpy as np
from onnx import helper
from tvm import relax

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.node import Expr, Node, converts, dtype, shape
from modelbuild_compiler.frontend.primitives import primitive


@converts("Sum", "Mean")
def _sum(node: Node) -> Expr:
    count = len(node.inputs)
    total = reduce(relax.op.add, (node[position] for position in range(count)))
    return relax.op.divide(total, node.number(count)) if node.proto.op_type == "Mean" else total


@converts("Max", "Min")
def _extreme(node: Node) -> Expr:
    """`maximum` and `minimum` pass on a NaN only in their first operand."""
    operator = relax.op.maximum if node.proto.op_type == "Max" else relax.op.minimum

    def is_number(position: int) -> bool:
        value = node.inputs[position]
        return "float" not in dtype(value) or (isinstance(value, np.ndarray) and not np.isnan(value).any())

    first, *others = sorted(range(len(node.inputs)), key=is_number)
    result = node[first]
    for position in others:
        result = operator(result, node[position])
        if not is_number(position):
            result = relax.op.where(relax.op.isnan(node[position]), node[position], result)
    return result


@converts("Clip")
def _clip(node: Node) -> Expr:
    x = node[0]
    for position, name, operator in ((1, "min", relax.op.maximum), (2, "max", relax.op.minimum)):
        if node.has(position) or name in node.attributes:
            x = operator(
                x, node[position] if node.has(position) else relax.const(node.get(name), dtype(node[0]))
            )
    return x


@converts("Pow")
def _power(node: Node) -> Expr:
    exponent, kind = node.inputs[1], dtype(node[0])
    known = isinstance(exponent, np.ndarray)
    if "int" in kind and "float" in dtype(exponent) and not (known and (exponent % 1 == 0).all()):
        return relax.op.astype(relax.op.power(*(relax.op.astype(node[n], "float64") for n in (0, 1))), kind)
    return relax.op.power(
        node[0], relax.const(exponent.astype(kind), kind) if known else relax.op.astype(node[1], kind)
    )


@converts("Elu", "Selu")
def _exponential_unit(node: Node) -> Expr:
    x, scaled = node[0], node.proto.op_type == "Selu"
    alpha = node.get("alpha", 1.6732631921768188 if scaled else 1.0)
    result = node.number(-alpha) * relax.op.nn.relu(node.number(1) - relax.op.exp(x)) + relax.op.nn.relu(x)
    return node.number(node.get("gamma", 1.0507010221481323)) * result if scaled else result


@converts("Expm1")
def _exponential_less_one(node: Node) -> Expr:
    """Kahan's: near 0, the logarithm of the rounded power tells how far it was rounded."""
    x, one = node[0], node.number(1)
    power = node.emit(relax.op.exp(x))
    near = relax.op.where(relax.op.equal(power, one), x, (power - one) * (x / relax.op.log(power)))
    return relax.op.where(relax.op.abs(x) < one, near, power - one)


@converts("Log1p")
def _logarithm_of_one_more(node: Node) -> Expr:
    """Near 0, the rounded sum tells how far it was rounded."""
    x, one = node[0], node.number(1)
    total = node.emit(x + one)
    logarithm = node.emit(relax.op.log(total))
    near = relax.op.where(relax.op.equal(total, one), x, logarithm * (x / (total - one)))
    return relax.op.where(relax.op.abs(x) < one, near, logarithm)


@converts("BitCast")
def _same_bits(node: Node) -> Expr:
    source, target = np.dtype(dtype(node[0])), helper.tensor_dtype_to_np_dtype(node.get("to"))
    # float16 has been widened, and is the one type that the importer holds in more bits than it has.
    x = relax.op.astype(node[0], "float16") if (source, target.itemsize) == ("float32", 2) else node[0]
    if "bool" in (source, target):
        return relax.op.astype(x, target.name)
    return primitive(node.builder, "bits", [x], shape(node[0]), target.name)


@converts("ThresholdedRelu")
def _thresholded(node: Node) -> Expr:
    return relax.op.where(node[0] > node.number(node.get("alpha", 1)), node[0], node.number(0))


@converts("Shrink")
def _shrink(node: Node) -> Expr:
    kind = dtype(node[0]) if "float" in dtype(node[0]) else "float64"
    x, limit, bias = (
        relax.op.astype(node[0], kind),
        node.get("lambd", 0.5),
        relax.const(node.get("bias", 0), kind),
    )
    above = relax.op.where(x > relax.const(limit, kind), x - bias, relax.const(0, kind))
    return relax.op.astype(relax.op.where(x < relax.const(-limit, kind), x + bias, above), dtype(node[0]))


@converts("BitShift")
def _shift(node: Node) -> Expr:
    """A shift by less than 0, or by the type's width or more, leaves only what the sign would fill in."""
    x, amount, zero = node[0], node[1], node.number(0)
    last, left = node.number(8 * np.dtype(dtype(x)).itemsize - 1), node.get("direction") == "LEFT"
    inside = node.emit(relax.op.logical_and(amount >= zero, amount <= last))
    shifted = (relax.op.left_shift if left else relax.op.right_shift)(x, relax.op.where(inside, amount, last))
    return relax.op.where(inside, shifted, zero) if left or dtype(x).startswith("u") else shifted


@converts("PRelu")
def _prelu(node: Node) -> Expr:
    x = node[0]
    return relax.op.where(relax.op.less(x, relax.const(0, dtype(x))), relax.op.multiply(x, node[1]), x)


@converts("Celu")
def _celu(node: Node) -> Expr:
    x, alpha = node[0], node.number(node.get("alpha", 1))
    return relax.op.where(
        relax.op.less(x, node.number(0)), alpha * (relax.op.exp(x / alpha) - node.number(1)), x
    )


@converts("Sign")
def _sign(node: Node) -> Expr:
    x = node[0]
    return relax.op.where(relax.op.greater(x, node.number(0)), node.number(1), _negative_sign(node))


def _negative_sign(node: Node) -> Expr:
    """-1 for what is negative. Zeros and NaN stay."""
    unsigned = dtype(node[0]).startswith("u")
    return (
        node[0]
        if unsigned
        else relax.op.where(relax.op.less(node[0], node.number(0)), node.number(-1), node[0])
    )


@converts("IsInf")
def _is_infinite(node: Node) -> Expr:
    ends = [
        np.inf if node.get("detect_positive", 1) else np.nan,
        -np.inf if node.get("detect_negative", 1) else np.nan,
    ]
    return relax.op.logical_or(*(relax.op.equal(node[0], node.number(end)) for end in ends))


@converts("Mod")
def _remainder(node: Node) -> Expr:
    """It has the divisor's sign, unless `fmod`."""
    x, y, zero = node[0], node[1], node.number(0)
    rest = node.emit(relax.op.mod(x, y) if "float" in dtype(x) else x - x / y * y)
    opposed = relax.op.not_equal(relax.op.less(rest, zero), relax.op.less(y, zero))
    wraps = relax.op.logical_and(relax.op.not_equal(rest, zero), opposed)
    return rest if node.get("fmod") else relax.op.where(wraps, rest + y, rest)


@converts("Trilu")
def _triangle(node: Node) -> Expr:
    rows, columns = (np.arange(size, dtype="int32") for size in shape(node[0])[-2:])
    diagonal = np.clip(node.scalar(1, 0), -len(rows), len(columns))
    compare = relax.op.less_equal if node.get("upper", 1) else relax.op.greater_equal
    kept = compare(relax.const(rows[:, None] + diagonal, "int32"), relax.const(columns, "int32"))
    return relax.op.where(kept, node[0], node.number(0))


@converts("Dropout")
def _dropout(node: Node) -> list[Expr]:
    if node.known(2) and node.known(1, 0.5):
        raise CompileError("it is in training mode. Export the model in eval mode.")
    return [node.inputs[0], np.ones(shape(node[0]), "bool")]
