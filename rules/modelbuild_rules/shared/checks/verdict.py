"""Applies the limits of a `check` table, or the default tolerance, to the outputs of two sides."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from modelbuild.api import ActionError
from modelbuild_rules.shared.checks import decisions, detections
from modelbuild_rules.shared.checks.columns import DROWNED, Columns, columns_of
from modelbuild_rules.shared.checks.noise import Rerun
from modelbuild_rules.shared.checks.samples import Feed, Samples, describe_shapes
from modelbuild_rules.shared.checks.scores import accuracy, user_score
from modelbuild_rules.shared.checks.steps import CheckResults, Limits
from modelbuild_rules.shared.checks.tolerance import NOISE_MARGIN, Difference, Tolerance, output_difference

_DEFAULT_SCORE_DROP = 0.01
# Accuracies are ratios of counts, so a drop of exactly the limit must not fail by a rounding error.
_SLACK = 1e-9
# A conversion that improves a score by this fraction more likely has the score upside down.
_SUSPECT_GAIN = 0.1
# Of the decisions that are far from a tie, this fraction may change under any tolerance.
_CLEAR_FLIPS = 0.1


@dataclass(frozen=True)
class Comparison:
    """What two sides, such as `("ONNX Runtime", "TVM")`, gave for each of the samples' feeds."""

    sides: tuple[str, str]
    samples: Samples
    expected: Sequence[Feed]
    actual: Sequence[Feed]
    tolerance: Tolerance
    #: Measures the model's own rounding noise. It is called only when the default tolerance is missed.
    rerun: Rerun | None = None

    def parts(self, name: str) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """One output of every feed, on each side."""
        return self.samples.unpadded(self.expected, name), self.samples.unpadded(self.actual, name)

    def difference(self, name: str) -> Difference:
        return output_difference(self.samples, self.expected, self.actual, name)

    @cached_property
    def pairing(self) -> detections.Pairing:
        return detections.pair(self.samples, self.expected, self.actual, exact=self.tolerance.is_exact)

    @cached_property
    def paired(self) -> "Comparison":
        """With only the detections that both sides have, in one order."""
        if not self.pairing.names:
            return self
        return replace(self, expected=self.pairing.expected, actual=self.pairing.actual)

    @cached_property
    def noise(self) -> "Comparison | None":
        """The reference beside itself with other rounding, where that can be had and is all that differs."""
        if not self.rerun or not self.tolerance.is_exact:
            return None
        try:
            noise = replace(self, actual=self.rerun(self.samples.feeds), rerun=None).paired
        except ActionError:
            return None
        pairs = zip(noise.expected, noise.actual, strict=True)
        return noise if all(e[name].size == a[name].size for e, a in pairs for name in e) else None


@dataclass
class Verdict:
    results: CheckResults
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def assess(comparison: Comparison, limits: Limits, metric: Callable[..., Any] | None) -> Verdict:
    """Applies the `limits` of a `check` table to the outputs, without failing."""
    verdict = Verdict(CheckResults(samples=len(comparison.samples)))
    names, whole = list(comparison.expected[0]), comparison
    comparison = whole.paired
    verdict.problems = [problem for name in names if (problem := malformed(comparison, name))]
    if verdict.problems:
        return verdict
    differences = {name: comparison.difference(name) for name in names}
    if metric:
        scored = _score_metric(whole, limits, metric, verdict)
    else:
        scored = _score_accuracy(whole, limits, verdict)
    if not (comparison.tolerance.lossy and whole.pairing.names <= set(scored)):
        verdict.problems += _set_misses(whole)
    for name, difference in differences.items():
        misses = _misses(comparison, name, difference, limits, name in scored)
        verdict.problems += [f"'{name}': {miss}" for miss in misses]
    if floats := [difference for difference in differences.values() if difference.is_float]:
        verdict.results = replace(
            verdict.results,
            max_abs_error=rounded_figure(max(difference.largest for difference in floats)),
            cosine=round(min(difference.cosine for difference in floats), 6),
        )
    if verdict.problems:
        return verdict
    if any(all(not np.size(r[n]) for r in whole.expected) for n in names if n in whole.samples.selections):
        verdict.warnings.append(
            f"{comparison.sides[0]} detects nothing in any sample, so the check proves little. "
            "Set check.data to samples in which it does."
        )
    elif _ignores_inputs(comparison):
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


def malformed(comparison: Comparison, name: str) -> str | None:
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


