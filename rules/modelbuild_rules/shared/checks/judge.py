"""Decides whether a candidate's outputs, size and speed satisfy `check`, and says why not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from modelbuild.api import ActionError, Context
from modelbuild_rules.shared.checks.reference import latency_ms
from modelbuild_rules.shared.checks.samples import Feed, Samples, describe_shapes
from modelbuild_rules.shared.checks.scores import accuracy, user_score
from modelbuild_rules.shared.checks.steps import CheckArguments, CheckResults, CostResults, Limits
from modelbuild_rules.shared.checks.tolerance import Difference, Tolerance, output_difference
from modelbuild_rules.shared.graphs.files import OnnxModel, size_on_disk

#: Given a feed on which two sides differ, describes the first node at which they part.
Locator = Callable[[Feed], str | None]

_DEFAULT_SCORE_DROP = 0.01
# Accuracies are ratios of counts, so a drop of exactly the limit must not fail by a rounding error.
_SLACK = 1e-9
# A conversion that improves a score by this fraction more likely has the score upside down.
_SUSPECT_GAIN = 0.1
_DROWNED = 0.7


@dataclass(frozen=True)
class Comparison:
    """What two sides, such as `("ONNX Runtime", "TVM")`, gave for each of the samples' feeds."""

    sides: tuple[str, str]
    samples: Samples
    expected: Sequence[Feed]
    actual: Sequence[Feed]
    tolerance: Tolerance


@dataclass
class Verdict:
    results: CheckResults
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def judge(context: Context, comparison: Comparison, locate: Locator | None = None) -> None:
    """Reports the comparison's metrics, and fails the step unless the outputs satisfy its `check`."""
    limits = CheckArguments.of(context).check
    verdict = assess(comparison, limits, context.load(limits.metric) if limits.metric else None)
    verdict.results.report(context)
    for warning in verdict.warnings:
        context.warn(warning)
    if verdict.problems:
        before, after = comparison.sides
        count, seeded = len(comparison.samples), comparison.samples.seeded
        lines = [
            f"{after} does not match {before} on {count:,} {'seeded ' * seeded}sample{'s' * (count != 1)}:"
        ]
        lines += [f"  {problem}" for problem in verdict.problems]
        if locate:
            lines.append(_located(locate, _worst_feed(comparison)))
        raise ActionError("\n".join(lines))


def judge_size(context: Context, size: int) -> None:
    """Reports the artifact's size, and fails the step if it is above `max_bytes`."""
    CostResults(bytes=size).report(context)
    if size > (limit := CheckArguments.of(context).check.max_bytes or size):
        raise ActionError(f"the artifact is {size:,} bytes, above check.max_bytes = {limit:,}")


def judge_latency(context: Context, measure: Callable[[], float]) -> None:
    """If `max_latency_ms` is set, holds it against `measure()`, the milliseconds of one inference."""
    if (limit := CheckArguments.of(context).check.max_latency_ms) is not None:
        latency = measure()
        CostResults(latency_ms=_rounded(latency)).report(context)
        if latency > limit:
            raise ActionError(f"one inference takes {latency:.4g} ms, above check.max_latency_ms = {limit:g}")


def judge_onnx_cost(context: Context, model: OnnxModel, samples: Samples) -> None:
    """Size and latency for an ONNX artifact. It is timed on this machine, with its smallest feed."""
    judge_size(context, size_on_disk(model.folder))
    feed = min(samples.feeds, key=lambda feed: sum(array.size for array in feed.values()))
    judge_latency(context, lambda: latency_ms(model, feed))


