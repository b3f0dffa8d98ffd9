"""Winograd's algorithm for a 3x3 convolution of stride 2: 81 products for a tile of 4x4, in the place of 144.

Along each axis, the outer two taps meet only the even positions, and make a convolution of stride 1. The
middle tap meets only the odd ones. These are transformed to the same points, so both add to the same sums,
and all points share that tap's weights.
"""

from dataclasses import replace
from math import prod

from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Contraction, Kernel, Window, WinogradInput, WinogradPhases
from modelbuild_compiler.ir.winograd import PHASED_TILES, grid_of, phased_matrices, plain
from modelbuild_compiler.schedule import parted
from modelbuild_compiler.schedule.context import Scheduling, scheduled
from modelbuild_compiler.schedule.winograd_buffers import allocate_planes, in_rows, transformed_weights
from modelbuild_compiler.sizes import typical
from modelbuild_compiler.target.processor import Processor

#: What it costs, in multiply-adds, to make an element of the transformed data, and to transform a sum back.
#: The first is for AVX2. It mostly waits for memory, so with wider vectors it counts for more.
_INPUT_COST, _SUM_COST = 32, 20
#: A larger tile seldom gains what its count of products promises, so only tuning asks for it.
LARGEST_BY_RULE = 4
#: Reading the larger weights costs as much as this many more tiles.
_READING_COST = 8
_FEWEST_CHANNELS = 16


def tiles_for(kernel: Kernel) -> list[int]:
    """Those that save multiplications."""
    assert isinstance(kernel.core, Contraction)
    (data, weights, *_), windows = kernel.inputs, kernel.core.windows
    if {data.dtype, weights.dtype} != {"float32"} or (data.rank, data.strides[-1]) != (4, 1):
        return []
    if [(w.kernel, w.stride, w.dilation) for w in windows] != [(3, 2, 1)] * 2:
        return []
    direct = 9 * typical(prod(kernel.out.shape[:-1])) * (min(weights.shape[-2:]) >= _FEWEST_CHANNELS)
    counts = {tile: prod(grid_of(kernel, tile)) for tile in PHASED_TILES}
    return [
        tile
        for tile, n in counts.items()
        if typical(n) * (2 * tile + 1) ** 2 < direct and parted.fills_a_tile(n)
    ]


def cost(kernel: Kernel, tile: int, processor: Processor) -> float:
    """In multiply-adds."""
    (*_, depth, columns), count = kernel.inputs[1].shape, typical(prod(grid_of(kernel, tile)))
    products = count * (2 * tile + 1) ** 2 * depth * (columns + _INPUT_COST * ceil_div(processor.lanes, 8))
    return products + columns * (
        count * (tile + 1) ** 2 * _SUM_COST + (tile + 2) ** 2 * depth * _READING_COST
    )


def schedule(kernel: Kernel, scheduling: Scheduling, tile: int) -> Kernel:
    assert isinstance(kernel.core, Contraction)
    program, processor, (data, weights, *_) = scheduling.program, scheduling.processor, kernel.inputs
    grid, depth, side = grid_of(kernel, tile), kernel.core.depth, 2 * tile + 1
    tiles = allocate_planes(program, (side, side, *grid, depth), "float32")
    forth = Kernel(WinogradInput(tile, kernel.core.windows), (data,), plain("float32"), tiles)
    program.kernels.append(forth)

    # To the rule for products, this is a convolution with a tap for each matrix of weights.
    product, rows = Contraction(0, (Window(tile + 2, 1, tile + 2),) * 2, depth), in_rows(tiles)
    weights, cores = transformed_weights(program, weights, phased_matrices(tile)[1]), processor.cores
    # Weights that leave the cache cost more to read again than the data does.
    is_large = weights.size * weights.itemsize > processor.cache_bytes // 2
    own = scheduling.preferring(blocks=1) if is_large else scheduling
    (_, packed), decisions = parted.schedule(
        product, (rows.move(2, 0), weights), own.answered(slices=0, lookahead=0), (tile + 1) ** 2
    )
    decisions["blocks"] = max(decisions["blocks"], ceil_div(cores, packed.shape[0]))
    return scheduled(replace(kernel, core=WinogradPhases(tile), inputs=(rows, packed)), **decisions)