def _set_misses(comparison: Comparison) -> Iterator[str]:
    """A score at a threshold may fall either way, so a few detections may come and go."""
    pairing, tolerance, (before, after) = comparison.pairing, comparison.tolerance, comparison.sides
    names = ", ".join(f"'{name}'" for name in sorted(pairing.names))
    if pairing.is_unsorted:
        yield f"{names}: {before} sorts the rows by their scores, and {after} does not"
    if not tolerance.is_exact:
        allowed = math.ceil(max(tolerance.flips, _CLEAR_FLIPS) * max(1, pairing.rows))
    elif (allowed := math.floor(tolerance.flips * pairing.rows)) < pairing.changed and comparison.rerun:
        with contextlib.suppress(ActionError):
            by_noise = replace(comparison, actual=comparison.rerun(comparison.samples.feeds)).pairing.changed
            allowed = max(allowed, NOISE_MARGIN * by_noise)
    if pairing.changed > allowed:
        yield (
            f"{names}: {after} lacks {pairing.lost:,} of {pairing.rows:,} rows, and has {pairing.gained:,} "
            f"that {before} does not"
        )


def _misses(
    comparison: Comparison, name: str, difference: Difference, limits: Limits, is_scored: bool
) -> list[str]:
    tolerance, misses = comparison.tolerance, []
    if limits.has_tolerance:
        rtol = limits.rtol or 0
        # A purely relative bound could never hold for values that pass through zero.
        atol = rtol * difference.typical if limits.atol is None else limits.atol
        misses.append(difference.beyond(atol, rtol))
    elif not (tolerance.lossy and is_scored):
        cosine = None if tolerance.is_exact else limits.min_cosine
        if miss := next(filter(None, _default_misses(comparison, name, difference, cosine)), None):
            misses.append(f"{miss} (the default for {tolerance.name}; check sets another)")
    if limits.min_cosine is not None and round(difference.cosine, 12) < limits.min_cosine:
        misses.append(f"cosine {difference.cosine:.8g} is below check.min_cosine = {limits.min_cosine}")
    return [miss for miss in misses if miss]


def _default_misses(
    comparison: Comparison, name: str, difference: Difference, min_cosine: float | None
) -> Iterator[str | None]:
    """The whole output, its columns, then its decisions. A `min_cosine` takes the place of the first."""
    tolerance, (expected, actual) = comparison.tolerance, comparison.parts(name)
    if min_cosine is not None:
        # The relative error that the cosine allows the whole output, it allows each column too.
        tolerance = replace(tolerance, column=max(tolerance.column, (2 - 2 * min_cosine) ** 0.5))
    elif miss := difference.outside(tolerance):
        noise = comparison.noise and comparison.noise.difference(name)
        if not noise:
            yield miss
        elif not difference.is_explained_by(noise, tolerance):
            yield f"{miss}, where rounding alone moves values by up to {noise.largest:.3g}"

    tables = columns_of(expected, actual)
    for columns in tables:
        yield from _column_misses(comparison, name, columns, tolerance)

    if tolerance.is_exact:
        return
    if not difference.is_float:
        yield decisions.of_values(expected, actual).vanished()
    for made in (made for columns in tables for made in decisions.of_scores(columns, expected, actual)):
        yield made.vanished()
        # Random inputs leave a model's outputs nearly constant, so that no lead is clear.
        if min_cosine is None and not comparison.samples.seeded:
            yield made.changed(max(tolerance.flips, _CLEAR_FLIPS))


def _column_misses(
    comparison: Comparison, name: str, columns: Columns, tolerance: Tolerance
) -> Iterator[str]:
    strays = list(columns.strays(tolerance))
    if strays and comparison.noise:
        noise = Columns(*comparison.noise.parts(name), columns.axis)
        strays = [group for group in strays if columns.relative(group) > NOISE_MARGIN * noise.relative(group)]
    for group in strays:
        yield (
            f"the relative error of {columns.describe(group)} is {columns.relative(group):.3g}, "
            f"above {tolerance.column:.3g}"
        )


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
    is_bounded = allowed is None and limits.has_tolerance
    if (
        not comparison.tolerance.is_exact
        and not is_bounded
        and (miss := decisions.of_labels(before.true, before.predicted, after.predicted).vanished())
    ):
        verdict.problems.append(f"'{before.output}': {miss} (check.metric can accept that)")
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
    rounded: dict[str, Any] = {key: rounded_figure(value) for key, value in scores.items()}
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
    sides = comparison.parts(name)
    expected, actual = (
        np.concatenate([part for part in parts if part.shape[1:] == parts[0].shape[1:]]) for parts in sides
    )
    if expected.dtype.kind != "f" or not np.isfinite(expected).all():
        return False
    variation = np.linalg.norm(expected - expected.mean(0, np.float64))
    return bool(0 < variation * DROWNED < np.linalg.norm(actual.astype(np.float64) - expected))


def rounded_figure(value: float) -> float:
    return float(f"{value:.6g}")
