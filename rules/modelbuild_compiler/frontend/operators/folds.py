"""`Col2Im` and the positions of `MaxPool`'s results. Both look up each window's taps, one axis at a time."""

from collections.abc import Sequence
from math import prod

from tvm import relax

from modelbuild_compiler.frontend.node import Expr, Node, converts, numbered, positions, shape, tensor
from modelbuild_compiler.sizes import Extent
from modelbuild_compiler.validity import require_equal


@converts("Col2Im")
def _overlap_add(node: Node) -> Expr:
    """Each result sums the taps that fall on it, so that nothing is scattered."""
    (images, rows, blocks), space, kernel = shape(node[0]), node.known(1), node.known(2)
    rank, channels = len(space), rows // prod(kernel)
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.get("pads") or [0] * 2 * rank
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]
    counts = [(space[a] + pads[a] + pads[rank + a] - spans[a]) // strides[a] + 1 for a in range(rank)]
    require_equal(prod(counts), blocks)
    x = relax.op.reshape(node[0], [images, channels, *kernel, *counts])
    x = relax.op.permute_dims(x, [0, 1, *(2 + a + side for a in range(rank) for side in (0, rank))])
    x = relax.op.reshape(x, [images, channels, *(k * count for k, count in zip(kernel, counts, strict=True))])
    for a in range(rank):
        after = [1] * (rank - 1 - a)
        stride, dilation, count = map(tensor, (strides[a], dilations[a], counts[a]))
        places = node.emit(numbered([space[a], *after]) + tensor(pads[a]))
        window = node.emit(places / stride - numbered([-(-spans[a] // strides[a]), 1, *after]))
        offset = node.emit(places - window * stride)
        tap = node.emit(offset / dilation)
        is_tap = relax.op.logical_and(relax.op.equal(tap * dilation, offset), tap < tensor(kernel[a]))
        is_window = relax.op.logical_and(window >= tensor(0), window < count)
        sources = relax.op.reshape(tap * count + window, shape(window)[:2])
        terms = relax.op.take(x, sources, 2 + a, mode="clip")
        falls = relax.op.logical_and(is_tap, is_window)
        x = node.emit(relax.op.sum(relax.op.where(falls, terms, node.number(0)), [2 + a]))
    return x


def peak_positions(node: Node, counts: Sequence[Extent], *geometry: Sequence[int]) -> Expr:
    """Where in the flattened input each window's first peak is. `geometry`: strides, dilations and pads."""
    (images, channels, *space), kernel = shape(node[0]), node.get("kernel_shape")
    rank, zero, x, tables = len(space), tensor(0), node[0], []
    columns = zip(space, counts, kernel, *geometry, strict=False)
    for axis, (size, count, taps, stride, dilation, before) in enumerate(columns):
        starts, step = node.emit(numbered([count, 1]) * tensor(stride) - tensor(before)), tensor(dilation)
        # A tap in the padding gives way to the nearest that is not.
        first = relax.op.maximum(tensor(dilation - 1) - starts, zero) / step
        last = (tensor(size - 1) - starts) / step
        tables.append(
            node.emit(starts + relax.op.minimum(relax.op.maximum(positions(taps), first), last) * step)
        )
        x = relax.op.take(x, tables[-1], 2 + 2 * axis, mode="clip")
    x = relax.op.permute_dims(x, [0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 3 + 2 * rank, 2)])
    best = node.emit(
        relax.op.argmax(relax.op.reshape(x, [images, channels, *counts, prod(kernel)]), 2 + rank)
    )
    found = numbered([images, channels, *[1] * rank]) * tensor(prod(space))
    for axis, (table, count, taps) in enumerate(zip(tables, counts, kernel, strict=True)):
        tap, outer = (best / tensor(prod(kernel[start:])) for start in (axis + 1, axis))
        entry = (numbered([count, *[1] * (rank - 1 - axis)]) - outer) * tensor(taps) + tap
        pitch = prod(space[:axis] if node.get("storage_order") else space[axis + 1 :])
        found = found + relax.op.take(relax.op.reshape(table, [count * taps]), entry, 0) * tensor(pitch)
    return found
