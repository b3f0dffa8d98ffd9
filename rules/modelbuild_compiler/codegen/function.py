"""A scheduled kernel as one TIR function."""

from collections.abc import Callable
from contextlib import nullcontext

from tvm import tirx

from modelbuild_compiler.codegen import (
    attention,
    chain,
    contraction,
    grouped,
    ordering,
    paired,
    pointwise,
    recurrence,
    reduction,
    resampling,
    selection,
    stencil,
    strassen,
    winograd,
    winograd_axis,
    winograd_phases,
    winograd_product,
    winograd_slices,
)
from modelbuild_compiler.codegen.writer import Writer, at_least
from modelbuild_compiler.ir import kernel as cores
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.schedule.context import BY_SIZE, decisions_for, processor_for, spare_work
from modelbuild_compiler.target.processor import Processor

_WRITE: dict[type, Callable[..., None]] = {
    cores.Pointwise: pointwise.write,
    cores.Assembly: pointwise.write_assembly,
    cores.Reduction: reduction.write,
    cores.Stencil: stencil.write,
    cores.Resampling: resampling.write,
    cores.Selection: selection.write,
    cores.Choice: pointwise.write_choice,
    cores.Compaction: ordering.write_compaction,
    cores.Sorting: ordering.write_sorting,
    cores.Suppression: ordering.write_suppression,
    cores.Recurrence: recurrence.write,
    cores.Contraction: contraction.write,
    cores.GroupedProduct: grouped.write,
    cores.Attention: attention.write,
    cores.WinogradInput: winograd.write_input,
    cores.WinogradWeights: winograd.write_weights,
    cores.WinogradProduct: winograd_product.write,
    cores.WinogradSlices: winograd_slices.write,
    cores.WinogradOutput: winograd.write_output,
    cores.WinogradBands: winograd.write_bands,
    cores.WinogradRows: winograd_axis.write_rows,
    cores.WinogradAxis: winograd_axis.write_product,
    cores.WinogradPhases: winograd_phases.write,
    cores.StrassenInput: strassen.write_input,
    cores.StrassenProduct: strassen.write_product,
    cores.PairedInput: paired.write_input,
    cores.Chain: chain.write,
}


def write_function(kernel: Kernel, processor: Processor) -> tirx.PrimFunc:
    """The TIR of a scheduled kernel. It takes the buffers that it reads, then the one that it writes."""
    processor, decisions = decisions_for(kernel, processor)
    by_size = decisions.get("parallel") == BY_SIZE
    writer = Writer(kernel.reads + kernel.writes, spare_work(kernel, processor) if by_size else None)
    if kernel.out.size:
        # `when` would nest the statements of a kernel that always runs, and so change its digest.
        runs = at_least(kernel.out.size, 1)
        with nullcontext() if runs is True else writer.when(runs):
            _WRITE[type(kernel.core)](writer, kernel, processor_for(kernel, processor), **decisions)
    return writer.function()
