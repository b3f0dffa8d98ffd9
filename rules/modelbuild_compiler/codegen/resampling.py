"""Weighted sums of runs of rows, which is how an image is resized with antialiasing."""

from tvm import tirx

from modelbuild_compiler.codegen.arithmetic import finish
from modelbuild_compiler.codegen.pointwise import sweep
from modelbuild_compiler.codegen.writer import Expr, Writer, cast, index, least, spread
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.sizes import varies
from modelbuild_compiler.target.processor import Processor

#: Vectors of sums that are kept in registers.
_VECTORS = 4


def write(writer: Writer, kernel: Kernel, processor: Processor, parallel: int) -> None:
    data, firsts, weights = kernel.inputs
    (_, size, inner), pitch, dtype = data.shape, data.strides[1], weights.dtype
    rows = data.splice(1, 2, firsts.shape)
    starts, factors = (
        view.splice(1, view.rank, [inner]).broadcast(kernel.out.shape) for view in (firsts, weights)
    )
    # With more lanes than `inner`, they would lie across results that have different weights.
    width = processor.lanes * _VECTORS if varies(inner) else min(processor.lanes * _VECTORS, inner)
    for locate, lanes in sweep(writer, [rows, starts, factors, *kernel.outer_views()], width, parallel, 8):
        given = cast(writer.load(starts.buffer, locate(starts)[0]), "int64")
        first = writer.let(least(tirx.Max(given, index(0)), size - 1))
        count = writer.let(least(index(size) - first, weights.shape[1]))
        (offset, stride), table = locate(rows), writer.let(index(locate(factors)[0]))
        source = writer.let(first * index(pitch) + index(offset))

        def total(loaded: int, at: tuple[Expr, ...] = (source, stride, table, count)) -> Expr:
            source, stride, table, count = at
            sums = writer.variable(spread(tirx.const(0, dtype), loaded))
            with writer.loop(count) as tap:
                row = writer.load(data.buffer, source + tap * index(pitch), loaded, stride)
                weight = writer.load(weights.buffer, table + tap * index(weights.strides[1]))
                sums.set(sums.value + spread(cast(row, dtype), loaded) * spread(weight, loaded))
            return sums.value

        if lanes != 3 or stride != 1:
            finish(writer, kernel, locate, lanes, total(lanes))
            continue
        # A pixel is one load if the next one's first channel comes with it. The very last has no next.
        has_next = source + (count - 1) * index(pitch) + 4 <= index(data.buffer.size)
        with writer.when(has_next):
            finish(writer, kernel, locate, lanes, tirx.Shuffle([total(4)], [0, 1, 2]))
        with writer.when(tirx.Not(has_next)):
            finish(writer, kernel, locate, lanes, total(3))
