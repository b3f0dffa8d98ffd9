"""The register tile and the blocking of a matrix product or convolution."""

from dataclasses import replace
from math import gcd, prod
from typing import NamedTuple

from modelbuild_compiler.ir.extents import ceil_div, divisors
from modelbuild_compiler.ir.formula import cost
from modelbuild_compiler.ir.kernel import Contraction, Kernel, symbols_in
from modelbuild_compiler.schedule.context import Revision, Scheduling, scheduled
from modelbuild_compiler.schedule.packing import excess_of_pairs, pack
from modelbuild_compiler.schedule.requantizing import is_brief
from modelbuild_compiler.sizes import Extent, typical, upper, varies
from modelbuild_compiler.target.dot import Dot, dot_for, paired_dot
from modelbuild_compiler.target.processor import CACHE_LINE, Processor

#: Each row of a tile needs an address register.
MOST_ROWS = 12
#: Fewer independent sums than this leave the multipliers waiting for their own results.
_SUMS_IN_FLIGHT = 8
_MANY_TILES = 16
#: A generator's `prefetch`. Tiles share the fetching of the next panel, but most of its calls have one tile.
#: That fetches only a little ahead, since the panel after a thread's last is another thread's.
NEAR_IF_ALONE = 2
#: The `prefetch` that fetches once for all the steps of an unrolled turn. With 1 each step does, which a
#: ranged library needs: its short inputs have few tiles to share the fetching.
EACH_TURN = 3
#: The `prefetch` by which each tile fetches enough to be the only one. With 1 it fetches its share at the
#: typical size, and where a step spans several lines a short input then waits for most of its weights.
FOR_FEW_TILES = 4
_FIRST_CACHE_BYTES, _LEAST_SLICE_BYTES = 32 << 10, 10 << 10
#: A sum of fewer steps is short.
_MANY_STEPS = 64
#: With this many rows for each, threads do better to keep their own rows than their own weights.
_ROWS_OF_A_THREAD = 48


class _Slicing(NamedTuple):
    """Weights that take `from_bytes` for one vector of columns are cut along K, into at most `most_bytes`."""

    from_bytes: int
    most_bytes: int


#: For the first cache, and for the second. Only with AVX2's floats has the first been found to pay.
_NEAR_SLICES, _FAR_SLICES = _Slicing(24 << 10, 20 << 10), _Slicing(64 << 10, 96 << 10)
#: Where the height varies, each slice of a tile takes longer to begin.
_RANGED_SLICES_BYTES = 32 << 10


