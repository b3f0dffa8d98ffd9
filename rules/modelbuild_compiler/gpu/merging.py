"""Puts several kernels in one launch, which on a GPU often costs more than a kernel's own work.

`ir.fusion` has merged the kernels whose results nothing else reads. Here the results are still stored.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul

from modelbuild_compiler.ir import fusion
from modelbuild_compiler.ir.formula import Term
from modelbuild_compiler.ir.kernel import Assembly, Kernel, Pointwise, Reduction, Step
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Buffer, SizeBuffer, View, coalesce
from modelbuild_compiler.sizes import Extent, typical, upper

#: A block takes a row. Longer ones would leave the GPU idle, and many shorter ones most of a warp.
_LONGEST_ROW, _SHORTEST_ROW, _FEW_ROWS = 8192, 32, 1024
_MOST_STAGES = 8


@dataclass(frozen=True)
class Storing(Kernel):
    """Its formula has `store` terms, each of which writes its argument to its view and passes it on."""

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for buffer in super().reads if buffer not in self.writes]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer, *(t.view.buffer for t in self.formula if t.view and t.op == "store")]


@dataclass(frozen=True, kw_only=True)
class Chain(Kernel):
    """Kernels that each need only their own row of the earlier ones' results, as those of a norm do.

    Its other fields are those of the first.
    """

    stages: tuple[Kernel, ...]
    rows: Extent

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(b for stage in self.stages for b in stage.reads if b not in self.writes))

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for stage in self.stages for buffer in stage.writes]

    def with_buffers(self, change: Callable[[Buffer], Buffer]) -> "Chain":
        return _chain([stage.with_buffers(change) for stage in self.stages], self.rows)


def merge(program: Program) -> None:
    """A kernel moves up to the last that it needs, if it can join that. With jumps, none moves."""
    if any(isinstance(buffer, SizeBuffer) for step in program.kernels for buffer in step.writes):
        return
    for join in (_in_one_formula, _in_rows):
        steps: list[Step] = []
        homes: dict[Buffer, int] = {}
        for step in program.kernels:
            home = max((homes.get(buffer, -1) for buffer in step.reads), default=-1)
            if home >= 0 and _may_join(steps[home]) and _may_join(step) and (both := join(steps[home], step)):
                steps[home] = both
            else:
                home = len(steps)
                steps.append(step)
            homes |= {buffer: home for buffer in step.writes if not buffer.static}
        program.restart(steps)


def _may_join(step: Step) -> bool:
    return isinstance(step, Kernel) and not step.out.buffer.static and bool(step.out.size)


def _in_one_formula(first: Step, second: Step) -> Kernel | None:
    assert isinstance(first, Kernel) and isinstance(second, Kernel)
    if not isinstance(second.core, Pointwise) or set(first.writes) & set(second.reads) != {first.out.buffer}:
        return None
    store = Term("store", first.formula[-1].dtype, (len(first.formula) - 1,), first.out)
    both = fusion.merged(replace(first, formula=(*first.formula, store)), second)
    return both and Storing(both.core, both.inputs, both.formula, both.out)


def _in_rows(first: Step, second: Step) -> Kernel | None:
    assert isinstance(first, Kernel) and isinstance(second, Kernel)
    stages = [*(first.stages if isinstance(first, Chain) else [first]), second]
    if len(stages) > _MOST_STAGES or not all(map(_is_stage, stages)):
        return None
    own = {buffer for stage in stages for buffer in stage.writes}
    if any(t.view and t.op == "take" and t.view.buffer in own for stage in stages for t in stage.formula):
        return None
    for rows in sorted(accumulate(loops_of(second)[0][0].shape, mul, initial=1), key=typical, reverse=True):
        length = row_length(stages, rows)
        suits = length <= _LONGEST_ROW and (length >= _SHORTEST_ROW or typical(rows) <= _FEW_ROWS)
        if suits and all(_keeps_to_rows(stage, rows, own) for stage in stages):
            return _chain(stages, rows)
    return None


def _chain(stages: Sequence[Kernel], rows: Extent) -> Chain:
    first = stages[0]
    return Chain(first.core, first.inputs, first.formula, first.out, stages=tuple(stages), rows=rows)


def _is_stage(kernel: Kernel) -> bool:
    """A reduction is one if neighbouring threads would read neighbouring elements."""
    if isinstance(kernel.core, Reduction):
        return (kernel.inputs[0].innermost or 0) >= kernel.out.rank
    return isinstance(kernel.core, Pointwise) or (
        isinstance(kernel.core, Assembly) and 0 < len(kernel.inputs) <= 4
    )


def loops_of(kernel: Kernel) -> list[list[View]]:
    """The views of each of a stage's loops. Those of one loop have one shape."""
    if isinstance(kernel.core, Assembly):
        places = zip(kernel.inputs, kernel.core.places, strict=True)
        return [
            [view, View(kernel.out.buffer, view.shape, strides, offset)] for view, (offset, strides) in places
        ]
    return [views for views in (list(kernel.inputs), kernel.outer_views()) if views]


def row_length(stages: Sequence[Kernel], rows: Extent) -> int:
    return max(typical(views[0].size) for stage in stages for views in loops_of(stage)) // max(
        1, typical(rows)
    )


def row_axes(view: View, rows: Extent) -> int | None:
    """How many of its first axes make up the rows."""
    return next((n for n, size in enumerate(accumulate(view.shape, mul, initial=1)) if size == rows), None)


def _keeps_to_rows(kernel: Kernel, rows: Extent, own: set[Buffer]) -> bool:
    """A view lies within its buffer. So if its rows are as far apart as the buffer's, none strays."""
    if isinstance(kernel.core, Reduction) and kernel.out.size != rows:
        return False
    for view in _views(kernel):
        if (axes := row_axes(view, rows)) is None:
            return False
        (leading,) = coalesce([view.splice(axes, view.rank)])
        is_local = leading.rank == 1 and leading.strides[0] * rows == view.buffer.size
        if view.buffer in own and upper(rows) > 1 and not is_local:
            return False
    return True


def _views(kernel: Kernel) -> Iterator[View]:
    return (view for views in loops_of(kernel) for view in views)
