"""Sums, maxima and minima over any axes. Softmax, norms and very narrow products are made of these."""

from itertools import pairwise

from tvm import tirx

from modelbuild_compiler.codegen.arithmetic import OPERATIONS, Locate, evaluate, finish, identity
from modelbuild_compiler.codegen.pointwise import sweep
from modelbuild_compiler.codegen.writer import Expr, Variable, Writer, dot, lanes_of, spread
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Kernel, Reduction
from modelbuild_compiler.ir.view import View, coalesce
from modelbuild_compiler.sizes import typical, upper, varies
from modelbuild_compiler.target.processor import CACHE_LINE, STREAM_AHEAD, Processor


def write(
    writer: Writer, kernel: Kernel, processor: Processor, vectors: int, parallel: int, prefetch: int = 0
) -> None:
    assert isinstance(kernel.core, Reduction)
    rank = kernel.out.rank
    kept = [view.splice(rank, view.rank) for view in kernel.inputs]
    reduced = coalesce([view.splice(0, rank) for view in kernel.inputs])
    # The lanes lie along the last reduced axis, or across the results, wherever the data is contiguous.
    across = coalesce(kept)[0]
    longer = typical(reduced[0].shape[-1]) > typical(across.shape[-1])
    along = across.strides[-1] != 1 or (reduced[0].strides[-1] == 1 and longer)
    width, views = processor.lanes * vectors, [*kept, *kernel.outer_views()]
    task_vectors = ceil_div(64, max(1, typical(kernel.steps)))
    for locate, lanes in sweep(writer, views, 1 if along else width, parallel, task_vectors):
        _write_result(
            writer, kernel, kept, reduced, locate, width if along else lanes, processor.lanes, along, prefetch
        )


def _write_result(
    writer: Writer,
    kernel: Kernel,
    kept: list[View],
    reduced: list[View],
    locate: Locate,
    width: int,
    lanes: int,
    along: bool,
    prefetch: int,
) -> None:
    """One result if `width` lanes lie `along` the reduced axis, or else one each. `lanes` are a vector's."""
    assert isinstance(kernel.core, Reduction)
    core, starts = kernel.core, [locate(view) for view in kept]
    combine, dtype = OPERATIONS[core.combine], core.body[-1].dtype
    *outer, row = reduced[0].shape

    def accumulate(into: Variable, position: list[Expr]) -> None:
        count = lanes_of(into.value)
        elements = []
        for view, (start, stride) in zip(reduced, starts, strict=True):
            offset = start + dot(position, view.strides)
            if prefetch and view.buffer.static:
                for line in range(STREAM_AHEAD, STREAM_AHEAD + count * view.itemsize, CACHE_LINE):
                    writer.prefetch(view.buffer, offset + line // view.itemsize)
            elements.append(writer.load(view.buffer, offset, count, view.strides[-1] if along else stride))
        value = evaluate(writer, core.body, locate, count, elements)
        into.set(combine(spread(value, count), into.value))

    if not along:
        total = writer.variable(identity(core.combine, dtype, width))
        with writer.loops(reduced[0].shape) as position:
            accumulate(total, position)
        finish(writer, kernel, locate, width, total.value)
        return

    # What full vectors leave of a row is covered by ever narrower ones, each with a sum of its own.
    widths = [width >> shift for shift in range(width.bit_length()) if width >> shift <= upper(row)]
    counts = {n: row // n if n == width else row // n % 2 for n in widths}
    if varies(row):
        # Fewer widths, some of them taken several times, are much less code.
        used = sorted({n for n in (width, lanes, 4, 1) if n in widths}, reverse=True)
        counts = dict.fromkeys(widths, 0) | {n: row % wider // n for wider, n in pairwise(used)}
        counts[used[0]] = row // used[0]
    totals = {n: writer.variable(identity(core.combine, dtype, n)) for n in widths if counts[n]}
    with writer.loops(outer) as position:
        done = 0
        for n, total in totals.items():
            with writer.loop(counts[n]) as step:
                accumulate(total, [*position, step * n + done])
            done += n * counts[n]
    value = totals[max(totals)].value
    for n in widths[widths.index(max(totals)) + 1 :]:
        value = writer.let(combine(*halves(value)))
        value = writer.let(combine(value, totals[n].value)) if n in totals else value
    finish(writer, kernel, locate, 1, value)


def halves(value: Expr) -> list[Expr]:
    half = lanes_of(value) // 2
    return [tirx.Shuffle([value], list(range(start, start + half))) for start in (0, half)]
