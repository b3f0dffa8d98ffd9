"""`GridSample`, as weighted look-ups. TVM's own loses digits, and fails on an axis of one element."""

from itertools import product
from math import prod
from typing import NamedTuple

from tvm import relax

from modelbuild_compiler.frontend.node import Expr, Node, converts, dtype, shape, tensor
from modelbuild_compiler.frontend.operators.ranged_resize import cubic_weight
from modelbuild_compiler.sizes import Extent, larger


class _Tap(NamedTuple):
    position: Expr
    weight: Expr
    #: Whether it lies in the image. None if the padding has brought it there.
    is_inside: Expr | None


@converts("GridSample")
def _grid_sample(node: Node) -> Expr:
    (images, channels, *space), (_, *places, rank) = shape(node[0]), shape(node[1])
    flat = node.emit(relax.op.reshape(node[0], [images, channels, prod(space)]))
    grid = node.emit(relax.op.reshape(relax.op.astype(node[1], dtype(flat)), [images, 1, prod(places), rank]))
    axes = [
        _taps(node, node.emit(relax.op.take(grid, tensor(rank - 1 - axis), 3)), size)
        for axis, size in enumerate(space)
    ]
    terms = []
    for taps in product(*axes):
        offset = tensor(0)
        for tap, size in zip(taps, space, strict=True):
            offset = offset * tensor(size) + tap.position
        value = relax.op.gather_elements(
            flat, relax.op.broadcast_to(offset, [images, channels, prod(places)]), 2
        )
        for tap in taps:
            value = value * tap.weight
            value = value if tap.is_inside is None else relax.op.where(tap.is_inside, value, node.number(0))
        terms.append(node.emit(value))
    return relax.op.reshape(sum(terms[1:], terms[0]), [images, channels, *places])


def _taps(node: Node, given: Expr, size: Extent) -> list[_Tap]:
    kind, mode, padding = dtype(given), node.get("mode", "linear"), node.get("padding_mode", "zeros")
    zero, half, one, last = (node.emit(tensor(value, kind)) for value in (0, 0.5, 1, size - 1))
    aligned = node.get("align_corners", 0)
    centre = (given + one) * half * last if aligned else ((given + one) * tensor(size, kind) - one) * half

    def clamped(x: Expr) -> Expr:
        return node.emit(relax.op.minimum(relax.op.maximum(x, zero), last))

    def padded(x: Expr) -> Expr:
        if padding != "reflection":
            return clamped(x)
        start = zero if aligned else relax.op.negative(half)
        period = tensor(2 * larger(1, size - bool(aligned)), kind)
        rest = node.emit(x - start - relax.op.floor((x - start) / period) * period)
        return clamped(relax.op.minimum(rest, period - rest) + start)

    def tap(source: Expr, weight: Expr) -> _Tap:
        source = node.emit(source)
        is_inside = node.emit(relax.op.equal(source, clamped(source))) if padding == "zeros" else None
        return _Tap(node.emit(relax.op.astype(padded(source), "int64")), node.emit(weight), is_inside)

    if mode == "nearest":
        return [tap(relax.op.round(centre if padding == "zeros" else padded(node.emit(centre))), one)]
    floor = node.emit(relax.op.floor(centre := node.emit(centre)))
    fraction = node.emit(centre - floor)
    if "linear" in mode:
        return [tap(floor, one - fraction), tap(floor + one, fraction)]
    distances = {n: node.emit(relax.op.abs(fraction - tensor(n, kind))) for n in range(-1, 3)}
    return [
        tap(floor + tensor(n, kind), cubic_weight(node, d, near=n in (0, 1))) for n, d in distances.items()
    ]
