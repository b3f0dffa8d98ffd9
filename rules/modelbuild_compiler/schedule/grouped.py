"""The rows of a tile of a product with grouped weights. Its width is that of the panels, which are packed."""

from modelbuild_compiler.ir.kernel import GroupedProduct, Kernel
from modelbuild_compiler.schedule.context import Scheduling, scheduled
from modelbuild_compiler.sizes import upper
from modelbuild_compiler.target.dot import grouped_dot

#: A task's rows meet one panel, and their data stays in the second-level cache for the next.
_TILES_IN_BLOCK = 16
#: Even for one row, reading this many bytes of weights from memory takes longer than waking a thread.
_PARALLEL_BYTES = 32 << 10


def schedule(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    assert isinstance(kernel.core, GroupedProduct)
    processor, height, weights = scheduling.processor, upper(kernel.inputs[0].shape[0]), kernel.inputs[3]
    registers = grouped_dot(processor, kernel.core.bits).registers
    most = min(height, 4 if registers >= 15 else 3)
    rows = scheduling.choose("rows", range(1, min(height, 6) + 1), most)
    is_large = weights.size >= _PARALLEL_BYTES
    return scheduled(
        kernel,
        rows=rows,
        block=min(height, rows * _TILES_IN_BLOCK),
        prefetch=scheduling.choose("prefetch", (0, 1024, 4096) if is_large else (), 4096 * is_large),
        parallel=int(processor.cores > 1) if is_large else scheduling.parallel(kernel),
    )
