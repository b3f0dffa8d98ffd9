"""Elementwise kernels, copies and concatenations, and the loop nest that visits every element of a shape."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
from tvm import tirx

from modelbuild_compiler.codegen.arithmetic import Locate, evaluate, finish
from modelbuild_compiler.codegen.writer import Expr, Writer, at_least, dot, least, spread
from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Choice, Kernel, Pointwise
from modelbuild_compiler.ir.view import View, coalesce
from modelbuild_compiler.schedule.pointwise import has_planes, pieces_of
from modelbuild_compiler.sizes import Extent, typical, upper, varies
from modelbuild_compiler.target.processor import Processor

#: A task has about this many vectors, which hides the divisions that find its place.
_TASK_VECTORS = 32
#: Pieces of an assembly that have fewer elements, such as borders, stay on one thread.
_PARALLEL_PIECE = 16_384
#: Wider shuffles of bytes are slow on most processors.
_MOST_INTERLEAVED = 16


def write(writer: Writer, kernel: Kernel, processor: Processor, parallel: int, interleave: int = 0) -> None:
    widest = max(np.dtype(term.dtype).itemsize for term in kernel.formula)
    lanes = processor.vector_bytes // min(widest, 4)
    if interleave and has_planes(kernel):
        _interleave(writer, kernel, min(lanes, _MOST_INTERLEAVED), parallel)
        return
    if any(view.innermost not in (None, kernel.out.innermost) for view in kernel.outer_views()):
        # Gathers are written out lane by lane, so wider ones only take longer to compile.
        lanes = min(lanes, 8)
    for locate, width in sweep(writer, kernel.outer_views(), lanes, parallel):
        finish(writer, kernel, locate, width)


def _interleave(writer: Writer, kernel: Kernel, lanes: int, parallel: int) -> None:
    """Computes a vector of each plane, and shuffles them into pixels."""
    views = coalesce(kernel.outer_views())
    kernel, planes = kernel.with_outer_views(views), views[0].shape[-1]
    firsts = {view: view.splice(view.rank - 1, view.rank) for view in views}
    for locate, width in sweep(writer, list(firsts.values()), lanes, parallel):
        values = []
        for plane in range(planes):

            def in_plane(view: View, locate: Locate = locate, plane: int = plane) -> tuple[Expr, int]:
                offset, stride = locate(firsts[view])
                return offset + plane * view.strides[-1], stride

            values.append(writer.let(spread(evaluate(writer, kernel.formula, in_plane, width, ()), width)))
        order = [plane * width + lane for lane in range(width) for plane in range(planes)]
        writer.store(
            kernel.out.buffer, locate(firsts[kernel.out])[0], tirx.Shuffle(values, order), len(order)
        )


def write_assembly(
    writer: Writer, kernel: Kernel, processor: Processor, parallel: int, interleave: int = 0
) -> None:
    for piece in pieces_of(kernel):
        write(writer, piece, processor, parallel and upper(piece.out.size) >= _PARALLEL_PIECE, interleave)


def write_choice(writer: Writer, kernel: Kernel, processor: Processor, parallel: int) -> None:
    assert isinstance(kernel.core, Choice)
    for source, truth in zip(kernel.inputs, (kernel.core.truth, 1 - kernel.core.truth), strict=True):
        place = View.dense(kernel.out.buffer, source.shape)
        if source.size:
            with writer.when(at_least(truth, 1)):
                write(
                    writer,
                    Kernel(Pointwise(), (), formula.load(source).formula(), place),
                    processor,
                    parallel,
                )


def sweep(
    writer: Writer, views: Sequence[View], widest: int, parallel: int, task_vectors: int = _TASK_VECTORS
) -> Iterator[tuple[Locate, int]]:
    """Visits views of one shape, a vector of the last axis at a time, and gives the vector's lanes.

    The last vector of a row overlaps the one before, so there is no remainder to handle: a few results are
    stored twice, with the same values. A row that may be shorter than a vector has a nest for each width.
    """
    merged = dict(zip(views, coalesce(views), strict=True))
    *outer, row = merged[views[0]].shape
    for lanes in writer.widths(row, widest):
        extents = [*outer, ceil_div(row, lanes)]
        usual = [max(1, typical(extent)) for extent in extents]
        axis = next((a for a in reversed(range(len(extents))) if prod(usual[a:]) >= task_vectors), 0)
        chunk = min(upper(extents[axis]), ceil_div(task_vectors, prod(usual[axis + 1 :])))
        chunks = ceil_div(extents[axis], chunk)
        chunk = chunk if varies(chunks) else ceil_div(upper(extents[axis]), chunks)
        with writer.tasks([*extents[:axis], chunks], parallel) as (*leading, part):
            count = least(extents[axis] - part * chunk, chunk) if extents[axis] % chunk else chunk
            with writer.loop(count) as step, writer.loops(extents[axis + 1 :]) as trailing:
                position = [*leading, part * chunk + step, *trailing]
                last = position.pop()
                position.append(writer.let(least(last * lanes, row - lanes) if row % lanes else last * lanes))

                def locate(view: View, position: list[Expr] = position) -> tuple[Expr, Extent]:
                    return view.offset + dot(position, merged[view].strides), merged[view].strides[-1]

                yield locate, lanes
