"""Whether a convolution takes Winograd's algorithm, with which tile, and where its weights are transformed.

Transformed weights are 1.8 or 4 times as large. A library stores them so only as far as it has room, and else
transforms them in each call. For few tiles the product does that as it goes: in registers, or in slices.
"""

from collections import Counter
from math import prod

from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import (
    Contraction,
    Kernel,
    symbols_in,
)
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.winograd import AXIS_POINTS, POINTS, grid_of, groups_of, has_tiles
from modelbuild_compiler.schedule import winograd_axis, winograd_phases
from modelbuild_compiler.schedule.context import LATEST, Revision, Scheduling
from modelbuild_compiler.sizes import typical
from modelbuild_compiler.target.dot import integer_dot
from modelbuild_compiler.target.processor import Processor

#: With fewer tiles, each transformed weight is used too seldom to repay reading it, and storing it.
_FEWEST_TILES = 32
#: What transforming one element costs, in multiply-adds.
_TRANSFORM_COST = 20
#: Integer weights are transformed in every call, which costs as much as this many more tiles.
_WIDENING_COST = 24
#: The same for float weights.
_TRANSFORMING_COST = 18
#: Transforming weights in registers makes each multiply-add cost this many, in a tile of this height.
_IN_REGISTERS_COST, IN_REGISTERS_ROWS = 1.6, 4
#: The sums of such a tile take 24 registers.
_FEWEST_REGISTERS = 32
#: Transforming them in slices costs as much as this many more tiles. Every panel reads all the tiles anew.
_IN_SLICES_COST, MOST_TILES_IN_SLICES = 6, 64
_FEWEST_CHANNELS_FOR_FEW_TILES = 64
#: The decision `winograd` is the tile, plus one of these for float weights that are not stored transformed.
EACH_CALL, IN_REGISTERS, IN_SLICES = 10, 20, 30
#: Or plus this, for a transform along the first axis alone, whose weights are stored.
ONE_AXIS = 40
#: Or plus this, for both axes at a stride of 2. Those weights are stored too.
PHASES = 50
#: Only tuning asks for F(3x3). It lies between these, and gains where F(4x4) would wait for its weights.
_RULE_TILES = 2, 4
#: By how much transformed weights may enlarge a library: this share of all weights, or this many bytes.
_ROOM_SHARE, _ROOM_BYTES = 0.08, 256 << 10
#: With more channels, 4 times a sum of 8-bit products might not fit in 32 bits.
_MOST_INTEGER_CHANNELS = (1 << 31) // (4 * 9 * 255 * 128)


def choose_way(kernel: Kernel, scheduling: Scheduling) -> int:
    """0 is a direct convolution."""
    usual = _best(kernel, _costs(kernel, scheduling.processor, scheduling.revision), scheduling.compact)
    return scheduling.choose("winograd", (0, *_ways(kernel, scheduling.processor)), usual)


def is_direct(kernel: Kernel, processor: Processor) -> bool:
    """Whether the rule would have no use for Winograd's algorithm, given all the room.

    Which kernels are chained depends on it, and so do their ids. Therefore it goes by one revision for good.
    """
    return not _best(kernel, _costs(kernel, processor, Revision.RANGED_SLICES), compact=False)


def vectors_in_slices(processor: Processor) -> int:
    return 4 if processor.by_element else 2


def without_room(program: Program, processor: Processor) -> set[Kernel]:
    """The kernels, anonymous, whose weights are to stay small. Room goes where a byte saves the most time."""
    calls = Counter(k.anonymous() for k in program.kernels if isinstance(k, Kernel) and _ways(k, processor))
    room = max(_ROOM_BYTES, _ROOM_SHARE * sum(view.size * view.itemsize for view in program.parameters))
    wishes = []
    for kernel, count in calls.items():
        costs = _costs(kernel, processor)
        if growth := _growth(kernel, fastest := _best(kernel, costs, False)):
            wishes.append(
                ((costs[_best(kernel, costs, True)] - costs[fastest]) / growth, count * growth, kernel)
            )
    refused = set()
    for _, growth, kernel in sorted(wishes, key=lambda wish: -wish[0]):
        if growth <= room:
            room -= growth
        else:
            refused.add(kernel)
    return refused


