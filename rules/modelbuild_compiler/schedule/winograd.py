"""Winograd's 3x3 convolution: F(2x2) needs 2.25 times fewer multiplications, F(3x3) 3.24 and F(4x4) 4.

It is three kernels: transform tiles of the data, multiply by the transformed weights in one matrix product
for each point of a tile, and transform back. Where the transformed tiles would overflow the cache, one kernel
takes a band of tiles at a time through all three.

8-bit data that the processor has to widen to 16 bits anyway takes F(2x2), which is exact in integers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import log, prod

from modelbuild_compiler.ir.extents import ceil_div, divisors
from modelbuild_compiler.ir.kernel import (
    Contraction,
    Kernel,
    WinogradBands,
    WinogradInput,
    WinogradOutput,
    WinogradProduct,
    WinogradSlices,
    WinogradWeights,
)
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.ir.winograd import SUMS, band_product, grid_of, matrices, plain
from modelbuild_compiler.schedule import contraction
from modelbuild_compiler.schedule.context import Revision, Scheduling, scheduled
from modelbuild_compiler.schedule.winograd_buffers import (
    allocate_by_tile,
    allocate_planes,
    in_rows,
    transformed_weights,
)
from modelbuild_compiler.schedule.winograd_ways import (
    EACH_CALL,
    IN_REGISTERS,
    IN_REGISTERS_ROWS,
    IN_SLICES,
    MOST_TILES_IN_SLICES,
    vectors_in_slices,
)
from modelbuild_compiler.sizes import typical, upper, varies
from modelbuild_compiler.target.dot import dot_for
from modelbuild_compiler.target.processor import Processor

#: Of a product in slices: the highest tile, and the transformed weights that stay in the first cache.
_MOST_ROWS, _SLICE_BYTES = 8, 24 << 10
#: With weights transformed in registers, this many channels of them and of the data fill the first cache.
_DEPTH_IN_REGISTERS = 32


def schedule(kernel: Kernel, scheduling: Scheduling, way: int) -> Kernel:
    assert isinstance(kernel.core, Contraction)
    tile = way % EACH_CALL
    program, processor, (data, weights, *padding) = scheduling.program, scheduling.processor, kernel.inputs
    depth, columns, grid = data.shape[-1], kernel.out.shape[-1], grid_of(kernel, tile)
    if data.dtype == "float32":
        weights, padding = (
            transformed_weights(program, weights, matrices(tile)[1]) if way == tile else weights,
            [],
        )
    parallel = int(processor.cores > 1)
    count, style = typical(prod(grid)), _style_back(kernel, tile, scheduling)
    bands = [
        n for n in (6, 12, 15, 18, 20, 24, 36, 48) if n * processor.cores <= count and way < IN_REGISTERS
    ]
    if band := scheduling.choose("band", (0, *bands), _best_band(kernel, tile, count, bands, processor)):
        alone = replace(scheduling, processor=replace(processor, cores=1))
        product = _product(band_product(tile, band, data, weights, columns), alone, parallel)
        core, inputs = WinogradBands(tile, kernel.core.windows), (product.inputs[1], data, *padding)
        decisions = dict(product.schedule) | {"band": band, "parallel": parallel} | style
        return scheduled(replace(kernel, core=core, inputs=inputs), **decisions)

    by_tile = way > IN_REGISTERS and varies(*grid)
    allocate = partial(allocate_by_tile if by_tile else allocate_planes, program)
    tiles = allocate((tile + 2, tile + 2, *grid, depth), data.dtype)
    forth = WinogradInput(tile, kernel.core.windows)
    program.kernels.append(Kernel(forth, (data, *padding), plain(data.dtype), tiles))
    if way > IN_SLICES:
        products = _in_slices(tiles, weights, scheduling, parallel, allocate)
    else:
        products = allocate((tile + 2, tile + 2, *grid, columns), SUMS[data.dtype])
        product = Kernel(Contraction(2, (), depth), (tiles, weights), plain(products.dtype), products)
        multiply = _product if way < IN_REGISTERS else partial(_in_registers, kernel.out)
        own = scheduling.preferring(blocks=1) if way == tile and _streams(product, scheduling) else scheduling
        program.kernels.append(multiply(product, own, parallel))
    return scheduled(
        replace(kernel, core=WinogradOutput(tile), inputs=(products,)), parallel=parallel, **style
    )


def _streams(product: Kernel, scheduling: Scheduling) -> bool:
    """Whether the weights come from beyond the cache, while one point's tiles stay in it.

    All the tiles then share the fetching of the next panel, which keeps it at an even pace.
    """
    (tiles, weights), cache = product.inputs, scheduling.processor.cache_bytes
    is_few = typical(prod(tiles.shape[2:])) * tiles.itemsize <= cache // 16
    is_large = weights.dtype == "float32" and weights.size * weights.itemsize > cache
    return is_few and is_large and scheduling.revision >= Revision.RANGED_WINOGRAD


def _style_back(kernel: Kernel, tile: int, scheduling: Scheduling) -> dict[str, int]:
    """LLVM unrolls a tile's rows by itself, unless the last tile may have fewer."""
    rest = kernel.out.shape[1] % tile
    usual = scheduling.revised(Revision.RANGED_WINOGRAD, int(varies(rest)), 0)
    return {"unrolled": 1} if scheduling.choose("unrolled", (0, 1) if varies(rest) else (), usual) else {}