def schedule(kernel: Kernel, scheduling: Scheduling, paired: bool = False) -> Kernel:
    """The tiles of a `paired` product need more inputs, which its caller adds."""
    assert isinstance(kernel.core, Contraction)
    data, weights, *padding = kernel.inputs
    reduction_lanes = _reduction_lanes(kernel, scheduling)
    step, processor, style = _step(kernel, scheduling, reduction_lanes)
    step, style = (paired_dot(processor), {"paired": 1}) if paired else (step, style)
    all_rows, steps = prod(kernel.out.shape[kernel.core.batch : -1]), typical(kernel.steps)
    # Where sizes vary, a tile serves the larger ones too.
    height = max(typical(all_rows), min(upper(all_rows), MOST_ROWS))
    needed = ceil_div(max(1, typical(kernel.out.shape[-1])), step.lanes)
    vector_bytes = steps * step.lanes * weights.itemsize

    is_stored = weights.buffer.static and not (symbols_in([weights]) or kernel.core.batch or reduction_lanes)
    # Most calls of a generator have one row.
    is_like_fixed = not kernel.symbols or (
        scheduling.revision >= Revision.RANGED_SLICES and not scheduling.program.generates
    )
    can_slice = is_stored and not step.by_element and height > MOST_ROWS
    slice_bytes = _slice_bytes(kernel, scheduling, step) if can_slice and is_like_fixed else 0

    def row_options(vectors: int) -> range:
        most = min(height, MOST_ROWS, step.most_rows(vectors))
        return range(ceil_div(most, 2), most + 1)

    def time(vectors: int, rows: int) -> float:
        panels = [vectors] * (needed // vectors) + [needed % vectors] * (needed % vectors > 0)
        issued = ceil_div(rows, step.rows) * step.rows
        each = sum(max(issued * n, _SUMS_IN_FLIGHT) + step.row_cost * rows + 0.5 * n for n in panels)
        spills = vectors * vector_bytes > processor.cache_bytes and height > rows
        # A lower tile that ends the rows counts as a share of a whole one.
        tiles = ceil_div(height, rows) - 0.4 * (0 < height % rows <= low_rows(all_rows, rows) > 1)
        if slice_bytes:
            return tiles * each * ceil_div(len(panels), processor.cores) / len(panels)
        return tiles * each * (1.1 if spills else 1) * (1.02 if needed % vectors else 1)

    def best_rows(vectors: int) -> int:
        return min(row_options(vectors), key=lambda rows: time(vectors, rows))

    widths = [n for n in (1, 2, 3, 4, 5, 6, 8) if n <= needed and step.most_rows(n) >= min(height, 3)]
    vectors = scheduling.choose("vectors", widths, min(widths, key=lambda n: time(n, best_rows(n))))
    rows = scheduling.choose("rows", row_options(vectors), best_rows(vectors))

    tiles, panel_bytes, slices = ceil_div(height, rows), vectors * vector_bytes, 0
    if can_slice and needed > vectors and panel_bytes > _FIRST_CACHE_BYTES:
        slices = _slices(kernel.core, scheduling, step, panel_bytes, slice_bytes)
    blocks = _blocks(kernel, scheduling, tiles, needed * vector_bytes, slices) if needed > vectors else 1

    depth = kernel.core.depth // step.group // max(1, slices)
    turns = [1] if step.by_element else divisors(depth, 4)
    unrolls = is_avx2_float(step) and is_like_fixed and not varies(depth) and depth >= _MANY_STEPS
    unroll = scheduling.choose(
        "unroll", turns, scheduling.revised(Revision.CACHES, turns[-1] if unrolls else 1, 1)
    )
    panels = ceil_div(needed, vectors) * typical(prod(weights.distinct().shape[: kernel.core.batch]))
    cold = weights.buffer.static and tiles > 1 and panels > 1
    way = EACH_TURN if unroll > 1 and not kernel.symbols else 1
    step_bytes = vectors * step.lanes * step.group * weights.itemsize
    if step_bytes >= 2 * CACHE_LINE and not step.by_element and low_rows(all_rows, rows) > 1:
        way = FOR_FEW_TILES
    prefetch = _prefetch(scheduling, panels * panel_bytes, way) if cold else 0
    # Whether this helps or hurts depends on the processor's own prefetching, so only tuning asks for it.
    streams = is_stored and not (kernel.symbols or step.by_element) and panel_bytes > _FIRST_CACHE_BYTES
    lookahead = scheduling.choose("lookahead", (0, 16) if streams else (), 0)
    is_quick = step.name == "vnni" and vectors > 1 and scheduling.revision >= Revision.FEWER_PRODUCTS
    short = steps // step.group < _MANY_STEPS and (
        cost(kernel.formula) < 12 or (is_quick and is_brief(kernel))
    )
    inline = 0 if slices or varies(kernel.out.shape[-1]) else scheduling.choose("inline", (0, 1), int(short))
    parallel = scheduling.parallel(kernel)

    packed = pack(scheduling.program, weights, vectors * step.lanes, step, kernel.core.batch)
    checks = [excess_of_pairs(scheduling.program, packed)] if step.name == "pmaddubsw" else []
    kernel = replace(kernel, inputs=(data, packed, *padding, *checks))
    return scheduled(
        kernel,
        reduction_lanes=reduction_lanes,
        vectors=vectors,
        rows=rows,
        blocks=blocks,
        prefetch=prefetch,
        unroll=unroll,
        inline=inline,
        parallel=parallel,
        **style,
        **{name: answer for name, answer in (("slices", slices), ("lookahead", lookahead)) if answer},
    )


def is_avx2_float(step: Dot) -> bool:
    return (step.name, step.data, step.lanes) == ("fma", "float32", 8)


def _step(
    kernel: Kernel, scheduling: Scheduling, reduction_lanes: int
) -> tuple[Dot, Processor, dict[str, int]]:
    """The multiplication, and what `Scheduling.by_element` gives."""
    data, weights, *_ = kernel.inputs
    step = dot_for(data.dtype, weights.dtype, scheduling.processor, reduction_lanes)
    processor, style = scheduling.by_element(step.by_element and data.dtype != "float16")
    return dot_for(data.dtype, weights.dtype, processor, reduction_lanes) if style else step, processor, style


def _slice_bytes(kernel: Kernel, scheduling: Scheduling, step: Dot) -> int:
    """The most that the rule allows a slice of a panel, or 0 if it would not cut this sum."""
    slicing = _NEAR_SLICES if is_avx2_float(step) else _FAR_SLICES
    vector_bytes = typical(kernel.steps) * step.lanes * kernel.inputs[1].itemsize
    is_deep = vector_bytes >= max(slicing.from_bytes, _RANGED_SLICES_BYTES * bool(kernel.symbols))
    is_wide = ceil_div(typical(kernel.out.shape[-1]), step.lanes) >= 4 * scheduling.processor.cores
    return slicing.most_bytes * (is_deep and is_wide and scheduling.revision >= Revision.CACHES)


