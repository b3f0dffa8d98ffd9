"""Elementwise kernels, copies and selections, whose one decision is whether to use threads."""

from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.schedule.context import Scheduling, scheduled


def schedule(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    return scheduled(kernel, parallel=scheduling.parallel(kernel))
