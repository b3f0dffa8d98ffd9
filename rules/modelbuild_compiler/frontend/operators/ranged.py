"""Operators whose converters need numbers, for when a shape that they are given varies.

What would be out of bounds at some sizes is refused here, so that no library has to check it as it runs.
"""

from itertools import accumulate
from math import prod

import numpy as np
from onnx import numpy_helper
from tvm import relax

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.extents import sliced
from modelbuild_compiler.frontend.node import (
    CONVERTERS,
    Expr,
    Node,
    Sizes,
    converts_ranged,
    dtype,
    positions,
    shape,
    tensor,
)
from modelbuild_compiler.frontend.sizing import Ratio
from modelbuild_compiler.sizes import Extent, bounds, larger, smaller, upper, varies
from modelbuild_compiler.validity import agreed_shape, require, require_equal

_BROADCASTING = """
Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean
Min Mod Mul Or PRelu Pow Sub Sum Where Xor
"""


def _reshaped(node: Node, extents: list[Extent]) -> Expr:
    require_equal(prod(shape(node[0])), prod(extents))
    return relax.op.reshape(node[0], relax.ShapeExpr(extents))


@converts_ranged("Reshape")
def _reshape(node: Node) -> Expr:
    before, extents = shape(node[0]), node.known(1, node.get("shape"))
    if not node.get("allowzero"):
        extents = [before[axis] if extent == 0 else extent for axis, extent in enumerate(extents)]
    if -1 in extents:
        extents[extents.index(-1)] = prod(before) // -prod(extents)
    return _reshaped(node, extents)


@converts_ranged("Flatten")
def _flatten(node: Node) -> Expr:
    extents, axis = shape(node[0]), node.get("axis", 1)
    return _reshaped(node, [prod(extents[:axis]), prod(extents[axis:])])


@converts_ranged("Squeeze")
def _squeeze(node: Node) -> Expr:
    extents, axes = shape(node[0]), node.known(1, node.get("axes"))
    if axes is None:
        for low, high in (bounds(extent) for extent in extents if varies(extent)):
            if low <= 1 <= high:
                raise CompileError("it drops every axis of size 1, so its rank would vary. Name the axes.")
        axes = [axis for axis, extent in enumerate(extents) if extent == 1]
    dropped = [axis % len(extents) for axis in np.ravel(axes)]
    return _reshaped(node, [extent for axis, extent in enumerate(extents) if axis not in dropped])


@converts_ranged("Expand")
def _expand(node: Node) -> Expr:
    wanted = [1 if extent == -1 else extent for extent in node.known(1)]
    return relax.op.broadcast_to(node[0], agreed_shape(shape(node[0]), wanted))


@converts_ranged("ConstantOfShape")
def _filled(node: Node) -> Expr:

    value = numpy_helper.to_array(node.get("value")) if node.get("value") else np.zeros(1, "float32")
    return relax.op.broadcast_to(tensor(value.reshape(())), node.known(0))


