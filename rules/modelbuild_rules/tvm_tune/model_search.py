"""The search of many kernels at once, each judged by what it does to the whole model.

A variant of the model tries a schedule for each of several kernels. No two of them are neighbours, so each
can be charged with what it does to the next: that one may now find its data in another core's cache.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from modelbuild.runtime.api import processor
from modelbuild_rules.shared.schedules.entries import Decisions
from modelbuild_rules.tvm_tune.isolation import Failure
from modelbuild_rules.tvm_tune.progress import Progress
from modelbuild_rules.tvm_tune.stopwatch import Run, required

if TYPE_CHECKING:
    from modelbuild_rules.tvm_tune.in_place import Choices, ModelInPlace, Variant

SCREENING_ROUNDS, CONFIRMING_ROUNDS = 8, 6
#: Where memory happens to lie moves a whole race by a few percent, so a record has to win in several.
_RACES = 3
#: A record is this much faster than the schedule that it replaces.
_MARGIN = 0.015
_BATCHES_BEFORE_CONFIRMING = 4
_LARGEST_BATCH = 8


class ModelSearch:
    """`verify` says of some kernels' schedules whether each gives the rule's results."""

    def __init__(
        self,
        model: "ModelInPlace",
        kernels: Mapping[str, Progress],
        records: "Choices",
        verify: Callable[["Choices"], Sequence[bool]],
        began: float,
    ) -> None:
        self._model, self._kernels, self._records, self._verify = model, kernels, dict(records), verify
        self._clock, self._exhausted = began, set[str]()
        self._neighbours = {pair for a, b in pairwise(model.layers) for pair in ((a, b), (b, a))}
        self._best = model.keep(records)
        #: For each kernel, the schedules that have had their chance to be its record.
        self._judged = {i: [progress.space.rule.decisions] for i, progress in kernels.items()}

    def run(self) -> None:
        """Measures batches of variants until each kernel has reached its limit, or has no schedule left."""
        batches = _BATCHES_BEFORE_CONFIRMING
        while batches == _BATCHES_BEFORE_CONFIRMING:
            batches = 0
            while batches < _BATCHES_BEFORE_CONFIRMING and (batch := self._propose()):
                self._screen(batch)
                batches += 1
            self._confirm()
            for progress in self._kernels.values():
                progress.save()

    def _propose(self) -> list[dict[str, Decisions]]:
        """The kernels with the most trials to go have the first pick of the places in each variant."""
        left = {i: progress.left for i, progress in self._kernels.items() if i not in self._exhausted}
        places: list[set[str]] = [set() for _ in range(min(processor.cores(), _LARGEST_BATCH))]
        for place in places:
            for i in sorted(left, key=lambda i: -left[i]):
                if left[i] and not any((i, other) in self._neighbours for other in place):
                    place.add(i)
                    left[i] -= 1
        batch: list[dict[str, Decisions]] = [{} for _ in places]
        for i in left:
            if own := [variant for variant, place in zip(batch, places, strict=True) if i in place]:
                taken = [variant[twin] for variant in batch for twin in self._twins(i) if twin in variant]
                proposed = self._kernels[i].space.propose(len(own), taken)
                self._exhausted.update([i] * (not proposed))
                for variant, decisions in zip(own, proposed, strict=False):
                    variant[i] = decisions
        return list(filter(None, batch)) or (self._propose() if any(places) else [])

    def _twins(self, kernel: str) -> list[str]:
        """Kernels of the same kind and shapes differ only in what is fused into them, and so share trials."""
        name = self._kernels[kernel].entry.name
        return [i for i, other in self._kernels.items() if other.entry.name == name and i != kernel]

    def _screen(self, batch: Sequence["Choices"]) -> None:
        built = self._model.build([{**self._records, **tried} for tried in batch])
        runnable = [variant for variant in built if not isinstance(variant, Failure)]
        races = iter(self._race(runnable))
        results = [variant if isinstance(variant, Failure) else next(races) for variant in built]
        each = self._elapsed() / sum(map(len, batch))
        for tried, seconds in zip(batch, results, strict=True):
            for i, decisions in tried.items():
                progress = self._kernels[i]
                if isinstance(seconds, Failure):
                    progress.count(decisions, seconds, each)
                    continue
                ratio = Run.over(*effect(self._model.layers, seconds, i, tried))
                progress.count(decisions, ratio * progress.ratio, each)
                for twin in self._twins(i):
                    self._kernels[twin].space.borrow(decisions, ratio * progress.ratio)

    def _race(self, variants: Sequence["Variant"]) -> list[np.ndarray | Failure]:
        """For each, the seconds of the best so far and its own."""
        if not variants:
            return []
        seconds = self._model.race([self._best, *variants], SCREENING_ROUNDS)
        if not isinstance(seconds, Failure):
            return [seconds[[0, 1 + n]] for n in range(len(variants))]
        if len(variants) > 1:
            return [self._race([variant])[0] for variant in variants]
        # The variant is to blame only if the model still runs without it.
        required(self._model.race([self._best], 1), "the model")
        return [seconds]

    def _confirm(self) -> None:
        """Measures the leaders afresh and together, since the fastest of several is often the luckiest."""
        tried = {}
        for i, progress in self._kernels.items():
            decisions, ratio = progress.space.most_promising([*self._judged[i], self._records.get(i, {})])
            if ratio < progress.ratio * (1 - _MARGIN):
                tried[i] = decisions
                self._judged[i].append(decisions)
        if not tried:
            return
        challenger, winners = self._model.keep(self._records | tried), {}
        races = [self._model.race([self._best, challenger], CONFIRMING_ROUNDS) for _ in range(_RACES)]
        timed = [seconds for seconds in races if not isinstance(seconds, Failure)]
        for i in tried if len(timed) == _RACES else ():
            ratios = [Run.over(*effect(self._model.layers, seconds, i, tried)) for seconds in timed]
            ratio, progress = float(np.mean(ratios)), self._kernels[i]
            progress.space.observe(tried[i], ratio * progress.ratio)
            if max(ratio, np.median(ratios)) < 1 - _MARGIN:
                winners[i] = ratio
        for i, is_right in zip(winners, self._verify({i: tried[i] for i in winners}), strict=True):
            progress = self._kernels[i]
            if is_right:
                progress.promote(tried[i], winners[i])
                self._records[i] = tried[i]
            else:
                progress.space.observe(tried[i], None)
            outcome = (
                f"is the record, at {progress.ratio}" if is_right else "does not give the rule's results"
            )
            print(f"{progress.entry.name}: {tried[i]} {outcome}", flush=True)
        if tried.items() <= self._records.items():
            self._best = challenger
        elif winners:
            self._best = self._model.keep(self._records)
        each = self._elapsed() / len(tried)
        for i in tried:
            self._kernels[i].spend(each)

    def _elapsed(self) -> float:
        before, self._clock = self._clock, time.monotonic()
        return self._clock - before


def effect(
    layers: Sequence[str], seconds: np.ndarray, kernel: str, changed: Collection[str]
) -> tuple[Run, Run]:
    """A kernel's time after and before a change, given the seconds of [before or after, round, layer].

    The first includes what its successors gained or lost, unless they were changed too.
    """
    own = [n for n, layer in enumerate(layers) if layer == kernel]
    following = [n + 1 for n in own if n + 1 < len(layers) and layers[n + 1] not in changed]
    before = seconds[0][:, own].sum(1)
    after = before + (seconds[1] - seconds[0])[:, own + following].sum(1)
    return Run([], np.maximum(after, before / 10).tolist()), Run([], before.tolist())
