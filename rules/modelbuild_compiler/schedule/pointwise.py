"""Elementwise kernels, copies and selections, whose one decision is whether to use threads."""

from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.schedule.context import PARALLEL_WORK, Scheduling, scheduled, work
from modelbuild_compiler.sizes import upper


def schedule(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    return scheduled(kernel, parallel=scheduling.parallel(kernel))


def schedule_rows(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    """For scalar kernels whose time depends on values, so that tuning could measure nothing of use."""
    has_rows = any(upper(extent) > 1 for extent in kernel.out.shape[:-1])
    worthwhile = has_rows and scheduling.processor.cores > 1 and work(kernel) >= PARALLEL_WORK
    return scheduled(kernel, parallel=int(worthwhile))
