"""The loop of a recurrent layer. Within a step, each thread takes the same share of the hidden units, so its
part of the weights stays in its cache. The gates of a unit are summed together, and never leave registers.
"""

from modelbuild_compiler.codegen.arithmetic import evaluate, identity
from modelbuild_compiler.codegen.pointwise import sweep
from modelbuild_compiler.codegen.writer import Expr, Writer, cast, dot, least, spread
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Kernel, Recurrence, Stage
from modelbuild_compiler.target.processor import Processor


def write(
    writer: Writer, kernel: Kernel, processor: Processor, rows: int, vectors: int, parallel: int
) -> None:
    """The weights are packed as [panels, H, gates, width]."""
    assert isinstance(kernel.core, Recurrence)
    initial, first, batch = kernel.inputs[1], kernel.out.splice(0, 1), kernel.out.shape[2]
    for locate, lanes in sweep(writer, [first, initial], processor.lanes, 0):
        (source, stride), (target, pitch) = locate(initial), locate(first)
        writer.store(first.buffer, target, writer.load(initial.buffer, source, lanes, stride), lanes, pitch)

    for height in writer.widths(batch, rows):
        _write_steps(writer, kernel, processor, height, parallel)


def _write_steps(writer: Writer, kernel: Kernel, processor: Processor, rows: int, parallel: int) -> None:
    assert isinstance(kernel.core, Recurrence)
    packed, stages, (length, _, batch, hidden) = kernel.inputs[0], kernel.core.stages, kernel.out.shape
    full, rest = divmod(hidden, packed.shape[-1])
    with writer.loop((length - 1) // len(stages)) as step:
        for number, stage in enumerate(stages):
            with writer.tasks([packed.shape[0], ceil_div(batch, rows)], bool(parallel)) as (panel, tile):
                place = [step * len(stages) + number, 0, writer.let(least(tile * rows, batch - rows)), 0]
                for columns, applies in (
                    (packed.shape[-1] if full else 0, panel < full),
                    (rest, panel >= full),
                ):
                    with writer.when(columns > 0, applies if full and rest else True):
                        counts = [
                            min(processor.lanes, columns - n) for n in range(0, columns, processor.lanes)
                        ]
                        _write_tile(writer, kernel, stage, step, place, rows, panel, counts, processor.lanes)


def _write_tile(
    writer: Writer,
    kernel: Kernel,
    stage: Stage,
    step: Expr,
    place: list[Expr],
    rows: int,
    panel: Expr,
    counts: list[int],
    lanes: int,
) -> None:
    """`place` is where the tile's first row lies in the states before it, and `counts` its vectors' lanes."""
    (packed, _, *operands), out = kernel.inputs, kernel.out
    _, slots, _, hidden = out.shape
    start, gates = writer.let(dot(place, out.strides)), packed.shape[2]
    keys = [(row, n, gate) for row in range(rows) for n in range(len(counts)) for gate in stage.gates]
    totals = {key: writer.variable(identity("add", out.dtype, lanes)) for key in keys}
    with writer.loop(hidden) as k:
        state = [
            writer.let(spread(writer.load(out.buffer, start + row * hidden + k), lanes))
            for row in range(rows)
        ]
        for (row, n, gate), total in totals.items():
            factor = writer.load(
                packed.buffer, packed.offset + dot([panel, k, gate, n * lanes], packed.strides), lanes
            )
            total.set(state[row] * cast(factor, out.dtype) + total.value)

    # The sums go through the stack, so that one copy of the formulas serves all rows.
    stack = writer.scratch(out.dtype, rows * len(counts) * gates * lanes)
    for (row, n, gate), total in totals.items():
        writer.store(stack, ((row * len(counts) + n) * gates + gate) * lanes, total.value, lanes)
    with writer.loop(rows) as row:
        for n, count in enumerate(counts):
            column = panel * packed.shape[-1] + n * lanes
            here = start + row * hidden + column
            values = [
                writer.load(stack, ((row * len(counts) + n) * gates + g) * lanes, count) for g in range(gates)
            ]
            values += [writer.load(out.buffer, here + slot * out.strides[1], count) for slot in range(slots)]
            for view in operands:
                offset = view.offset + dot([step, place[2] + row, column], view.strides)
                values.append(writer.load(view.buffer, offset, count, view.strides[-1]))
            results = [writer.let(evaluate(writer, update, None, count, values)) for update in stage.updates]
            for slot, result in enumerate(results):
                writer.store(out.buffer, here + out.strides[0] + slot * out.strides[1], result, count)
