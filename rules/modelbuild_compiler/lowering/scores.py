"""Finds attention that a graph spells out: a product, scaled and masked, under a softmax."""

from dataclasses import dataclass, replace

from modelbuild_compiler.ir.kernel import ABSORBING
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.lowering.context import Lowering


@dataclass(frozen=True)
class Scores:
    """`scale * queries . keys + bias`, of queries [..., T, D] and keys [..., D, S]."""

    queries: View
    keys: View
    scale: float = 1.0
    bias: View | None = None


def under_softmax(lowering: Lowering, weights: View) -> tuple[Scores, bool] | None:
    """The scores that gave these weights, and whether zeros stand in for a softmax that is NaN."""
    origins, guarded = lowering.origins, False
    match origins.get(weights):
        case "where", _, (test, zero, kept) if lowering.program.known(zero) == 0:
            if test not in origins or origins[test][::2] != ("isnan", (kept,)):
                return None
            weights, guarded = kept, True
    match origins.get(weights):
        case "nn.softmax", call, (given,) if int(call.attrs.axis) % given.rank == given.rank - 1:
            scores = _scores(lowering, given)
            return (scores, guarded) if scores else None
    return None


def _scores(lowering: Lowering, view: View) -> Scores | None:
    if view not in lowering.origins:
        return None
    op, _, operands = lowering.origins[view]
    if op == "matmul":
        return Scores(*operands) if min(operand.rank for operand in operands) > 1 else None
    if op not in ("add", "multiply", "divide", "where"):
        return None
    *test, left, right = operands
    for inner, other in [(left, right), (right, left)][: 1 if op == "divide" else 2]:
        number = lowering.program.known(other)
        fits = op == "add" or (number is not None and (number <= ABSORBING if test else number > 0))
        if not fits or inner.shape != view.shape or inner.buffer.static:
            continue
        if not (scores := _scores(lowering, inner)):
            continue
        if test:
            return _masked(lowering, scores, test[0], other, inner is left)
        if op == "add":
            return _biased(lowering, scores, other)
        assert number is not None
        return _scaled(lowering, scores, number if op == "multiply" else 1 / number)
    return None


def _biased(lowering: Lowering, scores: Scores, bias: View) -> Scores:
    total = lowering.program.compute(lambda a, b: a + b, scores.bias, bias) if scores.bias else bias
    return replace(scores, bias=total)


def _scaled(lowering: Lowering, scores: Scores, factor: float) -> Scores:
    bias = scores.bias and lowering.program.compute(lambda value: value * factor, scores.bias)
    return replace(scores, scale=scores.scale * factor, bias=bias)


def _masked(lowering: Lowering, scores: Scores, test: View, fill: View, keeps: bool) -> Scores:
    bias = scores.bias or lowering.program.scalar(0, fill.dtype)
    choices = (bias, fill) if keeps else (fill, bias)
    return replace(scores, bias=lowering.program.compute(lambda t, a, b: t.select(a, b), test, *choices))