def _prefetch(scheduling: Scheduling, weight_bytes: int, best: int) -> int:
    since = Revision.PHASES if best == FOR_FEW_TILES else Revision.RANGED_SLICES
    usual = scheduling.revised(since, best, 1) * (weight_bytes > 128 << 10)
    way = scheduling.choose("prefetch", (0, 1, best), usual)
    return NEAR_IF_ALONE if way and scheduling.program.generates else way


def _slices(core: Contraction, scheduling: Scheduling, step: Dot, panel_bytes: int, most_bytes: int) -> int:
    """Into how many parts each tap's weights are cut. With 0, a tile's sums stay in registers throughout."""
    tap_bytes = panel_bytes // prod(window.kernel for window in core.windows)
    cuts = divisors(core.depth // step.group, 64)
    options = [n for n in cuts if _LEAST_SLICE_BYTES <= tap_bytes // n <= _FAR_SLICES.most_bytes]
    usual = next((n for n in options if tap_bytes // n <= most_bytes), 0)
    return scheduling.choose("slices", (0, *options), usual)


def _blocks(kernel: Kernel, scheduling: Scheduling, tiles: int, weight_bytes: int, slices: int) -> int:
    """A block of tiles meets every panel before the next block starts, so its data has to stay in cache."""
    assert isinstance(kernel.core, Contraction)
    processor, cores = scheduling.processor, scheduling.processor.cores
    height = prod(kernel.out.shape[kernel.core.batch : -1])
    cached = 1 if varies(height) else max(1, typical(cached_blocks(kernel, processor)))
    first = blocks = ceil_div(cached, cores) * cores if weight_bytes <= processor.cache_bytes // 2 else cached
    if not kernel.symbols:
        # Only a slice of the block's data is in use at a time.
        blocks = ceil_div(cached, 2) if slices else blocks
        blocks = ceil_div(blocks, cores) * cores if height >= cores * _ROWS_OF_A_THREAD else blocks
        # Where all the weights stay in the first cache, a large result is best written in order.
        is_large = kernel.out.size * kernel.out.itemsize > processor.cache_bytes and not kernel.core.batch
        blocks = tiles if is_large and weight_bytes <= _FIRST_CACHE_BYTES else blocks
    options = {min(tiles, n) for n in (1, cores, 2 * cores, 4 * cores, 16 * cores, tiles, first)}
    return scheduling.choose(
        "blocks", options, min(tiles, scheduling.revised(Revision.CACHES, blocks, first))
    )


def low_rows(height: Extent, rows: int) -> int:
    """The rows of the second tile that a varying height has. Among many tiles, it would save too little."""
    return ceil_div(rows, 2) if varies(height) and typical(height) < _MANY_TILES * rows else 1


def cached_blocks(kernel: Kernel, processor: Processor) -> Extent:
    """Into how many blocks the rows have to be cut, for the data of each to stay in cache."""
    assert isinstance(kernel.core, Contraction)
    data = kernel.inputs[0]
    return ceil_div(prod(data.shape[kernel.core.batch :]) * data.itemsize, processor.cache_bytes // 2)


def cached_tiles(kernel: Kernel, processor: Processor, rows: int) -> int:
    """The most tiles of a block, where the height varies and the sum is cut into slices."""
    data, height = kernel.inputs[0], prod(kernel.out.shape[:-1])
    tile_bytes = rows * ceil_div(typical(data.size) * data.itemsize, typical(height))
    return min(ceil_div(processor.cache_bytes, tile_bytes), ceil_div(upper(height), rows))


def _reduction_lanes(kernel: Kernel, scheduling: Scheduling) -> int:
    """The lanes of a reduction-vectorized product, whose vectors lie along K. 0 lays them across columns.

    Few columns would leave most lanes idle. Along K none are, but each sum's lanes must be added up.
    """
    assert isinstance(kernel.core, Contraction)
    data, weights, *_ = kernel.inputs
    step, columns = dot_for(data.dtype, weights.dtype, scheduling.processor), kernel.out.shape[-1]
    if varies(columns, kernel.steps):
        return 0
    lanes = gcd(kernel.core.depth, step.lanes)
    if step.name != "fma" or lanes < 4 or columns >= 2 * step.lanes or columns == step.lanes:
        return 0
    along = 1.1 * columns * (kernel.steps / lanes + 6) + ceil_div(columns, 4) * cost(kernel.formula)
    across = ceil_div(columns, step.lanes) * (kernel.steps + cost(kernel.formula))
    return scheduling.choose(
        "reduction_lanes", (0, lanes) if along < 2 * across else (), lanes if along < across else 0
    )
