"""Winograd's products for few tiles, where reading transformed weights would take longer than using them.

A transformed weight is the filter's polynomial at a pair of points. For one point of the rows, three of its
coefficients stay in registers, and give those of all the points of the columns in turn. The factors that
belong to each point are left to the end.
"""

from collections.abc import Sequence

from tvm import tirx

from modelbuild_compiler.codegen.arithmetic import identity
from modelbuild_compiler.codegen.writer import Expr, Writer, dot, index, least, number, scalar, spread
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.ir.winograd import matrices, points_of
from modelbuild_compiler.target.processor import CACHE_LINE, Processor


def write(writer: Writer, kernel: Kernel, processor: Processor, rows: int, parallel: int) -> None:
    count, groups = kernel.out.shape[0], ceil_div(kernel.out.shape[2], rows)
    points, factors = points_of(count - 2), _factors(count - 2)
    with writer.tasks([kernel.inputs[1].shape[0]], parallel) as (panel,):
        # The first point is 0 and the last is infinity: each reads one row of the filter as it is.
        for start, passes, alone in ((0, 1, 0), (1, count - 2, None), (count - 1, 1, 2)):
            with writer.loops([passes, groups]) as (step, group):
                point, factor = (
                    _chosen(writer, step, each[start:][:passes]) for each in ([*points, 0], factors)
                )
                first = writer.let(least(group * rows, kernel.out.shape[2] - rows))
                share = (start + step) * groups + group, count * groups
                _tile(writer, kernel, panel, [start + step, first], rows, alone, point, factor, share)


def _factors(tile: int) -> list[float]:
    *finite, last = matrices(tile)[1]
    return [*(row[0] for row in finite), last[2]]


def _chosen(writer: Writer, position: Expr, options: Sequence[float]) -> Expr:
    value = scalar(options[0], "float32")
    for n, option in list(enumerate(options))[1:]:
        value = tirx.Select(tirx.EQ(position, index(n)), scalar(option, "float32"), value)
    return writer.let(value)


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

        low, middle, high = (
            writer.let(
                (tap(2, n) * point + tap(1, n)) * point + tap(0, n) if alone is None else tap(alone, n)
            )
            for n in range(3)
        )
        evens: dict[float, Expr] = {}
        for j, (at, sums) in enumerate(zip([*points_of(count - 2), None], totals, strict=True)):
            weight = high if at is None else low
            if at:
                if abs(at) not in evens:
                    evens[abs(at)] = writer.let(high * number(at * at, high) + low)
                term = middle * number(abs(at), middle)
                weight = writer.let(term + evens[at] if at > 0 else evens[-at] - term)
            for row, total in enumerate(sums):
                value = writer.load(tiles.buffer, origin + k + dot([j, row], tiles.strides[1:3]))
                total.set(spread(value, lanes) * weight + total.value)

    columns = out.shape[-1]
    whole, rest = divmod(columns, lanes)
    for width, applies in ((lanes, index(panel) < whole), (rest, index(panel) >= whole))[: 1 + bool(rest)]:
        with writer.when(applies if rest else True):
            for j, (sums, own) in enumerate(zip(totals, _factors(count - 2), strict=True)):
                for row, total in enumerate(sums):
                    value = total.value * spread(factor * scalar(own, "float32"), lanes)
                    value = value if width == lanes else tirx.Shuffle([value], list(range(width)))
                    offset = dot([i, j, first + row, panel * lanes], out.strides)
                    writer.store(out.buffer, offset, value, width)
