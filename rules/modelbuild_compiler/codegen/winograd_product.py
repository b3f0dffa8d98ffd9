"""Winograd's products for few tiles, with each weight transformed in registers as it is used."""

from tvm import tirx

from modelbuild_compiler.codegen.arithmetic import identity
from modelbuild_compiler.codegen.winograd_filter import across_columns, chosen, factors_of, runs_of_points
from modelbuild_compiler.codegen.writer import Expr, Writer, dot, index, least, scalar, spread
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.ir.winograd import points_of
from modelbuild_compiler.target.processor import CACHE_LINE, Processor


def write(writer: Writer, kernel: Kernel, processor: Processor, rows: int, parallel: int) -> None:
    count, groups = kernel.out.shape[0], ceil_div(kernel.out.shape[2], rows)
    points, factors = points_of(count - 2), factors_of(count)
    with writer.tasks([kernel.inputs[1].shape[0]], parallel) as (panel,):
        for start, passes, alone in runs_of_points(count):
            with writer.loops([passes, groups]) as (step, group):
                point, factor = (
                    chosen(writer, step, each[start:][:passes]) for each in ([*points, 0], factors)
                )
                first = writer.let(least(group * rows, kernel.out.shape[2] - rows))
                share = (start + step) * groups + group, count * groups
                _tile(writer, kernel, panel, [start + step, first], rows, alone, point, factor, share)


def _tile(
    writer: Writer,
    kernel: Kernel,
    panel: Expr,
    corner: list[Expr],
    rows: int,
    alone: int | None,
    point: Expr,
    factor: Expr,
    share: tuple[Expr, int],
) -> None:
    """`corner` is the point of the rows and the first tile. It fetches its `share` of the next panel."""
    (tiles, weights), out, (i, first) = kernel.inputs, kernel.out, corner
    count, (_, depth, _, _, lanes) = out.shape[0], weights.shape
    totals = [[writer.variable(identity("add", "float32", lanes)) for _ in range(rows)] for _ in range(count)]
    origin, point = writer.let(dot([i, 0, first], tiles.strides[:3])), writer.let(spread(point, lanes))
    pace = ceil_div(weights.strides[1], share[1])
    with writer.loop(depth) as k:
        ahead = weights.offset + (panel + 1) * weights.strides[0] + (share[0] * depth + k) * pace
        for line in range(0, pace, CACHE_LINE // weights.itemsize):
            writer.prefetch(weights.buffer, ahead + line)

        def tap(row: int, column: int, k: Expr = k) -> Expr:
            offset = weights.offset + dot([panel, k, row, column], weights.strides[:4])
            return writer.load(weights.buffer, offset, lanes)

        for j, weight in enumerate(across_columns(writer, tap, count, alone, point)):
            for row, total in enumerate(totals[j]):
                value = writer.load(tiles.buffer, origin + k + dot([j, row], tiles.strides[1:3]))
                total.set(spread(value, lanes) * weight + total.value)

    columns = out.shape[-1]
    whole, rest = divmod(columns, lanes)
    for width, applies in ((lanes, index(panel) < whole), (rest, index(panel) >= whole))[: 1 + bool(rest)]:
        with writer.when(applies if rest else True):
            for j, (sums, own) in enumerate(zip(totals, factors_of(count), strict=True)):
                for row, total in enumerate(sums):
                    value = total.value * spread(factor * scalar(own, "float32"), lanes)
                    value = value if width == lanes else tirx.Shuffle([value], list(range(width)))
                    offset = dot([i, j, first + row, panel * lanes], out.strides)
                    writer.store(out.buffer, offset, value, width)