def assess(comparison: Comparison, limits: Limits, metric: Callable[..., Any] | None) -> Verdict:
    """Applies the `limits` of a `check` table to the outputs, without failing."""
    verdict = Verdict(CheckResults(samples=len(comparison.samples)))
    names = list(comparison.expected[0])
    verdict.problems = [problem for name in names if (problem := _malformed(comparison, name))]
    if verdict.problems:
        return verdict
    differences = {
        name: output_difference(comparison.samples, comparison.expected, comparison.actual, name)
        for name in names
    }
    if metric:
        scored = _score_metric(comparison, limits, metric, verdict)
    else:
        scored = _score_accuracy(comparison, limits, verdict)
    for name, difference in differences.items():
        misses = _misses(difference, limits, comparison.tolerance, name in scored)
        verdict.problems += [f"'{name}': {miss}" for miss in misses]
    if floats := [difference for difference in differences.values() if difference.is_float]:
        verdict.results = replace(
            verdict.results,
            max_abs_error=_rounded(max(difference.largest for difference in floats)),
            cosine=round(min(difference.cosine for difference in floats), 6),
        )
    if verdict.problems:
        return verdict
    if _ignores_inputs(comparison):
        verdict.warnings.append(
            f"{comparison.sides[0]} gives the same outputs for every sample, so the check proves little. "
            "Are the weights trained, and the samples what the model expects?"
        )
    elif drowned := next((n for n in names if n not in scored and _is_drowned(comparison, n)), None):
        verdict.warnings.append(
            f"the error in '{drowned}' is about as large as the differences between samples, so "
            f"{comparison.sides[1]} may no longer tell inputs apart. Score it on real data."
        )
    return verdict


def score_drop(limits: Limits) -> float:
    """How far `check.metric` may fall."""
    return _DEFAULT_SCORE_DROP if limits.max_accuracy_drop is None else limits.max_accuracy_drop


def _malformed(comparison: Comparison, name: str) -> str | None:
    """A difference in presence, shape, type or finiteness, which no tolerance excuses."""
    before, after = comparison.sides
    for feed, expected, actual in zip(
        comparison.samples.feeds, comparison.expected, comparison.actual, strict=True
    ):
        if name not in actual:
            return f"'{name}' is missing; {after} gives {', '.join(actual)}"
        wanted, found = np.asarray(expected[name]), np.asarray(actual[name])
        if (wanted.shape, wanted.dtype) != (found.shape, found.dtype):
            kinds = [f"{array.dtype}{list(array.shape)}" for array in (found, wanted)]
            return f"'{name}' is {kinds[0]}, not {kinds[1]}, for {describe_shapes(feed)}"
        if wanted.dtype.kind != "f":
            continue
        # Minus infinity is how masked logits and log-probabilities are written.
        if count := np.count_nonzero(np.isnan(wanted) | np.isposinf(wanted)):
            advice = (
                " If random inputs are not valid for this model, set check.data." * comparison.samples.seeded
            )
            raise ActionError(
                f"{before} itself gives NaN or infinity in {count:,} of {wanted.size:,} values of "
                f"'{name}'.{advice}"
            )
        if count := np.count_nonzero(~np.isfinite(found) & (found != wanted)):
            kind = "NaN" if np.isnan(found).any() else "infinite"
            return f"'{name}': {count:,} of {found.size:,} values are {kind}"
        if count := np.count_nonzero(np.isinf(wanted) & (found != wanted)):
            return f"'{name}': {count:,} of {found.size:,} values are finite, where {before} gives -inf"
    return None


def _misses(difference: Difference, limits: Limits, tolerance: Tolerance, is_scored: bool) -> list[str]:
    misses = []
    if limits.atol is not None or limits.rtol is not None:
        rtol = limits.rtol or 0
        # A purely relative bound could never hold for values that pass through zero.
        atol = rtol * difference.typical if limits.atol is None else limits.atol
        misses.append(difference.beyond(atol, rtol))
    elif not (
        (limits.min_cosine is not None and tolerance.precision != "fp32") or (tolerance.lossy and is_scored)
    ) and (miss := difference.outside(tolerance)):
        misses.append(f"{miss} (the default for {tolerance.precision}; check sets another)")
    if limits.min_cosine is not None and round(difference.cosine, 12) < limits.min_cosine:
        misses.append(f"cosine {difference.cosine:.8g} is below check.min_cosine = {limits.min_cosine}")
    return [miss for miss in misses if miss]


