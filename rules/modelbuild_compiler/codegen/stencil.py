"""Pools and depthwise convolutions: vectors of channels, and a register tile along the width.

Padding is never stored. Rows outside the data are skipped at run time, and the tiles at the left and right
edges have code of their own, without the taps that fall outside.
"""

from contextlib import nullcontext
from itertools import groupby

from tvm import tirx

from modelbuild_compiler.codegen.arithmetic import OPERATIONS, finish, identity
from modelbuild_compiler.codegen.region import Region
from modelbuild_compiler.codegen.writer import (
    Expr,
    Writer,
    at_least,
    cast,
    coordinates,
    dot,
    every,
    index,
    last_start,
    least,
    spread,
    within,
)
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Kernel, Stencil, Window
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.schedule.stencil import multiplies_bytes, stencil_lanes
from modelbuild_compiler.sizes import varies
from modelbuild_compiler.target.processor import Processor


def write(
    writer: Writer,
    kernel: Kernel,
    processor: Processor,
    tile: int,
    parts: int,
    parallel: int,
    region: Region | None = None,
) -> None:
    """A task is one tile, for one of `parts` shares of the channels."""
    assert isinstance(kernel.core, Stencil)
    *outer, width, channels = kernel.out.shape
    window = kernel.core.windows[-1]
    if region:
        outer, channels = [1, region.rows, *outer[2:]], region.columns
    lanes = min(stencil_lanes(kernel, processor), channels)
    share = ceil_div(channels, lanes) // parts
    if varies(width, window.size, window.before):
        _write_ranged(writer, kernel, processor, tile, parts, lanes, parallel)
        return
    starts = [min(start, width - tile) for start in range(0, width, tile)]

    with writer.tasks([parts, *outer, len(starts)], bool(parallel)) as (part, *row, number):
        first = writer.let(least(number * tile, width - tile))
        if region:
            row[:2] = map(writer.let, coordinates(region.row + row[1], kernel.out.shape[:2]))
        for inside, run in groupby(enumerate(starts), lambda entry: _inside(window, entry[1], tile)):
            numbers = [position for position, _ in run]
            with writer.when(within(number - numbers[0], len(numbers))), writer.loop(share) as step:
                channel = (part * share + step) * lanes
                channel = writer.let(least(channel, channels - lanes) if channels % lanes else channel)
                corner = [*row, first, region.column + channel if region else channel]
                _write_tile(writer, kernel, processor, corner, tile, lanes, inside)


def _write_ranged(
    writer: Writer, kernel: Kernel, processor: Processor, tile: int, parts: int, lanes: int, parallel: int
) -> None:
    """Where the edges lie is not known, so tiles that touch one share code that tests each column."""
    assert isinstance(kernel.core, Stencil)
    (*outer, width, channels), window = kernel.out.shape, kernel.core.windows[-1]
    share, columns = ceil_div(channels, lanes) // parts, range((tile - 1) * window.stride + window.span)
    with writer.tasks([parts, *outer, ceil_div(width, tile)], parallel) as (part, *row, number):
        first = writer.let(index(last_start(number * tile, width, tile)))
        start = window.source(first, 0)
        ends = [start >= 0, start + len(columns) <= index(window.size)] if window.padded else []
        clear = every([*ends, at_least(width, tile)])
        for tested, applies in [
            (False, clear),
            *([] if clear is True else [(True, clear is False or tirx.Not(clear))]),
        ]:
            with writer.when(applies), writer.loop(share) as step:
                channel = writer.let(least((part * share + step) * lanes, channels - lanes))
                _write_tile(writer, kernel, processor, [*row, first, channel], tile, lanes, columns, tested)


def _inside(window: Window, start: int, tile: int) -> range:
    """Which of the columns under a tile, counted from its first, lie in the data."""
    first = window.source(start, 0)
    return range(max(0, -first), min((tile - 1) * window.stride + window.span, window.size - first))


def _write_tile(
    writer: Writer,
    kernel: Kernel,
    processor: Processor,
    corner: list[Expr],
    tile: int,
    lanes: int,
    inside: range,
    tested: bool = False,
) -> None:
    assert isinstance(kernel.core, Stencil)
    *windows, window = kernel.core.windows
    image, *row, first, channel = corner
    data, weights, zero_point = (*kernel.inputs, None, None)[:3]
    assert data is not None
    wanted = next(term.dtype for term in kernel.formula if term.op == "core")
    held, dtype = ("int16", "int32") if multiplies_bytes(kernel, processor) else (wanted, wanted)
    combine = OPERATIONS[kernel.core.combine]

    def read(view: View, position: list[Expr]) -> Expr:
        value = writer.load(view.buffer, view.offset + dot(position, view.strides), lanes, view.strides[-1])
        return cast(spread(value, lanes), held)

    shift = None if zero_point is None else writer.let(read(zero_point, [0]))
    totals = [writer.variable(identity(kernel.core.combine, dtype, lanes)) for _ in range(tile)]
    with writer.loops([w.kernel for w in windows]) as taps:
        source = [writer.let(w.source(at, tap)) for w, at, tap in zip(windows, row, taps, strict=True)]
        with writer.when(*(within(at, w.size) for w, at in zip(windows, source, strict=True) if w.padded)):
            factors = [
                writer.let(read(weights, [*taps, tap, channel])) for tap in range(window.kernel) if weights
            ]
            for column in inside:
                uses = [
                    (total, tap)
                    for result, total in enumerate(totals)
                    for tap in range(window.kernel)
                    if result * window.stride + tap * window.dilation == column
                ]
                if not uses:
                    continue
                place = window.source(first, 0) + column
                with writer.when(within(place, window.size)) if tested else nullcontext():
                    value = read(data, [image, *source, place, channel])
                    value = writer.let(value if shift is None else value - shift)
                    for total, tap in uses:
                        term = cast(value, dtype) * cast(factors[tap], dtype) if factors else value
                        total.set(combine(term, total.value))

    for result, total in enumerate(totals):
        position = [image, *row, first + result, channel]

        def locate(view: View, position: list[Expr] = position) -> tuple[Expr, int]:
            return view.offset + dot(position, view.strides), view.strides[-1]

        with writer.when(within(first + result, kernel.out.shape[-2])) if tested else nullcontext():
            finish(writer, kernel, locate, lanes, cast(total.value, wanted))
