"""The search of many kernels at once, each judged by what it does to the whole model.

A variant of the model tries a schedule for each of several kernels. No two of them are neighbours, so each
can be charged with what it does to the next: that one may now find its data in another core's cache.

Each kernel has a leader, which all its trials race. Leaders change on slight evidence and may change back.
Records never do, and a chain of lucky wins would add up to a gain that is not there. So a leader becomes the
record only now and then, by new races with the rule and with the record before it.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import count, islice, pairwise
from typing import TYPE_CHECKING

import numpy as np

from modelbuild.runtime.api import processor
from modelbuild_rules.shared.schedules.entries import Decisions
from modelbuild_rules.tvm_tune.effect import effect
from modelbuild_rules.tvm_tune.isolation import Failure
from modelbuild_rules.tvm_tune.progress import Progress
from modelbuild_rules.tvm_tune.stopwatch import required
from modelbuild_rules.tvm_tune.surrogate import Gap

if TYPE_CHECKING:
    from modelbuild_rules.tvm_tune.in_place import Choices, ModelInPlace, Variant

SCREENING_ROUNDS, DUELLING_ROUNDS = 8, 6
#: Where memory happens to lie moves a whole race by a few percent, so a duel has several.
_RACES_TO_LEAD, _RACES_TO_RECORD = 2, 3
#: A leader is this much faster than the one before it, and a record than the rule.
_LEAD, _MARGIN = 0.005, 0.01
#: The share of a trial's gap that may be an accident: a large one says little of the schedules like it.
_ACCIDENT = 0.25
#: While the search goes on, a challenger may be expected to fall short by this many standard deviations.
_BOLDNESS = 1.0
_BATCHES_IN_A_TURN, _LAST_CHALLENGES = 3, 3
#: Records are set after the first turn, whenever the turns have grown this many times, and at the end.
_RECORDING_GROWTH = 4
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
        self._model, self._kernels, self._verify = model, kernels, verify
        self._clock, self._exhausted = began, set[str]()
        self._neighbours = {pair for a, b in pairwise(model.layers) for pair in ((a, b), (b, a))}
        self._rules = {i: progress.space.rule.decisions for i, progress in kernels.items()}
        self._records = self._rules | dict(records)
        self._leaders, self._best = dict(self._records), model.keep(records)
        #: Each leader's time over the rule's.
        self._ratios = {i: progress.ratio for i, progress in kernels.items()}

    def run(self) -> None:
        """Measures batches of variants until each kernel has reached its limit, or has no schedule left."""
        recording_turn = 1
        for turn in count(1):
            batches = 0
            for batch in islice(iter(self._propose, []), _BATCHES_IN_A_TURN):
                self._screen(batch)
                batches += 1
            is_last = batches < _BATCHES_IN_A_TURN
            for boldness in [0.0] * _LAST_CHALLENGES if is_last else [_BOLDNESS]:
                self._challenge(boldness)
            if is_last or turn == recording_turn:
                self._record()
                recording_turn *= _RECORDING_GROWTH
            self._share_the_time()
            for progress in self._kernels.values():
                progress.save()
            if is_last:
                return

    def _propose(self) -> list[dict[str, Decisions]]:
        """The kernels with the most trials to go have the first pick of the places in each variant."""
        left = {i: progress.left for i, progress in self._kernels.items() if i not in self._exhausted}
        places: list[set[str]] = [set() for _ in range(min(processor.cores(), _LARGEST_BATCH))]
        for place in places:
            for i in sorted(left, key=lambda i: -left[i]):
                if left[i] and self._fits(i, place):
                    place.add(i)
                    left[i] -= 1
        batch: list[dict[str, Decisions]] = [{} for _ in places]
        for i in left:
            if own := [variant for variant, place in zip(batch, places, strict=True) if i in place]:
                taken = [variant[twin] for variant in batch for twin in self._twins(i) if twin in variant]
                proposed = self._kernels[i].space.propose(len(own), taken, self._leaders[i])
                self._exhausted.update([i] * (not proposed))
                for variant, decisions in zip(own, proposed, strict=False):
                    variant[i] = decisions
        return list(filter(None, batch)) or (self._propose() if any(places) else [])

    def _twins(self, kernel: str) -> list[str]:
        """Kernels of the same kind and shapes differ only in what is fused into them, and so share trials."""
        name = self._kernels[kernel].entry.name
        return [i for i, other in self._kernels.items() if other.entry.name == name and i != kernel]

    def _fits(self, kernel: str, place: Collection[str]) -> bool:
        return not any((kernel, other) in self._neighbours for other in place)

    def _screen(self, batch: Sequence["Choices"]) -> None:
        results = self._measure(batch, 1, SCREENING_ROUNDS)
        each = self._elapsed() / sum(map(len, batch))
        for tried, races in zip(batch, results, strict=True):
            for i, decisions in tried.items():
                progress = self._kernels[i]
                if isinstance(races, Failure):
                    progress.space.observe(decisions, None)
                    progress.count(decisions, races, each)
                else:
                    gap = effect(self._model.layers, races, i, tried)
                    self._note(i, decisions, self._leaders[i], gap.doubted(_ACCIDENT * gap.mean))
                    progress.count(decisions, gap.ratio * self._ratios[i], each)

    def _challenge(self, boldness: float) -> None:
        """Races the most promising schedules afresh, since the fastest of several is often the luckiest."""
        hopes = {i: p.space.challenger(self._leaders[i], boldness) for i, p in self._kernels.items()}
        challengers = {i: decisions for i, (decisions, hope) in hopes.items() if hope < -_LEAD}
        winners = {}
        for i, gap in self._duel(challengers, _RACES_TO_LEAD).items():
            if gap.mean > 0 and self._kernels[i].space.expected(challengers[i], self._leaders[i]) < -_LEAD:
                winners[i] = challengers[i]
                self._ratios[i] = 1 if winners[i] == self._rules[i] else self._ratios[i] / gap.ratio
        self._lead(winners)

    def _record(self) -> None:
        """Of the leaders that beat the rule and the record, and give the rule's results."""
        new = [i for i in self._kernels if self._leaders[i] not in (self._rules[i], self._records[i])]
        rules = self._duel({i: self._rules[i] for i in new}, _RACES_TO_RECORD)
        self._ratios |= {i: gap.ratio for i, gap in rules.items()}
        quick = [i for i in rules if self._ratios[i] < 1 - _MARGIN]
        held = {i: self._records[i] for i in quick if self._records[i] != self._rules[i]}
        beaten = [i for i, gap in self._duel(held, _RACES_TO_RECORD).items() if gap.mean < 0]
        winners = {i: self._leaders[i] for i in quick if i not in held or i in beaten}
        wrong = [i for i, is_right in zip(winners, self._verify(winners), strict=True) if not is_right]
        for i, decisions in winners.items():
            progress = self._kernels[i]
            if i in wrong:
                progress.space.observe(decisions, None)
                self._ratios[i] = progress.ratio
            else:
                progress.promote(decisions, self._ratios[i])
                self._records[i] = decisions
            outcome = (
                "does not give the rule's results" if i in wrong else f"is the record, at {progress.ratio}"
            )
            print(f"{progress.entry.name}: {decisions} {outcome}", flush=True)
        self._lead({i: self._records[i] for i in wrong})

    def _lead(self, leaders: "Choices") -> None:
        if leaders:
            self._leaders |= leaders
            self._best = self._model.keep(self._leaders)

    def _duel(self, rivals: "Choices", races: int) -> dict[str, Gap]:
        """Notes and gives each leader's gap to its rival, unless the rival's variant failed."""
        batch: list[dict[str, Decisions]] = []
        for i, decisions in rivals.items():
            if (variant := next((each for each in batch if self._fits(i, each)), None)) is None:
                batch.append(variant := {})
            variant[i] = decisions
        found: dict[str, Gap] = {}
        for tried, timed in zip(batch, self._measure(batch, races, DUELLING_ROUNDS), strict=True):
            if isinstance(timed, Failure):
                continue
            for i in tried:
                found[i] = effect(self._model.layers, [seconds[::-1] for seconds in timed], i, tried)
                self._note(i, self._leaders[i], tried[i], found[i])
        return found

    def _note(self, kernel: str, decisions: Decisions, against: Decisions, gap: Gap) -> None:
        for i in kernel, *self._twins(kernel):
            self._kernels[i].space.compare(decisions, against, gap, borrowed=i != kernel)

    def _measure(
        self, batch: Sequence["Choices"], races: int, rounds: int
    ) -> list[list[np.ndarray] | Failure]:
        """For each variant, what `_race` gives in each race, or its first failure."""
        built = self._model.build([{**self._leaders, **tried} for tried in batch])
        runnable = [variant for variant in built if not isinstance(variant, Failure)]
        timings = map(_unless_failed, zip(*(self._race(runnable, rounds) for _ in range(races)), strict=True))
        return [variant if isinstance(variant, Failure) else next(timings) for variant in built]

    def _race(self, variants: Sequence["Variant"], rounds: int) -> list[np.ndarray | Failure]:
        """For each, the seconds of the leaders and its own."""
        if not variants:
            return []
        seconds = self._model.race([self._best, *variants], rounds)
        if not isinstance(seconds, Failure):
            return [seconds[[0, 1 + n]] for n in range(len(variants))]
        if len(variants) > 1:
            return [self._race([variant], rounds)[0] for variant in variants]
        # The variant is to blame only if the model still runs without it.
        required(self._model.race([self._best], 1), "the model")
        return [seconds]

    def _share_the_time(self) -> None:
        """Duels count against the kernels that still have a budget, or the search would outlast the whole."""
        seconds, kernels = self._elapsed(), self._kernels.values()
        shares = [max(p.left, 0) * (i not in self._exhausted) for i, p in self._kernels.items()]
        shares = shares if any(shares) else [1] * len(shares)
        for progress, share in zip(kernels, shares, strict=True):
            progress.spend(seconds * share / sum(shares))

    def _elapsed(self) -> float:
        before, self._clock = self._clock, time.monotonic()
        return self._clock - before


def _unless_failed(races: Sequence[np.ndarray | Failure]) -> list[np.ndarray] | Failure:
    timed = [seconds for seconds in races if not isinstance(seconds, Failure)]
    return next((race for race in races if isinstance(race, Failure)), timed)
