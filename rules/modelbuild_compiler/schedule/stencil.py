"""The tile and the shares of channels of a pool or depthwise convolution."""

from math import prod

from modelbuild_compiler.ir.extents import ceil_div, divisors
from modelbuild_compiler.ir.formula import cost
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.schedule.context import Revision, Scheduling, scheduled
from modelbuild_compiler.schedule.requantizing import is_brief
from modelbuild_compiler.sizes import typical
from modelbuild_compiler.target.processor import Processor


def multiplies_bytes(kernel: Kernel, processor: Processor) -> bool:
    """64-bit ARM multiplies widened bytes into integer sums in fewer steps than it makes floats of them."""
    sizes = [view.itemsize for view in kernel.inputs[:2]]
    return processor.by_element and sizes == [1, 1]


def stencil_lanes(kernel: Kernel, processor: Processor) -> int:
    if multiplies_bytes(kernel, processor):
        return 2 * processor.lanes
    is_bytes = len(kernel.inputs) == 1 and kernel.inputs[0].itemsize == kernel.out.itemsize == 1
    return processor.vector_bytes if processor.by_element and is_bytes else processor.lanes


def schedule(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    *outer, width, channels = (max(1, typical(extent)) for extent in kernel.out.shape)
    is_wider = stencil_lanes(kernel, scheduling.processor) != scheduling.processor.lanes
    processor, style = scheduling.by_element(is_wider)
    # Each result of a tile has its own copy of the formula.
    is_short = processor.lanes >= 8 and scheduling.revision >= Revision.FEWER_PRODUCTS and is_brief(kernel)
    longest = min(width, 8 if is_short or cost(kernel.formula) < 16 else 4)
    tile = min(range(1, longest + 1), key=lambda n: ceil_div(width, n) * (n + 2))
    tile = scheduling.choose("tile", range(min(2, width), min(width, processor.registers // 2) + 1), tile)
    vectors = ceil_div(channels, stencil_lanes(kernel, processor))
    options = divisors(vectors, 16)
    tasks = prod(outer) * ceil_div(width, tile)
    parts = next((n for n in options if tasks * n >= 8 * processor.cores), options[-1])
    parts = scheduling.choose("parts", options[:4], parts)
    return scheduled(kernel, tile=tile, parts=parts, parallel=scheduling.parallel(kernel), **style)
