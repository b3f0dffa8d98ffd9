"""Gathers and scatters. No index, however far out of range, makes a library read or write out of bounds."""

from math import prod

import numpy as np
from tvm import relax

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.extents import sliced
from modelbuild_compiler.frontend.node import Expr, Node, converts, dtype, filled, numbered, shape, tensor
from modelbuild_compiler.frontend.operators import counted
from modelbuild_compiler.frontend.operators.ranged import part
from modelbuild_compiler.validity import require_within


@converts("Slice")
def _slice(node: Node) -> list[Expr]:
    """As in Python, except that going backwards, a start before the first element is the first element."""
    if not (node.is_known(1) and node.is_known(2)):
        return _computed_slice(node)
    x, sizes = node.inputs[0], shape(node.inputs[0])
    starts, stops = node.known(1, node.get("starts")), node.known(2, node.get("ends"))
    axes, steps = node.known(3, node.get("axes", range(len(starts)))), node.known(4, [1] * len(starts))
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        size = sizes[axis]
        kept = range(size)[max(start, -size) : stop : step]
        if isinstance(x, np.ndarray):
            x = np.take(x, np.array(kept, "int64"), axis)
        else:
            end = kept.stop if kept.stop >= 0 else -size - 1
            x = relax.op.strided_slice(
                x, [axis % len(sizes)], [kept.start], [end], [max(-size, min(step, size))]
            )
    return [x]


def _computed_slice(node: Node) -> list[Expr]:
    x, (count,) = node[0], shape(node[1])
    axes, steps = node.known(3, range(count)), node.known(4, [1] * count)
    if min(steps) < 1:
        raise CompileError("it goes backwards, so its ends must not depend on the model's inputs")
    for number, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        size = shape(x)[axis]
        start, stop = (counted.slice_bound(node, position, number, size) for position in (1, 2))
        x = node.emit(part(x, axis % len(shape(x)), *sliced(size, start, stop, step), step))
    return [x]


@converts("Range")
def _range(node: Node) -> Expr:
    return None if all(map(node.is_known, range(3))) else counted.computed_range(node)


@converts("TopK")
def _top_k(node: Node) -> Expr:
    """Sorted results serve where any order would."""
    if node.has(1) and not isinstance(node.inputs[1], np.ndarray):
        return counted.top_k(node)
    count, sizes, axis = node.scalar(1, node.get("k")), list(shape(node[0])), node.get("axis", -1)
    if not count:
        sizes[axis] = 0
        return [np.empty(sizes, dtype(node[0])), np.empty(sizes, "int64")]
    return relax.op.topk(node[0], count, axis, "both", bool(node.get("largest", 1)), "int64")


@converts("Gather")
def _gather(node: Node) -> Expr:
    """A known, single index is left as it is, so that it becomes a view."""
    axis = node.get("axis", 0)
    if isinstance(node.inputs[1], np.ndarray):
        return relax.op.take(
            node[0], relax.const(node.inputs[1] % shape(node[0])[axis], dtype(node[1])), axis
        )
    return relax.op.take(node[0], node[1], axis, mode="wrap")


@converts("GatherElements")
def _gather_elements(node: Node) -> Expr:
    axis = node.get("axis", 0) % len(shape(node[0]))
    return relax.op.gather_elements(node[0], _from_start(node[1], shape(node[0])[axis]), axis)


@converts("GatherND")
def _gather_nd(node: Node) -> Expr:
    """One look-up in the tensor, with its batch axes and those that are indexed merged into one."""
    sizes, (*places, depth), batch = shape(node[0]), shape(node[1]), node.get("batch_dims", 0)
    flat = numbered([*sizes[:batch], *[1] * (len(places) - batch)])
    for position, size in enumerate(sizes[batch : batch + depth]):
        index = _from_start(relax.op.take(node[1], relax.const(position, "int64"), -1), size)
        flat = relax.op.add(relax.op.multiply(flat, tensor(size)), index)
    merged = relax.op.reshape(node[0], [prod(sizes[: batch + depth]), *sizes[batch + depth :]])
    return relax.op.take(merged, flat, 0)


@converts("Scatter", "ScatterElements")
def _scatter_elements(node: Node) -> Expr:
    if 0 in shape(node[2]):
        return node[0]
    if node.get("reduction") == "mean":
        return _scattered_mean(node)
    axis = node.get("axis", 0) % len(shape(node[0]))
    sizes, given = shape(node[0]), shape(node[1])
    indices = _from_start(node[1], sizes[axis])
    if all(size == extent for a, (size, extent) in enumerate(zip(sizes, given, strict=True)) if a != axis):
        return relax.op.scatter_elements(node[0], indices, node[2], axis, _update(node))
    # TVM takes the indices to span the other axes, so these go into the flattened tensor.
    places = tensor(0)
    for other, (size, extent) in enumerate(zip(sizes, given, strict=True)):
        if other != axis:
            require_within(extent, size)
        own = indices if other == axis else numbered([extent, *[1] * (len(sizes) - 1 - other)])
        places = places * tensor(size) + own
    flat = (relax.op.reshape(x, [prod(s)]) for x, s in ((node[0], sizes), (places, given), (node[2], given)))
    return relax.op.reshape(relax.op.scatter_elements(*flat, 0, _update(node)), sizes)


