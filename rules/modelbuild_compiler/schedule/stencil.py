"""The tile and the shares of channels of a pool or depthwise convolution."""

from math import prod

from modelbuild_compiler.ir.extents import ceil_div, divisors
from modelbuild_compiler.ir.formula import cost
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.schedule.context import Scheduling, scheduled
from modelbuild_compiler.sizes import typical


def schedule(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    *outer, width, channels = (max(1, typical(extent)) for extent in kernel.out.shape)
    processor = scheduling.processor
    # Each result of a tile has its own copy of the formula.
    longest = min(width, 8 if cost(kernel.formula) < 16 else 4)
    tile = min(range(1, longest + 1), key=lambda n: ceil_div(width, n) * (n + 2))
    tile = scheduling.choose("tile", range(min(2, width), min(width, processor.registers // 2) + 1), tile)
    vectors = ceil_div(channels, processor.lanes)
    options = divisors(vectors, 16)
    tasks = prod(outer) * ceil_div(width, tile)
    parts = next((n for n in options if tasks * n >= 8 * processor.cores), options[-1])
    parts = scheduling.choose("parts", options[:4], parts)
    return scheduled(kernel, tile=tile, parts=parts, parallel=scheduling.parallel(kernel))
