"""`mode = "auto"`: finds a scheme for which `check` holds, with as few weights in float as it can."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from modelbuild.api import ActionError
from modelbuild_rules.quantize.quantizer import Quantizer, Scheme
from modelbuild_rules.quantize.sensitivity import (
    SENSITIVITY_SAMPLES,
    describe_sensitivity,
    output_error,
    rank_layers,
)
from modelbuild_rules.quantize.split import SampleSplit
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.steps import Limits
from modelbuild_rules.shared.checks.tolerance import TO_INT8
from modelbuild_rules.shared.checks.verdict import Comparison, assess, score_drop

# How many of the layers that were left in float are offered int8 again, the largest first.
_SECOND_CHANCES = 8
_DEFAULT_WITH_MARGIN = replace(TO_INT8, relative=0.2, flips=0.1, column=0.2)


@dataclass(frozen=True)
class _Trial:
    error: float
    size: int
    #: What `check` finds, apart from the size.
    problems: list[str]
    #: Whether `check` holds with room to spare, as it must if it is to hold on other samples too.
    is_safe: bool


class SchemeSearch:
    def __init__(
        self,
        quantizer: Quantizer,
        split: SampleSplit,
        limits: Limits,
        metric: Callable[..., Any] | None,
    ) -> None:
        self._quantizer, self._split, self._limits, self._metric = quantizer, split, limits, metric
        self._max_bytes = limits.max_bytes or float("inf")
        self.samples = split.searched()
        self._expected = Reference(quantizer.float_model, repeatable=True).run(self.samples.feeds)
        self.trials: dict[Scheme, _Trial] = {}

    def choose(self, starts: Sequence[Scheme]) -> Scheme:
        """`starts` quantize every layer; the earlier wins a tie."""
        fitting = [scheme for scheme in starts if self._trial(scheme).size <= self._max_bytes]
        if not fitting:
            raise ActionError(
                f"the smallest int8 model has {min(self._trial(scheme).size for scheme in starts):,} bytes, "
                f"above check.max_bytes = {self._max_bytes:,}"
            )
        fitting.sort(key=lambda scheme: self._trial(scheme).error)
        if safe := next(filter(self._is_safe, fitting), None):
            return safe
        sensitivity = rank_layers(self._quantizer, fitting[0], self._split.searched(SENSITIVITY_SAMPLES))
        if safe := self._with_floats(fitting[0], list(sensitivity)):
            return safe
        tried = [scheme for scheme, trial in self.trials.items() if trial.size <= self._max_bytes]
        best = min(tried, key=lambda scheme: (bool(self.trials[scheme].problems), self.trials[scheme].error))
        if problems := self.trials[best].problems:
            within = " within check.max_bytes" * bool(self._limits.max_bytes)
            heading = (
                f"check holds for none of {len(self.trials)} int8 models. On {len(self.samples):,} search "
                f"samples, the closest{within} ({best}) gives:"
            )
            raise ActionError("\n  ".join([heading, *problems]) + f"\n{describe_sensitivity(sensitivity)}")
        return best

    def _with_floats(self, start: Scheme, worst_first: list[str]) -> Scheme | None:
        ladder = [start]
        for name in worst_first:
            rung = replace(start, floats=(*ladder[-1].floats, name))
            if self._quantizer.layers(rung) and self._fits(rung):
                ladder.append(rung)
        height = bisect.bisect_left(ladder, True, key=self._is_safe)
        if height == len(ladder):
            return None
        scheme = ladder[height]
        sizes = {layer.name: layer.size for layer in self._quantizer.all_layers}
        for name in sorted(scheme.floats[:-1], key=lambda name: -sizes[name])[:_SECOND_CHANCES]:
            if self._is_safe(leaner := replace(scheme, floats=tuple(n for n in scheme.floats if n != name))):
                scheme = leaner
        return scheme

    def _fits(self, scheme: Scheme) -> bool:
        return not self._limits.max_bytes or self._quantizer.build(scheme).size() <= self._max_bytes

    def _is_safe(self, scheme: Scheme) -> bool:
        return self._trial(scheme).is_safe and self._trial(scheme).size <= self._max_bytes

    def _trial(self, scheme: Scheme) -> _Trial:
        if scheme not in self.trials:
            model = self._quantizer.build(scheme)
            actual = Reference(model, repeatable=True).run(self.samples.feeds)
            comparison = Comparison(
                ("the float model", "int8"), self.samples, self._expected, actual, TO_INT8
            )
            problems = assess(comparison, self._limits, self._metric).problems
            stricter = replace(comparison, tolerance=_DEFAULT_WITH_MARGIN)
            is_safe = not problems and not assess(stricter, _with_margin(self._limits), self._metric).problems
            error = output_error(self.samples, self._expected, actual)
            self.trials[scheme] = _Trial(error, model.size(), problems, is_safe)
            print(f"{scheme}: error {error:g}, {model.size():,} bytes", *problems, sep="; ")
        return self.trials[scheme]


def _with_margin(limits: Limits) -> Limits:
    """Counts of errors and worst cases vary more between sets of samples than a cosine does."""
    drop = score_drop(limits) if limits.metric else limits.max_accuracy_drop
    atol, rtol, drop = (bound and bound / 2 for bound in (limits.atol, limits.rtol, drop))
    cosine = None if limits.min_cosine is None else 1 - 0.75 * (1 - limits.min_cosine)
    return replace(limits, atol=atol, rtol=rtol, max_accuracy_drop=drop, min_cosine=cosine)
