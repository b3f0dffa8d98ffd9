"""Reductions, softmax and norms. Variances are taken about the mean, never as a difference of squares."""

from collections.abc import Callable, Sequence
from math import prod

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.extents import divisors
from modelbuild_compiler.ir.formula import Function, Value
from modelbuild_compiler.ir.kernel import Reduction
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import View, coalesce
from modelbuild_compiler.lowering.context import Call, Lowering, integers, lowers
from modelbuild_compiler.lowering.elementwise import along
from modelbuild_compiler.sizes import typical

#: A reduction of this many elements to few results is done in parts, which threads can share.
_LONG = 32_768
_FEW_RESULTS = 512
_PARTS = 32


def combine_trailing(
    program: Program, combine: str, body: Function, operands: Sequence[View], rank: int
) -> View:
    """Reduces operands of one shape to their first `rank` axes, in row-major order."""
    value = body(*(formula.core(view.dtype, position) for position, view in enumerate(operands)))
    shape = operands[0].shape[:rank]
    return program.run(
        Reduction(combine, value.formula()), operands, formula.core(value.dtype).formula(), shape
    )


def reduce(
    program: Program, combine: str, axes: Sequence[int], *operands: View, body: Function = lambda x: x
) -> View:
    """Combines `body` of the operands over `axes`, which are left with extent 1. The first sets the shape."""
    first = operands[0]
    kept = [axis for axis in first.order if axis not in axes]
    order = kept + [axis for axis in first.order if axis in axes]
    views = [view.broadcast(first.shape).permute(order) for view in operands]
    rank, results = len(kept), typical(prod(first.shape[axis] for axis in kept))
    runs = coalesce([view.splice(0, rank) for view in views])
    views = [
        view.splice(rank, view.rank, run.shape, run.strides) for view, run in zip(views, runs, strict=True)
    ]

    parts = divisors(runs[0].shape[0], _PARTS)[-1] if typical(first.size) >= _LONG else 1
    threads_starve = results < 4 or (results < _FEW_RESULTS and runs[0].innermost is None)
    if parts > 1 and threads_starve:
        views = [view.split(rank, parts, view.shape[rank] // parts).move(rank, 0) for view in views]
        views, body = [combine_trailing(program, combine, body, views, rank + 1).move(0, -1)], lambda x: x
    result = combine_trailing(program, combine, body, views, rank)
    return result.splice(rank, rank, [1] * (first.rank - rank)).unpermute(order)


def _axes(given: object, x: View) -> list[int]:
    if given is None:
        return list(range(x.rank))
    return [axis % x.rank for axis in integers(given if hasattr(given, "__len__") else [given])]


def _mean(program: Program, axes: Sequence[int], *operands: View, body: Function = lambda x: x) -> View:
    count = prod(operands[0].shape[axis] for axis in axes)
    return program.compute(lambda total: total / count, reduce(program, "add", axes, *operands, body=body))


def _deviation(x: Value, mean: Value) -> Value:
    return (x - mean) * (x - mean)


def _variance(program: Program, axes: Sequence[int], x: View) -> View:
    return _mean(program, axes, x, _mean(program, axes, x), body=_deviation)


def _inverse_root(program: Program, variance: View, epsilon: float) -> View:
    return program.compute(lambda value: 1 / (value + float(epsilon)).apply("sqrt"), variance)


def _extreme(combine: str) -> Callable[[Program, Sequence[int], View], View]:
    def extreme(program: Program, axes: Sequence[int], x: View) -> View:
        numbers = program.compute(lambda value: value.cast("uint8" if x.dtype == "bool" else x.dtype), x)
        return program.compute(lambda value: value.cast(x.dtype), reduce(program, combine, axes, numbers))

    return extreme


def _position(combine: str) -> Callable[[Program, Sequence[int], View], View]:
    """Of the first element that the extreme does not beat. It is in range even if there is a NaN."""

    def position(program: Program, axes: Sequence[int], x: View) -> View:
        extents = [n if axis in axes else 1 for axis, n in enumerate(x.shape)]
        places = program.reshape(program.arange(prod(extents), "int32"), extents)

        def candidate(value: Value, extreme: Value, place: Value) -> Value:
            beaten = value < extreme if combine == "maximum" else extreme < value
            return beaten.select(place.like(prod(extents) - 1), place)

        first = reduce(
            program, "minimum", axes, x, _extreme(combine)(program, axes, x), places, body=candidate
        )
        return program.compute(lambda place: place.cast("int64"), first)

    return position


def _statistic(name: str, function: Callable[[Program, Sequence[int], View], View]) -> None:
    @lowers(name)
    def lower(lowering: Lowering, call: Call, x: View) -> View:
        return lowering.program.reshape(function(lowering.program, _axes(call.attrs.axis, x), x), call.shape)


def _range_end(name: str, combine: str) -> None:
    @lowers(name)
    def lower(lowering: Lowering, call: Call, x: View) -> View:
        """Only dynamic quantization names no axes. It has no use for a NaN, and the plain loop is faster."""
        strict = "float" in x.dtype and call.attrs.axis is not None
        extreme = _extreme(f"strict_{combine}" if strict else combine)
        return lowering.program.reshape(extreme(lowering.program, _axes(call.attrs.axis, x), x), call.shape)


_statistic("sum", lambda program, axes, x: reduce(program, "add", axes, x))
_range_end("max", "maximum")
_range_end("min", "minimum")
_statistic("argmax", _position("maximum"))
_statistic("argmin", _position("minimum"))
_statistic("mean", _mean)
_statistic("variance", _variance)


@lowers("nn.softmax")
def _softmax(lowering: Lowering, call: Call, x: View) -> View:
    program, axes = lowering.program, _axes([call.attrs.axis], x)
    powers = program.compute(
        lambda value, peak: (value - peak).apply("exp"), x, reduce(program, "maximum", axes, x)
    )
    factor = program.compute(lambda total: 1 / total, reduce(program, "add", axes, powers))
    return program.compute(lambda power, scale: power * scale, powers, factor)


def _log1p(x: Value) -> Value:
    """The rounded sum tells how far it was rounded."""
    total = x + 1
    return total.apply("equal", 1).select(x, total.apply("log") * (x / (total - 1)))


@lowers("nn.log_softmax")
def _log_softmax(lowering: Lowering, call: Call, x: View) -> View:
    """The peak's own 1 is kept out of the sum, where it would round away a confident result's digits."""
    program, axes = lowering.program, _axes([call.attrs.axis], x)

    def is_peak(value: Value, top: Value) -> Value:
        return (value - top).apply("equal", 0)

    def power(value: Value, top: Value) -> Value:
        return is_peak(value, top).select(value.like(0), (value - top).apply("exp"))

    peak = reduce(program, "maximum", axes, x)
    others = reduce(program, "add", axes, x, peak, body=power)
    peaks = reduce(program, "add", axes, x, peak, body=lambda value, top: is_peak(value, top).cast(x.dtype))
    logarithm = program.compute(lambda rest, count: _log1p(rest + (count - 1)), others, peaks)
    return program.compute(lambda value, top, shift: value - top - shift, x, peak, logarithm)


def _normalized(x: Value, mean: Value, factor: Value, gamma: Value, beta: Value) -> Value:
    return (x - mean) * factor * gamma + beta


@lowers("nn.layer_norm")
def _layer_norm(lowering: Lowering, call: Call, x: View, gamma: View, beta: View) -> View:
    program, axes = lowering.program, _axes(call.attrs.axes, x)
    factor = _inverse_root(program, _variance(program, axes, x), call.attrs.epsilon)
    return program.compute(_normalized, x, _mean(program, axes, x), factor, gamma, beta)


@lowers("nn.rms_norm")
def _rms_norm(lowering: Lowering, call: Call, x: View, gamma: View) -> View:
    program = lowering.program
    power = _mean(program, _axes(call.attrs.axes, x), x, body=lambda value: value * value)
    return program.compute(
        lambda value, f, g: value * f * g, x, _inverse_root(program, power, call.attrs.epsilon), gamma
    )


@lowers("nn.group_norm")
def _group_norm(lowering: Lowering, call: Call, x: View, gamma: View, beta: View) -> View:
    """Statistics are taken for each channel first, so that vectors can run across the groups."""
    program, groups, space = lowering.program, int(call.attrs.num_groups), range(2, x.rank)

    def of_groups(of_channels: View) -> View:
        grouped = of_channels.split(1, groups, x.shape[1] // groups)
        if grouped.shape[2] == 1:
            return of_channels
        return program.reshape(_mean(program, [2], grouped).broadcast(grouped.shape), of_channels.shape)

    mean = of_groups(_mean(program, space, x))
    factor = _inverse_root(
        program, of_groups(_mean(program, space, x, mean, body=_deviation)), call.attrs.epsilon
    )
    return program.compute(_normalized, x, mean, factor, along(gamma, x, 1), along(beta, x, 1))
