"""Fails a step whose artifact does not satisfy its `check` in outputs, size or speed, and says why."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from modelbuild.api import ActionError, Context
from modelbuild_rules.shared.checks.edge_cases import Answered
from modelbuild_rules.shared.checks.reference import latency_ms
from modelbuild_rules.shared.checks.samples import Feed, Samples, as_seeded
from modelbuild_rules.shared.checks.steps import CheckArguments, CostResults, Limits
from modelbuild_rules.shared.checks.tolerance import Difference
from modelbuild_rules.shared.checks.verdict import Comparison, assess, malformed, rounded_figure
from modelbuild_rules.shared.graphs.files import OnnxModel, size_on_disk

#: Given a feed on which two sides differ, describes the first node at which they part.
Locator = Callable[[Feed], str | None]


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


def judge_edge_case(
    context: Context, like: Comparison, answer: Answered, actual: Feed, locate: Locator
) -> None:
    """Fails the step unless the outputs satisfy either the default tolerance or the bounds in `check`.

    Those bounds were chosen for ordinary samples. Where precision is given up, unusual values fail only on
    NaN and its like.
    """
    case, expected = answer
    # An edge case may be beyond what the model can compute at all, and then its noise excuses anything.
    tolerance = like.tolerance.for_one_feed() if case.dims else replace(like.tolerance, noise_limit=np.inf)
    samples = replace(as_seeded([case.feed]), selections=like.samples.selections)
    comparison = replace(like, samples=samples, expected=[expected], actual=[actual], tolerance=tolerance)
    if tolerance.is_exact or case.dims:
        bounds = CheckArguments.of(context).check.bounds()
        problems = assess(comparison, Limits(), None).problems
        if problems and bounds != Limits() and not assess(comparison, bounds, None).problems:
            return
    else:
        problems = [problem for name in expected if (problem := malformed(comparison.paired, name))]
    if problems:
        heading = f"{like.sides[1]} does not match {like.sides[0]} on a sample with {case.description}:"
        advice = "If the model is never given such an input, set check.data to samples that it is given."
        if case.dims:
            advice = "If the model is never given that size, narrow its range in `dims`."
        lines = [heading, *(f"  {problem}" for problem in problems), _located(locate, case.feed), advice]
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
        CostResults(latency_ms=rounded_figure(latency)).report(context)
        if latency > limit:
            raise ActionError(f"one inference takes {latency:.4g} ms, above check.max_latency_ms = {limit:g}")


def judge_onnx_cost(context: Context, model: OnnxModel, samples: Samples) -> None:
    """Size and latency for an ONNX artifact. It is timed on this machine, with its smallest feed."""
    judge_size(context, size_on_disk(model.folder))
    feed = min(samples.feeds, key=lambda feed: sum(array.size for array in feed.values()))
    judge_latency(context, lambda: latency_ms(model, feed))


def _worst_feed(comparison: Comparison) -> Feed:
    def error(index: int) -> float:
        expected, actual = comparison.paired.expected[index], comparison.paired.actual[index]
        if any(np.shape(array) != np.shape(comparison.expected[index][n]) for n, array in expected.items()):
            return np.inf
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