@converts_ranged("Range")
def _range(node: Node) -> Expr:
    if not all(isinstance(value, Sizes | np.ndarray) for value in node.inputs):
        return None

    kind, (start, limit, delta) = dtype(node.inputs[0]), (node.scalar(n) for n in range(3))
    if "float" in kind:
        first, last = (start, limit) if not isinstance(delta, float) or delta > 0 else (limit, start)
        span = Ratio.of(last, kind).combined("Sub", Ratio.of(first, kind))
        count = span.combined("Div", Ratio.of(abs(delta) if isinstance(delta, float) else delta, kind))
        count = count.whole("Ceil")
    else:
        count = -((start - limit) // delta)
    start, delta = (relax.op.reshape(node[n], []) for n in (0, 2))
    return relax.op.add(relax.op.multiply(positions(larger(0, count), kind), delta), start)


def part(x: Expr, axis: int, start: Extent, count: Extent, step: int = 1) -> Expr:
    """A slice that is known to be in bounds."""
    if step > 0:
        return relax.op.strided_slice(x, [axis], [start], [start + count * step], [step], assume_inbound=True)
    flipped = relax.op.flip(x, axis)
    first = shape(x)[axis] - 1 - start
    return relax.op.strided_slice(
        flipped, [axis], [first], [first - count * step], [-step], assume_inbound=True
    )


@converts_ranged("Slice")
def _slice(node: Node) -> list[Expr] | None:
    if not (node.is_known(1) and node.is_known(2)):
        return None
    x, extents = node[0], shape(node[0])
    starts, stops = node.known(1, node.get("starts")), node.known(2, node.get("ends"))
    axes, steps = node.known(3, node.get("axes", range(len(starts)))), node.known(4, [1] * len(starts))
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        size = extents[axis]
        step = max(-upper(size) - 1, min(int(step), upper(size) + 1))
        # Going backwards, a start before the first element is the first element.
        start = larger(start, -size) if step < 0 else start
        x = node.emit(part(x, axis % len(extents), *sliced(size, start, stop, step), step))
    return [x]


@converts_ranged("Split")
def _split(node: Node) -> list[Expr]:
    axis, count = node.get("axis", 0) % len(shape(node[0])), len(node.proto.output)
    size, lengths = shape(node[0])[axis], node.known(1, node.get("split"))
    if not lengths:
        each = -(-size // count)
        lengths = [each] * (count - 1) + [size - each * (count - 1)]
    require_equal(size, sum(lengths))
    starts = accumulate(lengths, initial=0)
    return [part(node[0], axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@converts_ranged("Concat")
def _concat(node: Node) -> None:
    first, *others = (shape(value) for value in node.inputs)
    for other in others:
        for axis, (left, right) in enumerate(zip(first, other, strict=True)):
            if axis != node.get("axis", 0) % len(first):
                require_equal(left, right)


@converts_ranged(*_BROADCASTING.split())
def _broadcasting(node: Node) -> None:
    agreed_shape(*map(shape, node.inputs))


@converts_ranged("Conv", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool")
def _sliding(node: Node) -> Expr:
    """A window has to fit at least once, unless the axis may be empty."""
    results = CONVERTERS[node.proto.op_type](node)
    result, *others = map(node.emit, results if isinstance(results, list) else [results])
    for size, count in zip(shape(node[0])[2:], shape(result)[2:], strict=True):
        require(count - smaller(size, 1), f"its window does not fit in {size} elements")
    return [result, *others]


@converts_ranged("MatMul", "MatMulInteger")
def _matmul(node: Node) -> None:
    left, right = (shape(value) for value in node.inputs[:2])
    require_equal(left[-1], right[max(-2, -len(right))])
    agreed_shape(left[:-2], right[:-2])


@converts_ranged("Gather")
def _gather(node: Node) -> Expr:
    axis, indices = node.get("axis", 0), node.inputs[1]
    if not varies(size := shape(node[0])[axis]):
        return None
    if isinstance(indices, np.ndarray) and indices.size:
        farthest = int(max(indices.max(), -1 - indices.min()))
        require(size - 1 - farthest, f"an axis of {size} elements is too short for its index")
    return relax.op.take(node[0], node[1], axis, mode="wrap")


@converts_ranged("Pad")
def _pad(node: Node) -> Expr:
    x, mode, amounts = node[0], node.get("mode", "constant"), node.known(1, node.get("pads"))
    if mode == "constant" and not varies(*amounts):
        return None
    for position, axis in enumerate(node.known(3, range(len(shape(x))))):
        (before, after), axis = amounts[position :: len(amounts) // 2], axis % len(shape(x))
        if before == after == 0:
            continue
        start = larger(0, -before)
        size = shape(x)[axis] - start + smaller(0, after)
        require(size - (mode != "constant"), f"too little is left of an axis of {shape(x)[axis]} elements")
        x, before, after = node.emit(part(x, axis, start, size)), larger(0, before), larger(0, after)
        if mode == "constant":
            fill = relax.op.reshape(node[2], []) if node.has(2) else node.number(0)
            ends = [
                relax.op.broadcast_to(fill, [*shape(x)[:axis], n, *shape(x)[axis + 1 :]])
                for n in (before, after)
            ]
            x = node.emit(relax.op.concat([ends[0], x, ends[1]], axis))
        else:
            sources = relax.op.subtract(positions(before + size + after), tensor(before))
            x = node.emit(relax.op.take(x, _folded(sources, size, mode), axis))
    return x


def _folded(sources: Expr, size: Extent, mode: str) -> Expr:
    """Positions beyond the ends of an axis, brought inside it."""
    if mode == "edge":
        return relax.op.minimum(relax.op.maximum(sources, tensor(0)), tensor(size - 1))
    period = tensor(size if mode == "wrap" else larger(1, 2 * size - 2))
    # The division goes towards 0, and `take` counts a negative position from the end.
    sources = sources if mode == "wrap" else relax.op.abs(sources)
    rest = sources - sources / period * period
    return rest if mode == "wrap" else relax.op.minimum(rest, period - rest)


@converts_ranged("Trilu")
def _triangle(node: Node) -> Expr:
    rows, columns = (positions(size, "int32") for size in shape(node[0])[-2:])
    diagonal = node.scalar(1, 0)
    diagonal = diagonal if varies(diagonal) else max(-(1 << 30), min(diagonal, 1 << 30))
    compare = relax.op.less_equal if node.get("upper", 1) else relax.op.greater_equal
    kept = compare(relax.op.expand_dims(rows, 1) + tensor(diagonal, "int32"), columns)
    return relax.op.where(kept, node[0], node.number(0))


@converts_ranged("TopK")
def _top_k(node: Node) -> None:
    if node.is_known(1):
        size, count = shape(node[0])[node.get("axis", -1)], node.scalar(1, node.get("k"))
        require(size - count, f"it takes {count} of {size} elements")


@converts_ranged("Dropout")
def _dropout(node: Node) -> list[Expr]:
    if node.known(2) and node.known(1, 0.5):
        raise CompileError("it is in training mode. Export the model in eval mode.")
    return [node[0], relax.op.broadcast_to(tensor(1, "bool"), shape(node[0]))]


@converts_ranged("Softmax", "LogSoftmax")
def _old_softmax(node: Node) -> Expr:
    """Before opset 13, all axes from `axis` on are one."""
    if node.opset >= 13:
        return None
    function = relax.op.nn.softmax if node.proto.op_type == "Softmax" else relax.op.nn.log_softmax
    return relax.op.reshape(function(_flatten(node), -1), shape(node[0]))
