"""Elementwise operators that TVM's importer lacks, gets wrong, or would leave in loops of their own."""

from functools import reduce

import numpy as np
from tvm import relax

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.node import Expr, Node, converts, dtype, shape

_FOLDS = {"Sum": relax.op.add, "Mean": relax.op.add, "Max": relax.op.maximum, "Min": relax.op.minimum}


@converts(*_FOLDS)
def _fold(node: Node) -> Expr:
    count, operator = len(node.inputs), node.proto.op_type
    result = reduce(_FOLDS[operator], (node[position] for position in range(count)))
    return relax.op.divide(result, relax.const(count, dtype(node[0]))) if operator == "Mean" else result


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
    exponent = node.inputs[1].astype(dtype(node[0])) if isinstance(node.inputs[1], np.ndarray) else None
    return relax.op.power(
        node[0],
        relax.op.astype(node[1], dtype(node[0]))
        if exponent is None
        else relax.const(exponent, exponent.dtype.name),
    )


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
    """Of integers. It has the divisor's sign, unless `fmod`."""
    x, y, zero = node[0], node[1], node.number(0)
    if "float" in dtype(x):
        return None
    rest = node.emit(x - x / y * y)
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
def _dropout(node: Node) -> None:
    if node.known(2) and node.known(1, 0.5):
        raise CompileError("it is in training mode. Export the model in eval mode.")