def _growth(kernel: Kernel, way: int) -> int:
    """In bytes."""
    assert isinstance(kernel.core, Contraction)
    weights = kernel.inputs[1]
    if way > PHASES:
        return weights.size * weights.itemsize * ((way - PHASES + 2) ** 2 - 9) // 9
    if way > ONE_AXIS:
        taps = AXIS_POINTS * groups_of(kernel.core.windows[0], way - ONE_AXIS)
        return weights.size * weights.itemsize * (taps - weights.shape[0]) // weights.shape[0]
    is_stored = way in POINTS and weights.dtype == "float32"
    return is_stored * weights.size * weights.itemsize * ((way + 2) ** 2 - 9) // 9


def _ways(kernel: Kernel, processor: Processor) -> list[int]:
    if not isinstance(kernel.core, Contraction) or kernel.core.batch or not kernel.core.windows:
        return []
    data, weights, *_ = kernel.inputs
    if not weights.buffer.static or symbols_in([weights]) or kernel.out.buffer.static:
        return []
    if not has_tiles(kernel.core.windows, weights):
        one_axis = [ONE_AXIS + tile for tile in winograd_axis.tiles_for(kernel, processor)]
        return one_axis + [PHASES + tile for tile in winograd_phases.tiles_for(kernel)]
    is_wide = min(weights.shape[-2:]) >= _FEWEST_CHANNELS_FOR_FEW_TILES

    def in_slices(tile: int) -> list[int]:
        fits = is_wide and _tiles(kernel, tile) <= MOST_TILES_IN_SLICES
        return [IN_SLICES + tile] * fits

    if (data.dtype, weights.dtype) == ("int16", "int8"):
        ways = [2, *in_slices(2) * (integer_dot(processor).group == 2)]
        return ways if kernel.core.depth <= _MOST_INTEGER_CHANNELS else []
    if not data.dtype == weights.dtype == "float32":
        return []
    has_registers = processor.registers >= _FEWEST_REGISTERS and not processor.by_element
    return [
        *POINTS,
        *(EACH_CALL + tile for tile in _RULE_TILES),
        *[IN_REGISTERS + 4] * (has_registers and is_wide),
        *in_slices(4),
    ]


def _tiles(kernel: Kernel, tile: int) -> int:
    return prod(map(typical, grid_of(kernel, tile)))


def _costs(kernel: Kernel, processor: Processor, revision: Revision = LATEST) -> dict[int, float]:
    """Of the ways that the rule considers, in multiply-adds."""
    costs: dict[int, float] = {0: typical(kernel.out.size * kernel.steps)}
    for way in _ways(kernel, processor):
        if way > IN_REGISTERS and kernel.symbols and revision < Revision.RANGED_WINOGRAD:
            continue
        if way > PHASES:
            if revision >= Revision.PHASES and way - PHASES <= winograd_phases.LARGEST_BY_RULE:
                costs[way] = winograd_phases.cost(kernel, way - PHASES, processor)
            continue
        if way > ONE_AXIS:
            if revision >= Revision.FEWER_PRODUCTS:
                costs[way] = winograd_axis.cost(kernel, way - ONE_AXIS)
            continue
        depth, columns, tile = kernel.inputs[0].shape[-1], typical(kernel.out.shape[-1]), way % EACH_CALL
        tiles = _tiles(kernel, tile)
        if tile not in _RULE_TILES:
            continue
        if way > IN_SLICES:
            if revision < Revision.CACHES:
                continue
            span = vectors_in_slices(processor) * processor.lanes
            # Each thread takes whole panels.
            issued = ceil_div(columns, span * processor.cores) * span * processor.cores
            uses = (tiles + _IN_SLICES_COST) * issued / columns
        elif way > IN_REGISTERS:
            uses = ceil_div(tiles, IN_REGISTERS_ROWS) * IN_REGISTERS_ROWS * _IN_REGISTERS_COST
        elif tiles < _FEWEST_TILES:
            continue
        else:
            uses = tiles + (
                _WIDENING_COST if kernel.inputs[1].dtype == "int8" else _TRANSFORMING_COST * (way > tile)
            )
        costs[way] = (tile + 2) ** 2 * (uses * depth * columns + tiles * _TRANSFORM_COST * (depth + columns))
    return costs


def _best(kernel: Kernel, costs: dict[int, float], compact: bool) -> int:
    return min((way for way in costs if not (compact and _growth(kernel, way))), key=costs.__getitem__)
