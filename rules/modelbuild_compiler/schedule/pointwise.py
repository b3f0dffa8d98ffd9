"""Elementwise kernels, copies and selections, which decide little but whether to use threads."""

from modelbuild_compiler.ir.formula import load
from modelbuild_compiler.ir.kernel import Assembly, Kernel, Pointwise
from modelbuild_compiler.ir.view import View, coalesce
from modelbuild_compiler.schedule.context import PARALLEL_WORK, Revision, Scheduling, scheduled, work
from modelbuild_compiler.sizes import typical, upper, varies

_MOST_PLANES = 4


def schedule(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    return scheduled(kernel, parallel=scheduling.parallel(kernel))


def schedule_copy(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    """Of a formula or an assembly, which may turn a few planes into pixels."""
    pieces = pieces_of(kernel) if isinstance(kernel.core, Assembly) else [kernel]
    is_possible = not kernel.out.buffer.static and any(map(has_planes, pieces))
    usual = scheduling.revised(Revision.FEWER_PRODUCTS, int(is_possible), 0)
    # It is a question only for the sake of earlier records, and a kernel with no other question has none.
    options = (0, 1) if is_possible and scheduling.asks_about_threads(kernel) else ()
    style = {"interleave": 1} if scheduling.choose("interleave", options, usual) else {}
    return scheduled(kernel, parallel=scheduling.parallel(kernel), **style)


def pieces_of(assembly: Kernel) -> list[Kernel]:
    assert isinstance(assembly.core, Assembly)
    return [
        Kernel(
            Pointwise(), (), load(source).formula(), View(assembly.out.buffer, source.shape, strides, offset)
        )
        for source, (offset, strides) in zip(assembly.inputs, assembly.core.places, strict=True)
    ]


def has_planes(kernel: Kernel) -> bool:
    """Whether the result has a few channels innermost, and its operands lie along the axis before them."""
    *reads, out = coalesce(kernel.outer_views())
    if out.rank < 2 or varies(out.shape[-1]) or out.shape[-1] > _MOST_PLANES or out.dtype == "bool":
        return False
    is_packed = out.strides[-2:] == (out.shape[-1], 1) and typical(out.shape[-2]) > _MOST_PLANES
    return is_packed and {view.strides[-2] for view in reads} - {0} == {1}


def schedule_rows(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    """For scalar kernels whose time depends on values, so that tuning could measure nothing of use."""
    has_rows = any(upper(extent) > 1 for extent in kernel.out.shape[:-1])
    worthwhile = has_rows and scheduling.processor.cores > 1 and work(kernel) >= PARALLEL_WORK
    return scheduled(kernel, parallel=int(worthwhile))
