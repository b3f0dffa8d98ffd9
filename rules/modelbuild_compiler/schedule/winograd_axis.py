"""Winograd's algorithm along the first axis alone, for a convolution of any rank, size and stride.

Six products give a tile of up to five results, so stems, 5x5 and 3D convolutions need about half the
multiplications. The transform of the data adds whole rows, and costs little even with three channels.
"""

from dataclasses import replace
from math import prod

from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Contraction, Kernel, Window, WinogradAxis, WinogradRows
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.ir.winograd import AXIS_POINTS, group_taps, groups_of, matrices, plain
from modelbuild_compiler.schedule import parted
from modelbuild_compiler.schedule.context import Scheduling, scheduled
from modelbuild_compiler.sizes import lower, typical
from modelbuild_compiler.target.processor import Processor

#: What it costs, in multiply-adds, to make an element of the transformed data, and to put a sum aside.
_ROW_COST, _SUM_COST = 40, 12
#: Reading the larger weights costs as much as this many more rows of the product.
_READING_COST = 16


def tiles_for(kernel: Kernel, processor: Processor) -> list[int]:
    """Those that save multiplications."""
    assert isinstance(kernel.core, Contraction)
    (data, weights, *_), window = kernel.inputs, kernel.core.windows[0]
    if {data.dtype, weights.dtype} != {"float32"} or window.dilation != 1:
        return []
    if data.rank != len(kernel.core.windows) + 2 or weights.shape[-1] < processor.lanes:
        return []
    length = _row_length(data)
    if (
        min(map(lower, data.strides)) < 0
        or lower(length) < processor.lanes
        or typical(length) > typical(prod(data.shape[2:]))
    ):
        return []
    direct, (images, _, *across, _) = typical(window.count) * window.kernel, kernel.out.shape
    return [
        tile
        for tile in range(2, AXIS_POINTS)
        if typical(_taps(window, tile)) < direct
        and parted.fills_a_tile(images * ceil_div(window.count, tile) * prod(across))
    ]


def cost(kernel: Kernel, tile: int) -> float:
    """In multiply-adds."""
    assert isinstance(kernel.core, Contraction)
    (data, weights, *_), window = kernel.inputs, kernel.core.windows[0]
    images, _, *across, columns = kernel.out.shape
    parts, groups = images * ceil_div(window.count, tile) * AXIS_POINTS, groups_of(window, tile)
    uses = parts * prod(across) + AXIS_POINTS * _READING_COST
    products = uses * groups * prod(weights.shape[1:])
    transforms = parts * (groups * _row_length(data) * _ROW_COST + prod(across) * columns * _SUM_COST)
    return typical(products + transforms)


def schedule(kernel: Kernel, scheduling: Scheduling, tile: int) -> Kernel:
    assert isinstance(kernel.core, Contraction)
    program, (data, weights, *padding) = scheduling.program, kernel.inputs
    (window, *others), length = kernel.core.windows, _row_length(data)
    groups, lanes = groups_of(window, tile), scheduling.processor.lanes
    shape = (
        data.shape[0],
        ceil_div(window.count, tile),
        AXIS_POINTS,
        groups,
        ceil_div(length, lanes) * lanes,
    )
    rows = program.allocate(shape, "float32", static=False)

    windows = (Window(AXIS_POINTS, 1, AXIS_POINTS), Window(groups, 1, groups), *others)
    product = Contraction(0, windows, kernel.core.depth)
    operands = (
        rows.splice(4, 5, data.shape[2:], data.strides[2:]),
        _transformed(program, weights, window, tile),
    )
    inputs, decisions = parted.schedule(product, (*operands, *padding), scheduling)

    source = data.splice(2, data.rank, [length], [1])
    forth = Kernel(WinogradRows(tile, window), (source,), plain("float32"), rows)
    program.kernels.append(scheduled(forth, parallel=decisions["parallel"]))
    return scheduled(replace(kernel, core=WinogradAxis(tile, product), inputs=inputs), **decisions)


def _taps(window: Window, tile: int) -> int:
    """That all the results along the axis take together."""
    return ceil_div(window.count, tile) * AXIS_POINTS * groups_of(window, tile)


def _row_length(data: View) -> int:
    """The run of memory that one position along the axis has. The later axes may overlap in it."""
    return 1 + sum((n - 1) * stride for n, stride in zip(data.shape[2:], data.strides[2:], strict=True))


def _transformed(program: Program, weights: View, window: Window, tile: int) -> View:
    """[taps, …] becomes [points, groups, …]."""
    taps, groups = group_taps(tile), groups_of(window, tile)
    runs = program.pad_end(weights, 0, taps * window.stride).split(
        0, groups // window.stride, taps, window.stride
    )
    result = program.weighed_sums(matrices(tile, taps)[1], [runs.slice(1, n, 1) for n in range(taps)])
    return program.reshape(result, (AXIS_POINTS, groups, *weights.shape[1:]))
