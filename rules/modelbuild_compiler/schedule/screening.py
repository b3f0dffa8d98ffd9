"""Lets a generator find its likeliest token by reading half of its last product's weights.

The weights are stored as two planes, of the upper and the lower 16 bits of each. The upper alone gives a
bound on every logit, and `emit/c/screening.h` then computes only those that could be the greatest.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from modelbuild_compiler.dims import SizeRange
from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.formula import Formula, Value
from modelbuild_compiler.ir.kernel import Contraction, Kernel, Pointwise, Reduction
from modelbuild_compiler.ir.program import Head, Program
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.schedule import reduction
from modelbuild_compiler.schedule.context import Scheduling
from modelbuild_compiler.sizes import symbol

#: The symbols by which a call says which logits it wants.
FIRST_LOGIT, LOGITS = "first logit", "logits"
_HALF = 1 << 16
#: Twice what two sums in float32 can lose to rounding for each of their terms.
_ROUNDING = 2.0**-22


def is_head(program: Program, kernel: Kernel) -> bool:
    """Whether it gives a generator's logits from float32 weights, by a formula that keeps their order."""
    if not program.generates or kernel.out.buffer != program.outputs[0].buffer:
        return False
    if not isinstance(kernel.core, Contraction) or kernel.core.windows or kernel.core.batch:
        return False
    data, weights = kernel.inputs
    return (
        data.dtype == weights.dtype == kernel.out.dtype == "float32"
        and kernel.out.size == weights.shape[1]
        and min(weights.shape) > 1
        and all(view.buffer.static for view in (weights, *formula.views_of(kernel.formula)))
        and not any(kernel.out.buffer in other.reads for other in program.kernels)
        and _rises_with_core(kernel.formula)
    )


def schedule(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    """Gives the kernel that computes a run of logits, and sets the program's `head`."""
    program, (data, weights) = scheduling.program, kernel.inputs
    depth, count = weights.shape
    bits = formula.load(weights).reinterpret("uint32")
    planes = [program.evaluate(part.cast("uint16"), weights.shape, (1, 0)) for part in (bits / _HALF, bits)]
    upper, lower = (plane.permute((1, 0)) for plane in planes)
    program.copies[weights] = partial(_look_up, planes)

    # A copy, since the library keeps it from call to call.
    hidden = program.allocate([depth], "float32", static=False)
    program.kernels.append(Kernel(Pointwise(), (), formula.load(_row(data)).formula(), hidden))
    flat = kernel.with_outer_views([_row(view) for view in kernel.outer_views()])

    def summed(like: Kernel, factor: Callable[..., Value], *inputs: View) -> Kernel:
        """Of `hidden` times a function of the inputs."""
        inputs = *inputs, hidden.broadcast((*like.out.shape, depth))
        core = _sum(lambda *each: factor(*each[:-1]) * each[-1], inputs)
        result = reduction.schedule(replace(like, core=core, inputs=inputs), scheduling)
        return replace(result, schedule=(*result.schedule, ("prefetch", 1)))

    # By Cauchy and Schwarz, a sum over the upper plane is off by at most its radius times `hidden`'s length.
    root = formula.core("float32").apply("sqrt").formula()
    radii = program.run(_sum(partial(_squared_error, depth), (upper, lower)), (upper, lower), root, [count])
    length = program.allocate([], "float32", static=False)
    slack = formula.load(radii) * formula.load(length.broadcast([count]))
    raised = formula.rewritten(flat.formula, lambda each: each + slack if each.term.op == "core" else each)
    bounding = (
        summed(replace(flat, formula=root, out=length), lambda each: each, hidden),
        summed(replace(flat, formula=raised), _joined, upper),
    )

    run = symbol(FIRST_LOGIT, SizeRange(0, count - 1, 0)), symbol(LOGITS, SizeRange(0, count, count))
    some = flat.with_outer_views([view.slice(0, *run) for view in flat.outer_views()])
    exact = summed(some, _joined, upper.slice(0, *run), lower.slice(0, *run))
    program.head = Head(hidden.buffer, exact, bounding)
    return exact


def _rises_with_core(terms: Formula) -> bool:
    moving: set[int] = set()
    for position, term in enumerate(terms):
        if term.op != "core" and moving.isdisjoint(term.args):
            continue
        factor = terms[term.args[-1]] if term.op in ("multiply", "divide") else None
        if term.op not in ("core", "add") and not (
            factor and factor.op == "constant" and factor.value[0] > 0
        ):
            return False
        moving.add(position)
    return True


def _row(view: View) -> View:
    return view.splice(0, view.rank - 1)


def _sum(term: Callable[..., Value], inputs: Sequence[View]) -> Reduction:
    return Reduction("add", term(*(formula.core(view.dtype, n) for n, view in enumerate(inputs))).formula())


def _joined(upper: Value, lower: Value | None = None) -> Value:
    return (upper.cast("uint32") * _HALF + (lower.cast("uint32") if lower else 0)).reinterpret("float32")


def _squared_error(depth: int, upper: Value, lower: Value) -> Value:
    whole = _joined(upper, lower)
    error = (whole - _joined(upper)).apply("abs") + whole.apply("abs") * (depth * _ROUNDING)
    return error * error


def _look_up(planes: list[View], along: View, chosen: Value, axis: int) -> Value:
    def taken(plane: View) -> Value:
        strides = tuple(stride * plane.strides[1 - axis] for stride in along.strides)
        return formula.take(
            View(plane.buffer, along.shape, strides), chosen, plane.strides[axis], plane.shape[axis]
        )

    return _joined(*map(taken, planes))
