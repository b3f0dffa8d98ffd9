"""The search of many kernels at once, each judged by what it does to the whole model.

Each kernel has a leader, which all its trials race. Leaders change on slight evidence and may change back.
Records never do, and a chain of lucky wins would add up to a gain that is not there. So a leader becomes the
record only now and then, by new races with the rule and with the record before it.

Which schedule is best also changes from minute to minute, with what shares the machine's cores and caches.
So a budget of time ends in finals: a few schedules of each kernel, raced for long enough to average that out.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count, islice
from typing import TYPE_CHECKING

from modelbuild.runtime.api import processor
from modelbuild_rules.shared.schedules.entries import Decisions
from modelbuild_rules.tvm_tune.duels import Duel, Duels
from modelbuild_rules.tvm_tune.isolation import Failure
from modelbuild_rules.tvm_tune.progress import Progress
from modelbuild_rules.tvm_tune.surrogate import Gap

if TYPE_CHECKING:
    from modelbuild_rules.tvm_tune.in_place import Choices, ModelInPlace

#: Where memory happens to lie moves a whole race by a few percent, so a duel has several.
_RACES_TO_LEAD, _RACES_TO_RECORD = 2, 3
#: A leader is this much faster than the one before it, and a record than the rule.
_LEAD, _MARGIN = 0.005, 0.01
#: Before the finals, only a gain that they are unlikely to overturn makes a record.
_EARLY_MARGIN = 0.1
#: The share of a trial's gap that may be an accident: a large one says little of the schedules like it.
_ACCIDENT = 0.25
#: A challenger may be expected to fall short by this many standard deviations, and a finalist by this many.
_BOLDNESS, _FINAL_BOLDNESS = 1.0, 2.0
_BATCHES_IN_A_TURN, _LAST_CHALLENGES = 3, 3
#: Records are set after the first turn, whenever the turns have grown this many times, and at the end.
_RECORDING_GROWTH = 4
_LARGEST_BATCH = 8
#: The finals get this share of the time, unless that is less than this.
_FINALS_SHARE, _LEAST_FINALS_SECONDS = 0.45, 20
#: They have stages of about this long, in which a leader meets the rule and this many others.
_STAGE_SECONDS, _MOST_STAGES, _FINALISTS = 40, 6, 3
#: However many races a stage has, the next may differ by about this much.
_BETWEEN_STAGES = 0.007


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
        self._kernels, self._verify = kernels, verify
        self._began, self._clock, self._exhausted = began, began, set[str]()
        self._rules = {i: progress.space.rule.decisions for i, progress in kernels.items()}
        self._records = self._rules | dict(records)
        self._duels = Duels(model, self._rules, records)
        self._leaders = self._duels.leaders
        #: Each leader's time over the rule's.
        self._ratios = {i: progress.ratio for i, progress in kernels.items()}

    def run(self) -> list[str]:
        """Gives the kernels whose records won the finals."""
        seconds = _FINALS_SHARE * sum(progress.seconds_left for progress in self._kernels.values())
        if seconds >= _LEAST_FINALS_SECONDS:
            for progress in self._kernels.values():
                progress.reserved = _FINALS_SHARE * progress.seconds_left
            self._try_schedules(_EARLY_MARGIN)
            # The trials or the schedules may have run out early.
            searched = time.monotonic() - self._began
            return self._hold_finals(min(seconds, searched * _FINALS_SHARE / (1 - _FINALS_SHARE)))
        self._try_schedules(_MARGIN)
        for _ in range(_LAST_CHALLENGES):
            self._challenge(self._challengers(0))
        self._record(_MARGIN)
        self._save({})
        return []

    def _try_schedules(self, margin: float) -> None:
        """Measures batches of variants until each kernel has reached its limit, or has no schedule left."""
        recording_turn = 1
        for turn in count(1):
            batches = 0
            for batch in islice(iter(self._propose, []), _BATCHES_IN_A_TURN):
                self._screen(batch)
                batches += 1
            if batches < _BATCHES_IN_A_TURN:
                return
            self._challenge(self._challengers(_BOLDNESS))
            if turn == recording_turn:
                self._record(margin)
                recording_turn *= _RECORDING_GROWTH
            self._save({i: p.left for i, p in self._kernels.items() if i not in self._exhausted})

    def _hold_finals(self, seconds: float) -> list[str]:
        stages, start = min(max(2, int(seconds // _STAGE_SECONDS)), _MOST_STAGES), time.monotonic()
        shares = {i: progress.reserved for i, progress in self._kernels.items()}
        for stage in range(1, stages):
            self._save(shares)
            print(f"finals, stage {stage} of {stages}", flush=True)
            self._challenge(self._finalists(), start + seconds * stage / stages)
        print("finals, last stage", flush=True)
        winners = self._record(_MARGIN, start + seconds)
        self._save(shares)
        return winners

    def _propose(self) -> list[dict[str, Decisions]]:
        """The kernels with the most trials to go have the first pick of the places in each variant."""
        left = {i: progress.left for i, progress in self._kernels.items() if i not in self._exhausted}
        places: list[set[str]] = [set() for _ in range(min(processor.cores(), _LARGEST_BATCH))]
        for place in places:
            for i in sorted(left, key=lambda i: -left[i]):
                if left[i] and self._duels.fits(i, place):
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

    def _screen(self, batch: Sequence["Choices"]) -> None:
        results = self._duels.screen(batch)
        each = self._elapsed() / sum(map(len, batch))
        for tried, gaps in zip(batch, results, strict=True):
            for i, decisions in tried.items():
                progress = self._kernels[i]
                if isinstance(gaps, Failure):
                    progress.space.observe(decisions, None)
                    progress.count(decisions, gaps, each)
                else:
                    self._note(i, decisions, self._leaders[i], gaps[i].doubted(_ACCIDENT * gaps[i].mean))
                    progress.count(decisions, gaps[i].ratio * self._ratios[i], each)

    def _challengers(self, boldness: float) -> list[tuple[str, Decisions]]:
        return [
            (i, decisions)
            for i, progress in self._kernels.items()
            for decisions, hope in progress.space.challengers(self._leaders[i], boldness)[:1]
            if hope < -_LEAD
        ]

    def _finalists(self) -> list[tuple[str, Decisions]]:
        found = []
        for i, progress in self._kernels.items():
            rule, leader = self._rules[i], self._leaders[i]
            others = [each for each, _ in progress.space.challengers(leader, _FINAL_BOLDNESS) if each != rule]
            found += [(i, each) for each in [rule, *others[:_FINALISTS]] if each != leader]
        return found

    def _challenge(self, challengers: Iterable[tuple[str, Decisions]], until: float = 0) -> None:
        """Races promising schedules afresh, since the fastest of several is often the luckiest."""
        best: dict[str, tuple[float, Duel]] = {}
        for duel in self._duel(challengers, _RACES_TO_LEAD, until):
            expected = self._kernels[duel.kernel].space.expected(duel.rival, self._leaders[duel.kernel])
            if duel.gap.mean > 0 and expected < best.get(duel.kernel, (-_LEAD,))[0]:
                best[duel.kernel] = expected, duel
        for _, (i, winner, gap) in best.values():
            self._ratios[i] = 1 if winner == self._rules[i] else self._ratios[i] / gap.ratio
        self._duels.lead({i: duel.rival for i, (_, duel) in best.items()})

    def _record(self, margin: float, until: float = 0) -> list[str]:
        """Of the leaders that beat the rule and the record, and give the rule's results.

        Gives the kernels whose leaders did so. A duel that lasts `until` a time also tries the old records.
        """
        new = [i for i in self._kernels if self._leaders[i] != self._records[i]]
        raced = [i for i in (self._kernels if until else new) if self._leaders[i] != self._rules[i]]
        held = {i: self._records[i] for i in raced if i in new and self._records[i] != self._rules[i]}
        duels = self._duel([*((i, self._rules[i]) for i in raced), *held.items()], _RACES_TO_RECORD, until)
        ratios = {i: gap.ratio for i, rival, gap in duels if rival == self._rules[i]}
        self._ratios |= ratios
        beaten = [i for i, rival, gap in duels if rival == held.get(i) and gap.mean < 0]
        quick = [i for i in ratios if ratios[i] < 1 - margin and (i not in held or i in beaten)]
        winners = {i: self._leaders[i] for i in quick if i in new}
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
        self._duels.lead({i: self._records[i] for i in wrong})
        return [i for i in quick if i not in wrong]

    def _duel(self, rivals: Iterable[tuple[str, Decisions]], races: int, until: float) -> list[Duel]:
        duels = self._duels.against(rivals, races, until)
        for i, rival, gap in duels:
            self._note(i, self._leaders[i], rival, gap.doubted(_BETWEEN_STAGES * bool(until)))
        return duels

    def _note(self, kernel: str, decisions: Decisions, against: Decisions, gap: Gap) -> None:
        for i in kernel, *self._twins(kernel):
            self._kernels[i].space.compare(decisions, against, gap, borrowed=i != kernel)

    def _save(self, shares: Mapping[str, float]) -> None:
        """Duels count against the kernels by these shares, or the search would outlast the whole budget."""
        seconds, shares = self._elapsed(), shares if any(shares.values()) else dict.fromkeys(self._kernels, 1)
        for i, progress in self._kernels.items():
            progress.spend(seconds * shares.get(i, 0) / sum(shares.values()))
            progress.save()

    def _elapsed(self) -> float:
        before, self._clock = self._clock, time.monotonic()
        return self._clock - before
