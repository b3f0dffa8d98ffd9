"""Products with weights of 4 or 8 bits that have a scale for each group along the sum.

The weights are unpacked in registers. Each group is summed in integers, and then scaled into a float.
"""

from tvm import tirx

from modelbuild_compiler.codegen.arithmetic import finish, identity
from modelbuild_compiler.codegen.by_element import element
from modelbuild_compiler.codegen.dot import broadcast, in_32_bits, multiply_add, widen
from modelbuild_compiler.codegen.writer import (
    Expr,
    Variable,
    Writer,
    cast,
    flat_offset,
    index,
    least,
    number,
    spread,
    vector,
)
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import GroupedProduct, Kernel
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.sizes import upper
from modelbuild_compiler.target.dot import Dot, grouped_dot
from modelbuild_compiler.target.processor import CACHE_LINE, Processor


def write(
    writer: Writer, kernel: Kernel, processor: Processor, rows: int, block: int, prefetch: int, parallel: int
) -> None:
    """`prefetch` is how many bytes ahead to ask for the weights, which decoding reads just once."""
    assert isinstance(kernel.core, GroupedProduct)
    step, (data, _, _, weights, *_) = grouped_dot(processor, kernel.core.bits), kernel.inputs
    height, span = data.shape[0], weights.shape[2]
    with writer.tasks([ceil_div(height, block), weights.shape[0]], parallel) as (part, panel):
        first = writer.let(index(part * block))
        count = writer.let(least(index(height) - first, block))
        sums = writer.scratch("float32", block * span)
        tiles = writer.let(tirx.Div(count, index(rows))) if upper(height) >= rows > 1 else 0
        if not isinstance(tiles, int):
            with writer.loop(tiles) as tile:
                _tile(writer, kernel, step, panel, first, tile * rows, rows, sums, prefetch)
        with writer.loop(count - tiles * rows) as row:
            _tile(writer, kernel, step, panel, first, tiles * rows + row, 1, sums, prefetch)
        _store(writer, kernel, sums, panel, first, count, min(processor.lanes, span))


def _tile(
    writer: Writer,
    kernel: Kernel,
    step: Dot,
    panel: Expr,
    first: Expr,
    row: Expr,
    rows: int,
    sums: tirx.Buffer,
    prefetch: int,
) -> None:
    core = kernel.core
    assert isinstance(core, GroupedProduct)
    data, data_scales, data_sums, weights, scales, *zeros = kernel.inputs
    lanes, span, groups = step.lanes, weights.shape[2], data_scales.shape[1]
    depth, starts = data.shape[1] // groups, range(0, span, lanes)
    per_byte = 8 // core.bits
    pitch = depth * span // per_byte
    totals = [[writer.variable(identity("add", "float32", lanes)) for _ in starts] for _ in range(rows)]
    with writer.loop(groups) as group:
        origin = writer.let((panel * groups + group) * pitch)
        for line in range(0, pitch if prefetch else 0, CACHE_LINE):
            writer.prefetch(weights.buffer, origin + (prefetch + line))
        places = [writer.let((first + row + n) * groups + group) for n in range(rows)]
        excess = [writer.let(writer.load(data_sums.buffer, place)) for place in places]
        # Where an instruction adds to its sums, they start from the zero point's share.
        begun = bool(core.zero) and step.name != "pmaddubsw"
        zero = identity("add", *step.partial)
        products = [
            [writer.variable(spread(each, lanes) if begun else zero) for _ in starts] for each in excess
        ]
        for position in range(0, depth, step.group * per_byte):
            at = origin + position // per_byte * span
            stored = [
                writer.let(writer.load(weights.buffer, at + n * step.group, lanes * step.group))
                for n in starts
            ]
            for half in range(per_byte):
                factors = [
                    writer.let(widen(step, _part(each, half) if per_byte > 1 else each)) for each in stored
                ]
                for place, row_sums in zip(places, products, strict=True):
                    value = writer.let(_data(writer, step, data, place * depth, position, half, depth))
                    for total, factor in zip(row_sums, factors, strict=True):
                        operands = (
                            (factor, value) if step.unsigned_weights or step.by_element else (value, factor)
                        )
                        total.set(multiply_add(step, total.value, *operands))

        ratio = groups // scales.shape[1]
        own = writer.let(
            (panel * scales.shape[1] + (tirx.Div(group, index(ratio)) if groups > 1 else 0)) * span
        )
        for n, start in enumerate(starts):
            scale, *offsets = (
                writer.let(cast(writer.load(view.buffer, own + start, lanes), "float32"))
                for view in (scales, *zeros)
            )
            for place, each, row_sums, row_totals in zip(places, excess, products, totals, strict=True):
                product = _widened(step, row_sums[n])
                product = cast(
                    product + spread(each, lanes) if core.zero and not begun else product, "float32"
                )
                for offset in offsets:
                    product = offset * spread(cast(each, "float32"), lanes) + product
                factor = scale * spread(writer.load(data_scales.buffer, place), lanes)
                row_totals[n].set(product * factor + row_totals[n].value)
    for n, row_totals in enumerate(totals):
        for start, total in zip(starts, row_totals, strict=True):
            writer.store(sums, (row + n) * span + start, total.value, lanes)


def _data(writer: Writer, step: Dot, data: View, origin: Expr, position: int, half: int, depth: int) -> Expr:
    """One step's data in every lane. LLVM makes one load of those that read the same run of steps."""
    if not step.by_element:
        return broadcast(step, writer.load(data.buffer, origin + position + half * step.group, step.group))
    length = min(depth, step.run * step.group)
    run, within = divmod(position + half * step.group, length)
    return element(step, writer.load(data.buffer, origin + run * length, length), within // step.group)


def _part(pairs: Expr, half: int) -> Expr:
    """The low or the high four bits of each byte."""
    unsigned = tirx.reinterpret(vector("uint8", pairs.ty.dtype.lanes), pairs)
    nibbles = unsigned >> number(4, unsigned) if half else tirx.bitwise_and(unsigned, number(15, unsigned))
    return tirx.reinterpret(str(pairs.ty.dtype), nibbles)


def _widened(step: Dot, total: Variable) -> Expr:
    return in_32_bits(step, total.value) if step.name == "pmaddubsw" else total.value


def _store(
    writer: Writer, kernel: Kernel, sums: tirx.Buffer, panel: Expr, first: Expr, count: Expr, widest: int
) -> None:
    """The last vector of the last panel overlaps the one before, or is as narrow as that panel."""
    span, width = kernel.inputs[3].shape[2], kernel.out.shape[-1]
    whole, rest = divmod(width, span)
    for columns, applies in ((span * bool(whole), index(panel) < whole), (rest, index(panel) >= whole)):
        if not columns:
            continue
        lanes = min(widest, columns)
        extents = [count, ceil_div(columns, lanes)]
        with writer.when(applies if whole and rest else True), writer.loops(extents) as (row, part):
            start = writer.let(least(part * lanes, columns - lanes))

            def locate(view: View, start: Expr = start, row: Expr = row) -> tuple[Expr, int]:
                offset = view.offset + flat_offset(view, 0, view.rank - 1, first + row)
                return offset + (panel * span + start) * view.strides[-1], view.strides[-1]

            finish(writer, kernel, locate, lanes, writer.load(sums, row * span + start, lanes))