@converts("ScatterND")
def _scatter_nd(node: Node) -> Expr:
    if 0 in shape(node[2]):
        return node[0]
    if node.get("reduction") == "mean":
        return _scattered_mean(node)
    indices = _from_start(node[1], shape(node[0])[: shape(node[1])[-1]])
    return relax.op.scatter_nd(node[0], indices, node[2], _update(node))


def _scattered_mean(node: Node) -> Expr:
    """Of the data and its updates. Integers are rounded down."""
    kind, attributes = dtype(node[0]), dict(node.attributes)
    attributes["reduction"] = "add"
    wide = kind if "float" in kind or kind == "uint64" else "int64"
    data, updates = (node.emit(relax.op.astype(node[n], wide)) for n in (0, 2))
    total, count = (
        node.value(node.apply(node.proto.op_type, first, node[1], added, **attributes))
        for first, added in ((data, updates), (filled(shape(data), 1, wide), filled(shape(updates), 1, wide)))
    )
    if wide == "int64":
        total = relax.op.where(total < tensor(0), total - count + tensor(1), total)
    return relax.op.astype(total / count, kind)


@converts("TensorScatter")
def _cache_update(node: Node) -> Expr:
    """Each position of the cache looks up its update, if it has one."""
    sizes, axis = shape(node[0]), node.get("axis", -2) % len(shape(node[0]))
    room, count = tensor(sizes[axis]), shape(node[1])[axis]
    starts = relax.op.reshape(node[2], [sizes[0], *[1] * (len(sizes) - 1)]) if node.has(2) else tensor(0)
    offsets = node.emit(numbered([sizes[axis], *[1] * (len(sizes) - 1 - axis)]) - starts)
    if node.get("mode") == "circular":
        offsets = node.value(node.apply("Mod", offsets, room))
    updates = relax.op.gather_elements(node[1], relax.op.broadcast_to(offsets, sizes), axis)
    is_new = relax.op.logical_and(offsets >= tensor(0), offsets < tensor(count))
    return relax.op.where(is_new, updates, node[0]) if count != 0 else node[0]


@converts("MaxUnpool")
def _unpool(node: Node) -> Expr:
    sizes, kernel = shape(node[0]), node.get("kernel_shape")
    strides, pads = node.get("strides") or [1] * len(kernel), node.get("pads") or [0] * 2 * len(kernel)
    columns = zip(sizes[2:], kernel, strides, pads[: len(kernel)], pads[len(kernel) :], strict=True)
    space = [(n - 1) * stride + k - before - after for n, k, stride, before, after in columns]
    whole = node.known(2, [*sizes[:2], *space])
    places, values = (relax.op.reshape(node[n], [-1]) for n in (1, 0))
    zeros = relax.op.broadcast_to(node.number(0), [prod(whole)])
    return relax.op.reshape(relax.op.scatter_elements(zeros, _from_start(places, prod(whole)), values), whole)


def _update(node: Node) -> str:
    reduction = node.get("reduction", "none")
    if reduction not in ("none", "add", "mul", "min", "max"):
        raise CompileError(f"its reduction '{reduction}' is not supported")
    return reduction.replace("none", "update")


def _from_start(indices: Expr, sizes: int | tuple[int, ...]) -> Expr:
    """Negative indices count from the end. Those out of range are clamped, and cannot crash a library."""
    indices, zero = relax.op.astype(indices, "int64"), tensor(0)
    wrapped = relax.op.where(relax.op.less(indices, zero), relax.op.add(indices, tensor(sizes)), indices)
    lasts = [size - 1 for size in sizes] if isinstance(sizes, tuple) else sizes - 1
    return relax.op.minimum(relax.op.maximum(wrapped, zero), tensor(lasts))


@converts("OneHot")
def _one_hot(node: Node) -> Expr:
    depth, rank = int(node.scalar(1)), len(shape(node[0])) + 1
    axis = node.get("axis", -1) % rank
    classes = np.arange(depth, dtype="int64").reshape(-1, *[1] * (rank - 1 - axis))
    indices = relax.op.expand_dims(relax.op.astype(node[0], "int64"), axis)
    matches = (
        relax.op.equal(indices, relax.const(numbers, "int64")) for numbers in (classes, classes - depth)
    )
    off, on = (relax.op.take(node[2], relax.const(position, "int64"), 0) for position in (0, 1))
    return relax.op.where(relax.op.logical_or(*matches), on, off)


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> Expr:
    sizes, axis = shape(node[0]), node.get("time_axis", 0)
    times = numbered([sizes[axis], *[1] * (len(sizes) - 1 - axis)])
    lengths = relax.op.reshape(node[1], [-1, *[1] * (len(sizes) - 2 + axis)])
    sources = relax.op.where(relax.op.less(times, lengths), lengths - times - relax.const(1, "int64"), times)
    return relax.op.gather_elements(
        node[0], relax.op.broadcast_to(_from_start(sources, sizes[axis]), sizes), axis
    )
