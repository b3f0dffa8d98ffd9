"""A product whose sum is kept apart for each tap of its first window, so that the parts can be recombined."""

from math import prod

from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Contraction, Kernel
from modelbuild_compiler.ir.program import frame
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.ir.winograd import plain
from modelbuild_compiler.schedule import contraction
from modelbuild_compiler.schedule.context import Scheduling
from modelbuild_compiler.sizes import Extent, lower, typical, varies


def fills_a_tile(rows: Extent) -> bool:
    """Whether at every size the product has rows enough. Its last tile overlaps the one before."""
    return not varies(rows) or lower(rows) >= contraction.MOST_ROWS


def schedule(
    core: Contraction, inputs: tuple[View, ...], scheduling: Scheduling, parts: int = 0
) -> tuple[tuple[View, ...], dict[str, int]]:
    """Gives the inputs with the weights packed, and the decisions. `parts` overrules the first window."""
    shape = (*core.rows_of(inputs[0]), inputs[1].shape[-1])
    whole = Kernel(core, inputs, plain("float32"), frame(shape, "float32", range(len(shape))))
    product = contraction.schedule(whole, scheduling.answered(lengthwise=0, inline=0))
    decisions = dict(product.schedule)
    del decisions["reduction_lanes"], decisions["inline"]
    # A block's sums wait in the cache until the last part has been added up.
    held_bytes = (
        (parts or core.windows[0].kernel) * typical(prod(shape[:-1])) * product.inputs[1].shape[-2] * 4
    )
    cores = scheduling.processor.cores
    fewest = ceil_div(held_bytes, scheduling.processor.cache_bytes // 4)
    if decisions["blocks"] < fewest:
        decisions["blocks"] = ceil_div(fewest, cores) * cores
    return product.inputs, decisions