def _product(kernel: Kernel, scheduling: Scheduling, parallel: int) -> Kernel:
    """Weights that are not yet transformed are stored packed, and transformed just before."""
    kernel = contraction.schedule(kernel, scheduling)
    tiles, packed = kernel.inputs
    if packed.shape[0] == tiles.shape[0]:
        return kernel
    widened = allocate_planes(scheduling.program, (*tiles.shape[:2], *packed.shape[2:]), tiles.dtype)
    widening = Kernel(WinogradWeights(), (packed,), plain(tiles.dtype), widened)
    scheduling.program.kernels.append(scheduled(widening, parallel=parallel))
    return replace(kernel, inputs=(tiles, widened))


def _in_registers(result: View, kernel: Kernel, scheduling: Scheduling, parallel: int) -> Kernel:
    """`result` is the convolution's."""
    processor, tiles, out = scheduling.processor, in_rows(kernel.inputs[0]), in_rows(kernel.out)
    packed = _in_panels(scheduling.program, kernel.inputs[1], processor.lanes)
    kernel = replace(kernel, core=WinogradProduct(), inputs=(tiles, packed), out=out)
    points, _, count, depth = tiles.shape
    rows = min(IN_REGISTERS_ROWS, upper(count))
    cuts = divisors(depth, 2 * depth // _DEPTH_IN_REGISTERS)
    cuts = sorted(cuts, key=lambda n: (abs(log(depth / n / _DEPTH_IN_REGISTERS)), n))[:3]
    usual = scheduling.revised(Revision.RANGED_WINOGRAD, cuts[0], cuts[0] * varies(count))
    if not (slices := scheduling.choose("slices", cuts if varies(count) else (0, *cuts), usual)):
        return scheduled(kernel, rows=rows, parallel=parallel)
    # A block's tiles meet every panel, so they have to stay in cache.
    cached = max(1, processor.cache_bytes * 5 // 8 // (points**2 * rows * depth * tiles.itemsize))
    groups = ceil_div(upper(count), rows)
    block = min(cached, groups) if varies(count) else ceil_div(groups, ceil_div(groups, cached))
    low, narrow = _overhanging(result, points - 2, rows)
    return scheduled(kernel, rows=rows, parallel=parallel, slices=slices, block=block, low=low, narrow=narrow)


def _overhanging(result: View, tile: int, rows: int) -> tuple[int, int]:
    """Of `rows` tiles in a group, those that in every group end below the image, and those beside it."""
    if varies(*result.shape[1:3]):
        return 0, 0
    (_, height, width, _), across = result.shape, ceil_div(result.shape[2], tile)

    def last_of(period: int, count: int) -> int:
        return sum(1 << n for n in range(rows) if n % period >= period - count) * (rows % period == 0)

    low = last_of(ceil_div(height, tile) * across, across)
    return low * (height % tile > 0), last_of(across, 1) * (width % tile > 0)


def _in_slices(
    tiles: View,
    weights: View,
    scheduling: Scheduling,
    parallel: int,
    allocate: Callable[[Sequence[int], str], View],
) -> View:
    """Appends the kernel, and gives its products."""
    program, processor, (*_, depth, columns) = scheduling.program, scheduling.processor, weights.shape
    count, step = typical(prod(tiles.shape[2:-1])), dot_for(tiles.dtype, weights.dtype, processor)
    vectors = scheduling.choose("vectors", (2, 3, 4), vectors_in_slices(processor))
    most = min(count, step.most_rows(vectors), _MOST_ROWS)
    heights, span = range(ceil_div(most, 2), most + 1), vectors * step.lanes
    rows = scheduling.choose("rows", heights, min(heights, key=lambda n: ceil_div(count, n) * (n + 0.5)))
    staged_bytes = tiles.shape[0] * depth * span * tiles.itemsize
    cuts = sorted(
        divisors(depth // step.group, depth), key=lambda n: abs(log(staged_bytes / n / _SLICE_BYTES))
    )
    # Fetching has been found to pay with AVX-512, and with AVX2's floats. One tile does best in thin slices.
    is_avx2 = contraction.is_avx2_float(step) and scheduling.revision >= Revision.RANGED_SLICES
    slices = scheduling.choose("slices", cuts[:3], max(cuts[:3]) if is_avx2 and rows == count else cuts[0])
    usual = scheduling.revised(Revision.FEWER_PRODUCTS, int(processor.lanes == 16 or is_avx2), 0)
    lookahead = scheduling.choose("lookahead", (0, 1), usual)
    packed = _in_panels(program, weights, span, step.group)
    products = allocate((*tiles.shape[:-1], packed.shape[0] * span), step.result)
    product = Kernel(WinogradSlices(), (in_rows(tiles), packed), plain(step.result), in_rows(products))
    largest = min(upper(prod(tiles.shape[2:-1])), MOST_TILES_IN_SLICES)
    block = {"block": ceil_div(largest, rows)} if varies(*tiles.shape) else {}
    program.kernels.append(
        scheduled(product, rows=rows, slices=slices, parallel=parallel, lookahead=lookahead, **block)
    )
    return products.slice(products.rank - 1, 0, columns)


def _in_panels(program: Program, weights: View, width: int, group: int = 1) -> View:
    """[3, 3, K, N] becomes [N / width, K / group, 3, 3, width * group]."""
    padded = program.pad_end(weights, -1, width)
    parts = padded.split(3, padded.shape[3] // width, width)
    if group == 1:
        return program.dense(parts.permute([3, 2, 0, 1, 4]))
    packed = program.dense(parts.split(2, parts.shape[2] // group, group).permute([4, 2, 0, 1, 5, 3]))
    return View.dense(packed.buffer, (*packed.shape[:4], width * group))


def _best_band(kernel: Kernel, tile: int, count: int, bands: Sequence[int], processor: Processor) -> int:
    """Bands keep the transformed tiles in cache, at the price of reading the weights once for each."""
    data, columns, points = kernel.inputs[0], kernel.out.shape[-1], (tile + 2) ** 2
    pixel_bytes = data.shape[-1] * data.itemsize
    tile_bytes, weight_bytes = points * (pixel_bytes + 4 * columns), points * pixel_bytes * columns

    def traffic(band: int) -> float:
        if not band:
            return weight_bytes + 4 * count * tile_bytes
        cached = weight_bytes + band * tile_bytes <= processor.cache_bytes
        tasks = ceil_div(ceil_div(count, band), processor.cores) * processor.cores
        # A tile that the last band repeats, or that a thread waits for, is like reading a share of them.
        return (processor.cores if cached else tasks) * weight_bytes + (
            tasks * band - count
        ) * weight_bytes / 4

    return min([0, *(n for n in bands if n >= 12 and n * tile_bytes <= processor.cache_bytes)], key=traffic)
