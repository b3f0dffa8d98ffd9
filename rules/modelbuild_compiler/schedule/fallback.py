"""The schedule for operators that have no rule: TVM's own loops, with the outer ones in parallel."""

from math import prod

from tvm import ir, s_tir, tirx

from modelbuild_compiler.frontend.extents import extent_of
from modelbuild_compiler.sizes import typical

_PARALLEL_ITERATIONS = 8_192


def schedule_fallback(function: tirx.PrimFunc, cores: int) -> tirx.PrimFunc:
    schedule = s_tir.Schedule(function)
    for block, loops, extents in nests_of(schedule):
        axes = schedule.get(block).iter_vars
        if cores == 1 or prod(extents) < _PARALLEL_ITERATIONS or len(loops) != len(axes):
            continue
        spatial = next(
            (n for n, axis in enumerate(axes) if axis.iter_type != tirx.IterVar.DataPar), len(axes)
        )
        # Inner loops are left whole, for LLVM to vectorize.
        outer = next((n for n in range(1, spatial) if prod(extents[:n]) >= 16 * cores), spatial)
        if prod(extents[:outer]) > 1:
            schedule.parallel(schedule.fuse(*loops[:outer]))
    return schedule.mod["main"].without_attr("global_symbol")


def iterations(function: tirx.PrimFunc) -> int:
    """About how many times the function's innermost statements run."""
    nests = sum(prod(extents) for _, _, extents in nests_of(s_tir.Schedule(function)))
    return max(nests, prod(map(_typical, function.params[-1].ty.shape)))


def _typical(extent: ir.Expr) -> int:
    return typical(extent_of(extent))


def nests_of(schedule: s_tir.Schedule) -> list[tuple[object, list[object], list[int]]]:
    body = schedule.mod["main"].body
    if not isinstance(body, s_tir.SBlockRealize) or body.block.name_hint != "root":
        return []
    nests = []
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        loops = list(schedule.get_loops(block))
        nests.append((block, loops, [_typical(schedule.get(loop).extent) for loop in loops]))
    return nests
