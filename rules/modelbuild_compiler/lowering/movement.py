"""Operators that only move elements. Most become views, and cost nothing."""

from itertools import accumulate, pairwise

from modelbuild_compiler.frontend.extents import sliced
from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.kernel import Selection
from modelbuild_compiler.ir.program import frame
from modelbuild_compiler.ir.view import Shape, View
from modelbuild_compiler.lowering import grouped, state
from modelbuild_compiler.lowering.context import Call, Lowering, integers, lowers
from modelbuild_compiler.sizes import Extent, lower, smaller, typical, varies
from modelbuild_compiler.validity import require_within


@lowers("reshape", "expand_dims", "squeeze", "flatten")
def _reshape(lowering: Lowering, call: Call, x: View, *_: object) -> View:
    source = lowering.before_reshape.get(x, x)
    result = lowering.rearrange(source, lambda view: lowering.program.reshape(view, call.shape))
    if result.buffer != source.buffer:
        lowering.before_reshape[result] = source
    return result


@lowers("permute_dims")
def _permute(lowering: Lowering, call: Call, x: View) -> View:
    axes = reversed(range(x.rank)) if call.attrs.axes is None else integers(call.attrs.axes)
    order = [axis % x.rank for axis in axes]
    return lowering.rearrange(x, lambda view: view.permute(order))


@lowers("broadcast_to")
def _broadcast(lowering: Lowering, call: Call, x: View, _: object) -> View:
    return lowering.rearrange(x, lambda view: view.broadcast(call.shape))


@lowers("strided_slice")
def _slice(
    lowering: Lowering, call: Call, x: View, axes: tuple, starts: tuple, stops: tuple, steps: tuple = ()
) -> View:
    def cut(view: View) -> View:
        for axis, start, stop, step in zip(axes, starts, stops, steps or [1] * len(axes), strict=True):
            view = view.slice(axis, sliced(view.shape[axis], start, stop, step)[0], call.shape[axis], step)
        return view

    return lowering.rearrange(x, cut)


@lowers("flip")
def _flip(lowering: Lowering, call: Call, x: View) -> View:
    axis = int(call.attrs.axis) % x.rank
    return lowering.rearrange(x, lambda view: view.slice(axis, x.shape[axis] - 1, x.shape[axis], -1))


@lowers("split")
def _split(lowering: Lowering, call: Call, x: View) -> tuple[View, ...]:
    axis, given = int(call.attrs.axis), call.attrs.indices_or_sections
    if hasattr(given, "__len__"):
        cuts = integers(given)
    else:
        cuts = [n * call.shape[axis] for n in range(1, int(given))]
    cuts = [0, *(smaller(cut, x.shape[axis]) for cut in cuts), x.shape[axis]]
    return tuple(x.slice(axis, start, stop - start) for start, stop in pairwise(cuts))


@lowers("concat")
def _concat(lowering: Lowering, call: Call, parts: tuple[View, ...]) -> View:
    axis = int(call.attrs.axis or 0)
    if longer := state.appended(lowering, parts, axis):
        return longer
    whole = frame(call.shape, call.dtype, max(parts, key=lambda part: typical(part.size)).order)
    starts = accumulate((part.shape[axis] for part in parts), initial=0)
    places = [whole.slice(axis, start, part.shape[axis]) for part, start in zip(parts, starts, strict=False)]
    return lowering.program.assemble(list(zip(parts, places, strict=True)), whole)


@lowers("nn.pad")
def _pad(lowering: Lowering, call: Call, x: View) -> View:
    """The importer writes the other modes of padding as `take`."""
    program, widths, value = lowering.program, integers(call.attrs.pad_width), float(call.attrs.pad_value)
    pads = list(zip(widths[::2], widths[1::2], strict=True))
    result = program.pad(x, pads, program.scalar(value, x.dtype))
    if value == 0 and min(widths) >= 0 and result != x:
        lowering.before_zero_padding[result] = x, pads
    return result


@lowers("shape_to_tensor")
def _sizes(lowering: Lowering, call: Call, sizes: Shape) -> View:
    parts = tuple(lowering.program.scalar(size, call.dtype).broadcast([1]) for size in sizes)
    whole = frame(call.shape, call.dtype, [0])
    places = [whole.slice(0, position, 1) for position in range(len(sizes))]
    return (
        parts[0]
        if len(parts) == 1
        else lowering.program.assemble(list(zip(parts, places, strict=True)), whole)
    )


@lowers("arange")
def _arange(lowering: Lowering, call: Call, start: Extent, stop: Extent, step: Extent) -> View:
    return lowering.program.compute(
        lambda n: n * step + start, lowering.program.arange(call.shape[0], call.dtype)
    )


@lowers("take")
def _take(lowering: Lowering, call: Call, x: View, indices: View) -> View:
    program, axis = lowering.program, int(call.attrs.axis or 0) % x.rank
    if entries := grouped.look_up(lowering, x, axis, indices):
        return entries
    extent, position = x.shape[axis], program.known(indices)
    if position is not None and -lower(extent) <= position < lower(extent):
        start = int(position) + extent * (position < 0)
        return lowering.rearrange(
            x, lambda view: view.slice(axis, start, 1).splice(axis, axis + 1, indices.shape)
        )

    def taken(view: View) -> View:
        table = view.splice(axis, axis + 1, indices.shape)
        if not view.strides[axis]:
            return table
        chosen = indices.splice(indices.rank, indices.rank, view.shape[axis + 1 :]).broadcast(call.shape)
        runs = {a: [a] if a < axis else [a + indices.rank - 1] for a in range(view.rank)}
        runs[axis] = list(range(axis, axis + indices.rank))
        value = formula.take(table, program.read(chosen), view.strides[axis], extent)
        return program.evaluate(value, call.shape, [a for outer in view.order for a in runs[outer]])

    # An embedding table stays narrow, and only the rows that are looked up are widened.
    return lowering.decode(lowering.encodings[x].viewed(taken)) if x in lowering.encodings else taken(x)


@lowers("gather_elements")
def _gather_elements(lowering: Lowering, call: Call, x: View, indices: View) -> View:
    axis = int(call.attrs.axis) % x.rank
    for other in (a for a in range(x.rank) if a != axis and varies(x.shape[a], call.shape[a])):
        require_within(call.shape[other], x.shape[other])
    table = View(x.buffer, call.shape, x.splice(axis, axis + 1, [1]).strides, x.offset)
    value = formula.take(table, lowering.program.read(indices), x.strides[axis], x.shape[axis])
    return lowering.program.evaluate(value, call.shape, indices.order)


@lowers("topk")
def _top_k(lowering: Lowering, call: Call, x: View) -> tuple[View, View]:
    axis, plain = int(call.attrs.axis), formula.core("int64").formula()
    rows = x.move(axis, -1)
    shape = (*rows.shape[:-1], call.shape[axis])
    positions = lowering.program.run(Selection(bool(call.attrs.largest)), [rows], plain, shape).move(-1, axis)
    return _gather_elements(lowering, call, x, positions), positions
