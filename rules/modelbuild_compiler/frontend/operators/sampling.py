"""`GridSample` and `DeformConv`, as weighted look-ups. TVM's own lose digits, and fail on axes of one."""

from itertools import product
from math import prod
from typing import NamedTuple

from tvm import relax

from modelbuild_compiler.frontend.node import Expr, Node, converts, dtype, numbered, shape, tensor
from modelbuild_compiler.frontend.operators.convolutions import by_channel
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
        _taps(node, _in_pixels(node, relax.op.take(grid, tensor(rank - 1 - axis), 3), size), size)
        for axis, size in enumerate(space)
    ]
    return relax.op.reshape(_interpolated(node, flat, space, axes), [images, channels, *places])


@converts("DeformConv")
def _deformable_convolution(node: Node) -> Expr:
    """Samples the input at every tap of every window, and multiplies those columns by the weights."""
    (images, channels, *space), (filters, depth, *kernel) = shape(node[0]), shape(node[1])
    rank, places, taps = len(space), shape(node[2])[2:], prod(kernel)
    shifts, groups, count = node.get("offset_group", 1), node.get("group", 1), prod(shape(node[2])[2:])
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.get("pads") or [0] * rank
    offsets = node.emit(relax.op.reshape(node[2], [images * shifts, *kernel, rank, *places]))
    axes = []
    for axis, size in enumerate(space):
        after = [1] * (rank - 1 - axis)
        regular = numbered([kernel[axis], *after, *[1] * rank]) * tensor(dilations[axis])
        regular = regular + numbered([places[axis], *after]) * tensor(strides[axis]) - tensor(pads[axis])
        centre = relax.op.take(offsets, tensor(axis), 1 + rank) + relax.op.astype(regular, dtype(offsets))
        axes.append(_taps(node, relax.op.reshape(centre, [images * shifts, 1, taps * count]), size))
    flat = node.emit(relax.op.reshape(node[0], [images * shifts, channels // shifts, prod(space)]))
    columns = _interpolated(node, flat, space, axes)
    if node.has(4):
        columns = columns * relax.op.reshape(node[4], [images * shifts, 1, taps * count])
    result = relax.op.matmul(
        relax.op.reshape(node[1], [groups, filters // groups, depth * taps]),
        relax.op.reshape(columns, [images, groups, depth * taps, count]),
    )
    result = node.emit(relax.op.reshape(result, [images, filters, *places]))
    return result + by_channel(node[3], result) if node.has(3) else result


def _interpolated(node: Node, flat: Expr, space: list[Extent], axes: list[list[_Tap]]) -> Expr:
    """Of images [N, C, positions], at taps [N, 1, places] along each axis."""
    terms, sizes = [], [*shape(flat)[:2], shape(axes[0][0].position)[2]]
    for taps in product(*axes):
        offset = tensor(0)
        for tap, size in zip(taps, space, strict=True):
            offset = offset * tensor(size) + tap.position
        value = relax.op.gather_elements(flat, relax.op.broadcast_to(offset, sizes), 2)
        for tap in taps:
            value = value * tap.weight
            value = value if tap.is_inside is None else relax.op.where(tap.is_inside, value, node.number(0))
        terms.append(node.emit(value))
    return sum(terms[1:], terms[0])


def _in_pixels(node: Node, given: Expr, size: Extent) -> Expr:
    half, one, last, whole = (tensor(value, dtype(node[0])) for value in (0.5, 1, size - 1, size))
    return (given + one) * half * last if node.get("align_corners") else ((given + one) * whole - one) * half


def _taps(node: Node, centre: Expr, size: Extent) -> list[_Tap]:
    kind, mode, padding = dtype(node[0]), node.get("mode", "linear"), node.get("padding_mode", "zeros")
    zero, half, one, last = (node.emit(tensor(value, kind)) for value in (0, 0.5, 1, size - 1))
    aligned = node.get("align_corners", 0)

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
