"""One of TVM's own operators as nests of plain loops, each of which becomes a launch."""

from collections.abc import Iterator
from typing import Any

from tvm import s_tir, tirx
from tvm.target import Target

from modelbuild_compiler.emit.functions import plain_loops
from modelbuild_compiler.schedule.fallback import nests_of

#: One thread takes about a millisecond over this many iterations.
SLOW_ITERATIONS = 10_000
ONE_THREAD = "has no CUDA schedule, and one thread of the GPU runs its loops."


def nests_for_threads(function: tirx.PrimFunc) -> tuple[tirx.PrimFunc, list[Any]]:
    """The function over flat buffers, and its statements. Leading independent loops become a parallel one."""
    schedule = s_tir.Schedule(function)
    for block, loops, _ in nests_of(schedule):
        axes = schedule.get(block).iter_vars
        spatial = next(
            (n for n, axis in enumerate(axes) if axis.iter_type != tirx.IterVar.DataPar), len(axes)
        )
        if spatial and len(loops) == len(axes):
            schedule.parallel(schedule.fuse(*loops[:spatial]))
    flat = plain_loops(schedule.mod["main"].without_attr("global_symbol"), Target("llvm"))
    return flat, list(flattened(flat.body))


def is_parallel(statement: Any) -> bool:
    return isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL


def is_serial(statement: Any) -> bool:
    return isinstance(statement, tirx.For | tirx.While) and not is_parallel(statement)


def flattened(statement: Any) -> Iterator[Any]:
    if isinstance(statement, tirx.SeqStmt):
        yield from (inner for part in statement.seq for inner in flattened(part))
    elif isinstance(statement, tirx.AttrStmt):
        yield from flattened(statement.body)
    else:
        yield statement
