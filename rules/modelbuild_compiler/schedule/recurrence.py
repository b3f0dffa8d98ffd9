"""The register tile and the packed weights of a recurrent layer."""

from dataclasses import replace

from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.schedule.context import PARALLEL_WORK, Scheduling, scheduled
from modelbuild_compiler.sizes import typical


def schedule(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    weights, *others = kernel.inputs
    (gates, hidden, _), batch, processor = (
        weights.shape,
        max(1, typical(kernel.out.shape[2])),
        scheduling.processor,
    )
    most = (processor.registers - gates - 1) // gates
    rows = scheduling.choose(
        "rows", range(1, min(batch, most) + 1), ceil_div(batch, ceil_div(batch, min(most, 6)))
    )
    options = [n for n in (1, 2, 4, 8) if n * rows <= most and (n == 1 or n * processor.lanes <= hidden)]
    vectors = scheduling.choose(
        "vectors", options, next((n for n in options if n * rows * gates >= 6), options[-1])
    )
    # Threads meet after every step, so it is the work of one step that has to repay that.
    worthwhile = batch * gates * hidden * hidden >= PARALLEL_WORK * processor.lanes // 2
    parallel = scheduling.choose("parallel", (0, 1), int(worthwhile)) if processor.cores > 1 else 0

    width = vectors * processor.lanes
    padded = scheduling.program.pad_end(weights, -1, width)
    packed = scheduling.program.dense(padded.split(2, padded.shape[2] // width, width).permute([2, 1, 0, 3]))
    return scheduled(replace(kernel, inputs=(packed, *others)), rows=rows, vectors=vectors, parallel=parallel)
