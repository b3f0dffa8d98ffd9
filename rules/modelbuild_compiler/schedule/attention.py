"""The tiles of attention, and the count of queries up to which vectors lie along the head instead."""

from math import gcd

from modelbuild_compiler.ir.extents import ceil_div, divisors
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.schedule.context import Revision, Scheduling, scheduled
from modelbuild_compiler.sizes import typical

#: Each key of a tile needs an address register.
_MOST_KEYS = 8
#: A query alone costs about this many of a full tile's.
_COST_ALONE = 3


def schedule(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    processor, (_, _, group, queries, width) = scheduling.processor, kernel.out.shape
    lanes = gcd(processor.lanes, width, kernel.inputs[0].shape[4])
    needed = ceil_div(max(1, typical(queries)), lanes)
    # With 16 registers too, three vectors make a full tile, and then keys are read a third less often.
    most = processor.registers // 8 or 1
    widths = range(1, min(needed, 3 if processor.registers == 16 else most) + 1)
    usual = widths if lanes == 8 and scheduling.revision >= Revision.RANGED_SLICES else widths[:most]
    vectors = scheduling.choose("vectors", widths, min(usual, key=lambda n: ceil_div(needed, n) * (n + 0.5)))
    keys = min(_MOST_KEYS, width, (processor.registers - vectors - 1) // vectors)
    return scheduled(
        kernel,
        lanes=lanes,
        vectors=vectors,
        keys=keys,
        block=keys * scheduling.choose("block", (4, 8, 16), 8),
        heads=divisors(group, 4)[-1],
        few=max(1, vectors * lanes // _COST_ALONE),
        parallel=scheduling.parallel(kernel),
    )
