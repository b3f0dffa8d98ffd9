"""A scheduled kernel as one TIR function."""

from collections.abc import Callable

from tvm import tirx

from modelbuild_compiler.codegen import (
    contraction,
    pointwise,
    recurrence,
    reduction,
    selection,
    stencil,
    winograd,
)
from modelbuild_compiler.codegen.writer import Writer
from modelbuild_compiler.ir import kernel as cores
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.schedule.context import processor_for
from modelbuild_compiler.target.processor import Processor

_WRITE: dict[type, Callable[..., None]] = {
    cores.Pointwise: pointwise.write,
    cores.Assembly: pointwise.write_assembly,
    cores.Reduction: reduction.write,
    cores.Stencil: stencil.write,
    cores.Selection: selection.write,
    cores.Recurrence: recurrence.write,
    cores.Contraction: contraction.write,
    cores.WinogradInput: winograd.write_input,
    cores.WinogradWeights: winograd.write_weights,
    cores.WinogradOutput: winograd.write_output,
    cores.WinogradBands: winograd.write_bands,
}


def write_function(kernel: Kernel, processor: Processor) -> tirx.PrimFunc:
    """The TIR of a scheduled kernel. It takes the buffers that it reads, then the one that it writes."""
    writer = Writer(kernel.reads + kernel.writes)
    if kernel.out.size:
        _WRITE[type(kernel.core)](writer, kernel, processor_for(kernel, processor), **dict(kernel.schedule))
    return writer.function()
