"""Operators whose results' sizes depend on values. Each such size is a count that others follow."""

from math import prod

import numpy as np
from tvm import ir, relax, topi

from modelbuild_compiler.frontend.node import Expr, Node, Sizes, converts, dtype, positions, shape, tensor
from modelbuild_compiler.frontend.operators.ranged import part
from modelbuild_compiler.frontend.primitives import primitive
from modelbuild_compiler.sizes import Extent, larger, smaller, upper

_KEEPING = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def _flat(x: Expr) -> Expr:
    return relax.op.reshape(x, [prod(shape(x))])


def _scalar(x: Expr, kind: str) -> Expr:
    return relax.op.astype(relax.op.reshape(x, []), kind)


def _true_positions(node: Node, mask: Expr, key: object = None) -> Expr:
    """In the flattened mask. Masks that are one value, `key`, or rearrange or repeat one, share a count."""
    mask = node.emit(relax.op.astype(_flat(node.emit(mask)), "bool"))
    (size,), counts = shape(mask), node.counts
    key, copies = counts.masks.get(key, (key, 1))
    found = primitive(node.builder, "compact", [mask], [size + 1], "int64")
    if key is None or key not in counts.remembered:
        each = part(found, 0, 0, 1) / tensor(larger(1, copies))
        counts.remembered[key] = counts.of(node.emit(each), upper(size // copies), node.result)
    return node.emit(part(found, 0, 1, counts.remembered[key] * copies))


def follow_mask(node: Node, result: object) -> None:
    """Notes a result that is its node's input, a mask, in another shape or type, or repeated."""
    masks, source = node.counts.masks, node.identity(0) if node.proto.op_type in _KEEPING else None
    is_tensor = source is not None and isinstance(result, ir.Var) and isinstance(result.ty, relax.TensorType)
    if is_tensor and (source in masks or dtype(source) == "bool") and (size := prod(shape(source))):
        mask, copies = masks.get(source, (source, 1))
        if prod(shape(result)) % size == 0:
            masks[result] = mask, copies * (prod(shape(result)) // size)


def known_sum(node: Node) -> Sizes | None:
    """The sum of a mask that has been counted. PyTorch makes a shape of it, to assign through the mask."""
    if node.proto.op_type != "ReduceSum" or node.identity(0) not in node.counts.masks:
        return None
    (mask, copies), rank = node.counts.masks[node.identity(0)], len(shape(node[0]))
    if mask not in node.counts.remembered or dtype(node[0]) not in ("int32", "int64") or not node.is_known(1):
        return None
    axes = node.known(1, node.get("axes")) or ([] if node.get("noop_with_empty_axes") else range(rank))
    total = np.full([1] * rank * node.get("keepdims", 1), node.counts.remembered[mask] * copies, object)
    return Sizes(total, dtype(node[0])) if len(axes) == rank else None


def _coordinates(flat: Expr, extents: tuple[Extent, ...]) -> list[Expr]:
    quotients = [flat / tensor(larger(1, prod(extents[axis + 1 :]))) for axis in range(len(extents))]
    outer = [tensor(0), *quotients]
    return [own - above * tensor(size) for own, above, size in zip(quotients, outer, extents, strict=False)]


def _stacked(parts: list[Expr], axis: int) -> Expr:
    return relax.op.concat([relax.op.expand_dims(each, axis) for each in parts], axis)


@converts("NonZero")
def _nonzero(node: Node) -> Expr:
    found = _true_positions(node, node[0], node.identity(0))
    return _stacked(_coordinates(found, shape(node[0]) or (1,)), 0)


@converts("Compress")
def _compress(node: Node) -> Expr:
    axis = node.get("axis")
    x, axis = (node.emit(_flat(node[0])), 0) if axis is None else (node[0], axis)
    if isinstance(node.inputs[1], np.ndarray):
        return relax.op.take(x, tensor(np.flatnonzero(node.inputs[1])), axis)
    used = smaller(shape(x)[axis], shape(node[1])[0])
    return relax.op.take(
        x,
        _true_positions(
            node, part(node[1], 0, 0, used), node.identity(1) if used == shape(node[1])[0] else None
        ),
        axis,
    )


def _order(node: Node, keys: Expr, largest: bool = False) -> Expr:
    """Of keys [rows, N, parts]."""
    keys = node.emit(relax.op.astype(keys, "uint8") if dtype(node.emit(keys)) == "bool" else keys)
    return primitive(node.builder, "sort", [keys], shape(keys)[:-1], "int64", largest=largest)


def top_k(node: Node) -> list[Expr]:
    """For a `k` that is not a fixed number."""
    x, axis = node[0], node.get("axis", -1) % len(shape(node[0]))
    size, axes = shape(x)[axis], [a for a in range(len(shape(x))) if a != axis]
    count = node.scalar(1) if node.is_known(1) else node.counts.of(node[1], upper(size), node.result)
    keys = relax.op.expand_dims(relax.op.permute_dims(x, [*axes, axis]), -1)
    order = part(_order(node, keys, bool(node.get("largest", 1))), len(axes), 0, smaller(count, size))
    chosen = node.emit(relax.op.permute_dims(order, np.argsort([*axes, axis]).tolist()))
    return [relax.op.gather_elements(x, chosen, axis), chosen]


def computed_range(node: Node) -> Expr:
    kind = dtype(node[0])
    start, limit, delta = (node.emit(relax.op.reshape(node[n], [])) for n in range(3))
    if "float" in kind:
        steps = relax.op.minimum(relax.op.ceil((limit - start) / delta), tensor(2.0**62, kind))
    else:
        steps = (limit - start + delta - relax.op.sign(delta)) / delta
    return positions(node.counts.of(node.emit(steps), None, node.result), kind) * delta + start


def slice_bound(node: Node, position: int, number: int, size: Extent) -> Extent:
    """A start or an end of a `Slice`, counted from the first element."""
    if node.is_known(position):
        return node.known(position)[number]
    given = relax.op.astype(part(node[position], 0, number, 1), "int64")
    absolute = relax.op.where(relax.op.less(given, tensor(0)), given + tensor(size), given)
    return node.counts.of(
        node.emit(relax.op.minimum(absolute, tensor(size))), upper(size), f"{node.result} {position}"
    )


@converts("Unique")
def _unique(node: Node) -> list[Expr]:
    axis = node.get("axis")
    x, axis = (node.emit(_flat(node[0])), 0) if axis is None else (node[0], axis % len(shape(node[0])))
    size, others = shape(x)[axis], [a for a in range(len(shape(x))) if a != axis]
    width = prod(shape(x)[other] for other in others)
    rows = node.emit(relax.op.reshape(relax.op.permute_dims(x, [axis, *others]), [size, width]))
    order, places = _order(node, rows), node.emit(positions(size))
    earlier = relax.op.take(order, relax.op.maximum(places - tensor(1), tensor(0)), 0)
    differs = relax.op.not_equal(*(relax.op.take(rows, each, 0) for each in (order, earlier)))
    begins = node.emit(relax.op.logical_or(relax.op.max(differs, [1]), relax.op.equal(places, tensor(0))))
    starts = _true_positions(node, begins)
    (count,) = shape(starts)
    ends = relax.op.concat([starts, relax.op.reshape(tensor(size), [1])])
    lengths, firsts = (
        node.emit(part(node.emit(ends), 0, 1, count)) - starts,
        node.emit(relax.op.take(order, starts, 0)),
    )
    groups = node.builder.emit_te(topi.cumsum, node.emit(relax.op.astype(begins, "int64")), 0) - tensor(1)
    inverse = relax.op.take(groups, _order(node, relax.op.expand_dims(order, 1)), 0)
    if not node.get("sorted", 1):
        met = _order(node, relax.op.expand_dims(firsts, 1))
        firsts, lengths = (relax.op.take(each, met, 0) for each in (firsts, lengths))
        inverse = relax.op.take(_order(node, relax.op.expand_dims(met, 1)), inverse, 0)
    return [relax.op.take(x, firsts, axis), firsts, inverse, lengths]


@converts("NonMaxSuppression")
def _suppression(node: Node) -> Expr:
    (images, classes, size), first, second = shape(node[1]), part(node[0], 2, 0, 2), part(node[0], 2, 2, 2)
    if node.get("center_point_box"):
        half = second / node.number(2)
        corners = [first - half, first + half]
    else:
        corners = [relax.op.minimum(first, second), relax.op.maximum(first, second)]
    most, overlap, threshold = (
        _scalar(node[n], kind) if node.has(n) else tensor(default, kind)
        for n, default, kind in ((2, 0, "int64"), (3, 0, "float32"), (4, -np.inf, "float32"))
    )
    operands = [relax.op.concat(corners, 2), node[1], most, overlap, threshold]
    kept = primitive(node.builder, "suppress", operands, [images, classes, size + 1], "int64")
    room = smaller(size, larger(0, node.scalar(2, 0))) if node.is_known(2) else size
    found = _true_positions(node, relax.op.less(positions(room), part(kept, 2, 0, 1)))
    image, label, rank = map(node.emit, _coordinates(found, (images, classes, room)))
    places = (image * tensor(classes) + label) * tensor(size + 1) + tensor(size) - rank
    return _stacked([image, label, relax.op.take(_flat(kept), places, 0)], 1)
