"""How many vectors a sum, maximum or minimum keeps at once."""

from modelbuild_compiler.ir.formula import cost
from modelbuild_compiler.ir.kernel import Kernel, Reduction
from modelbuild_compiler.schedule.context import Scheduling, scheduled


def schedule(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    """`vectors` sums are kept at once, so that one need not wait for the last addition to another."""
    assert isinstance(kernel.core, Reduction)
    vectors = scheduling.choose("vectors", (1, 2, 4, 8), 4 if cost(kernel.core.body) < 8 else 2)
    return scheduled(kernel, vectors=vectors, parallel=scheduling.parallel(kernel))