def _score_metric(
    comparison: Comparison, limits: Limits, metric: Callable[..., Any], verdict: Verdict
) -> list[str]:
    """Returns the outputs that the score vouches for."""
    before, after = (
        user_score(metric, comparison.samples, side, comparison.expected)
        for side in (comparison.expected, comparison.actual)
    )
    name, allowed = str(limits.metric), score_drop(limits)
    if isinstance(after, bool):
        verdict.problems += [] if after else [f"check.metric {name} returned False"]
    else:
        _hold_drop(verdict, "score", name, before, after, allowed)
        if after - before > max(allowed, _SUSPECT_GAIN * abs(before)) + _SLACK:
            verdict.warnings.append(
                f"{name} rose from {before:.4g} to {after:.4g}. Higher counts as better, so if it measures "
                "an error, return its negative."
            )
            return []
    return list(comparison.expected[0])


def _score_accuracy(comparison: Comparison, limits: Limits, verdict: Verdict) -> list[str]:
    """Returns the outputs that the accuracy vouches for."""
    allowed = limits.max_accuracy_drop
    try:
        before, after = (
            accuracy(comparison.samples, side) for side in (comparison.expected, comparison.actual)
        )
    except ValueError as error:
        if allowed is None:
            return []
        raise ActionError(
            f"check.max_accuracy_drop cannot be measured: {error}. check.metric can score other outputs."
        ) from None
    _hold_drop(verdict, "accuracy", "accuracy", before.value, after.value, allowed)
    if allowed is None:
        return []
    if before.value - before.baseline <= allowed + _SLACK:
        verdict.warnings.append(
            f"{comparison.sides[0]} has an accuracy of {before.value:.4f}, and one fixed answer would have "
            f"{before.baseline:.4f}, so check.max_accuracy_drop proves little. Do the labels number the "
            "classes as the model does, and are the samples scaled as in training?"
        )
        return []
    return [before.output]


def _hold_drop(
    verdict: Verdict, key: str, name: str, before: float, after: float, allowed: float | None
) -> None:
    drop = before - after
    scores = {key: after, f"reference_{key}": before, f"{key}_drop": drop}
    rounded: dict[str, Any] = {key: _rounded(value) for key, value in scores.items()}
    verdict.results = replace(verdict.results, **rounded)
    if allowed is not None and drop > allowed + _SLACK:
        verdict.problems.append(
            f"{name} fell from {before:.4f} to {after:.4f}, by {drop:.4g}, "
            f"above check.max_accuracy_drop = {allowed:g}"
        )


def _ignores_inputs(comparison: Comparison) -> bool:
    samples = comparison.samples

    def is_constant(side: Sequence[Feed]) -> bool:
        columns = [[row for part in samples.unpadded(side, name) for row in part] for name in side[0]]
        return all(np.array_equal(row, rows[0]) for rows in columns for row in rows)

    return is_constant(comparison.expected) and not is_constant(samples.feeds)


def _is_drowned(comparison: Comparison, name: str) -> bool:
    """An offset that all samples share makes any error look small beside the output."""
    sides = [comparison.samples.unpadded(side, name) for side in (comparison.expected, comparison.actual)]
    expected, actual = (
        np.concatenate([part for part in parts if part.shape[1:] == parts[0].shape[1:]]) for parts in sides
    )
    if expected.dtype.kind != "f" or not np.isfinite(expected).all():
        return False
    variation = np.linalg.norm(expected - expected.mean(0, np.float64))
    return bool(0 < variation * _DROWNED < np.linalg.norm(actual.astype(np.float64) - expected))


def _worst_feed(comparison: Comparison) -> Feed:
    def error(index: int) -> float:
        expected, actual = comparison.expected[index], comparison.actual[index]
        if any(name not in actual or np.shape(actual[name]) != np.shape(expected[name]) for name in expected):
            return np.inf
        errors = [Difference(np.asarray(expected[n]), np.asarray(actual[n])).relative for n in expected]
        return float(np.nan_to_num(errors, nan=np.inf).max())

    return comparison.samples.feeds[max(range(len(comparison.expected)), key=error)]


def _located(locate: Locator, feed: Feed) -> str:
    try:
        return locate(feed) or "No single node stands out: the difference builds up gradually."
    except ActionError as error:
        # The mismatch is the news; a failed search must not replace it.
        return f"The first node at which they part could not be found: {error}"


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")
