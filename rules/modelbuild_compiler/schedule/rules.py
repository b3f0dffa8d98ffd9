"""Which rule schedules each kind of kernel."""

from collections.abc import Callable, Mapping
from functools import partial

from modelbuild_compiler.ir import kernel as cores
from modelbuild_compiler.ir.kernel import Kernel, Step
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.schedule import (
    attention,
    chain,
    contraction,
    grouped,
    paired,
    pointwise,
    recurrence,
    reduction,
    screening,
    stencil,
    strassen,
    winograd,
    winograd_axis,
    winograd_phases,
)
from modelbuild_compiler.schedule.context import LATEST, Chooser, Revision, Scheduling, by_rule, processor_for
from modelbuild_compiler.schedule.requantizing import shortened
from modelbuild_compiler.schedule.tying import look_up_in_copies
from modelbuild_compiler.schedule.winograd_ways import ONE_AXIS, PHASES, choose_way, without_room
from modelbuild_compiler.target.processor import Processor


def _by_algorithm(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    way = choose_way(kernel, scheduling)
    if way > PHASES:
        return winograd_phases.schedule(kernel, scheduling, way - PHASES)
    if way > ONE_AXIS:
        return winograd_axis.schedule(kernel, scheduling, way - ONE_AXIS)
    if way:
        return winograd.schedule(kernel, scheduling, way)
    for algorithm in strassen, paired:
        if algorithm.is_chosen(kernel, scheduling):
            return algorithm.schedule(kernel, scheduling)
    return contraction.schedule(kernel, scheduling)


_SCHEDULE: dict[type, Callable[[Kernel, Scheduling], Kernel]] = {
    cores.Pointwise: pointwise.schedule_copy,
    cores.Assembly: pointwise.schedule_copy,
    cores.Reduction: reduction.schedule,
    cores.Stencil: stencil.schedule,
    cores.Resampling: pointwise.schedule,
    cores.Selection: pointwise.schedule,
    cores.Choice: pointwise.schedule,
    cores.Compaction: pointwise.schedule_rows,
    cores.Sorting: pointwise.schedule_rows,
    cores.Suppression: pointwise.schedule_rows,
    cores.Recurrence: recurrence.schedule,
    cores.Contraction: _by_algorithm,
    cores.GroupedProduct: grouped.schedule,
    cores.Attention: attention.schedule,
    cores.WinogradInput: pointwise.schedule,
    cores.Chain: chain.schedule,
}


def schedule_program(lowered: Program, processor: Processor, choosers: Mapping[Kernel, Chooser]) -> Program:
    """`choosers` are by anonymous kernel. The rule decides for the others."""
    program = lowered.for_scheduling()
    compact = without_room(lowered, processor) | paired.sharing_weights(lowered, processor)
    for kernel in lowered.kernels:
        if isinstance(kernel, Kernel) and screening.is_head(lowered, kernel):
            scheduling = Scheduling(program, processor, by_rule)
            _append_with_helpers(program, processor, partial(screening.schedule, kernel, scheduling))
        elif isinstance(kernel, Kernel):
            key = kernel.anonymous()
            append_scheduled(program, kernel, processor, choosers.get(key, by_rule), key in compact)
            # Afterwards, so that records name the same kernels and code with it as without.
            _append_with_helpers(program, processor, partial(shortened, program, program.kernels.pop()))
        else:
            program.kernels.append(kernel)
        if isinstance(kernel, cores.Control) and kernel.kind == "repeat":
            program.forget()
    look_up_in_copies(program)
    return program


def append_scheduled(
    program: Program,
    kernel: Kernel,
    processor: Processor,
    chooser: Chooser,
    compact: bool = False,
    revision: Revision = LATEST,
) -> None:
    """Appends the kernel as `chooser` decides, after any that prepare its inputs."""
    scheduling = Scheduling(program, processor_for(kernel, processor), chooser, compact, revision)
    _append_with_helpers(program, processor, partial(_SCHEDULE[type(kernel.core)], kernel, scheduling))


def _append_with_helpers(program: Program, processor: Processor, make: Callable[[], Step]) -> None:
    start = len(program.kernels)
    result = make()
    helpers, program.kernels[start:] = program.kernels[start:], []
    for helper in helpers:
        if isinstance(helper, Kernel) and not helper.schedule:
            # A record has no decisions for these, and yet names their code.
            append_scheduled(program, helper, processor, by_rule, revision=Revision.BY_ELEMENT)
        else:
            program.kernels.append(helper)
    program.kernels.append(result)
