"""How far the search of one kernel has come: what it has spent, learnt and found."""

import math
from functools import partial
from typing import TYPE_CHECKING

from modelbuild_rules.shared.schedules.entries import Decisions, Effort, Entry, Hardware, Record, rounded
from modelbuild_rules.tvm_tune.budget import covers
from modelbuild_rules.tvm_tune.isolation import Failure
from modelbuild_rules.tvm_tune.space import Space
from modelbuild_rules.tvm_tune.store import Store, Trial

if TYPE_CHECKING:
    from modelbuild_compiler.tunable import TunableKernel

#: Enough to show in a ratio's four digits.
_OUTRANKS = 0.999


class Progress:
    def __init__(
        self,
        kernel: "TunableKernel",
        entry: Entry,
        limit: Effort,
        store: Store,
        hardware: Hardware,
        space: Space | None = None,
    ) -> None:
        self.kernel, self.entry, self._limit = kernel, entry, limit
        #: The trials of this run.
        self.measured = 0
        #: Seconds of the limit that are not for trials.
        self.reserved = 0.0
        self._store = partial(store.add, hardware)
        self._unsaved: list[tuple[Effort, Decisions, float | None]] = []
        self._reached = self.ratio
        self.space = space or Space(kernel.decide)
        for trial in store.trials(hardware, entry.identity):
            self.space.observe(trial.decisions, trial.ratio)
        if entry.record:
            self.space.observe(entry.record.decisions, entry.record.ratio)

    @property
    def ratio(self) -> float:
        """The record's time over the rule's."""
        return self.entry.record.ratio if self.entry.record else 1.0

    @property
    def seconds_left(self) -> float:
        """0 if its limit is not of time."""
        return max(0, self._limit.seconds - self.entry.spent.seconds)

    @property
    def left(self) -> int:
        """About how many trials its limit still allows."""
        spent, limit = self.entry.spent, self._limit
        if covers(spent, limit):
            return 0
        each = max(spent.seconds / spent.trials if spent.trials else self.entry.trial_seconds, 0.001)
        by_time = [math.ceil(max(0, self.seconds_left - self.reserved) / each)] * bool(limit.seconds)
        return min(by_time + [limit.trials - spent.trials] * bool(limit.trials))

    def count(self, decisions: Decisions, result: float | Failure, seconds: float) -> None:
        """Keeps a trial, given its time over the rule's and how long it took."""
        ratio = None if isinstance(result, Failure) else rounded(result)
        self.spend(seconds, trials=1)
        self._unsaved.append((self.entry.spent, decisions, ratio))
        self.measured += 1
        outcome = result.reason if isinstance(result, Failure) else f"{ratio} of the rule's time"
        print(f"{self.entry.name}, trial {self.entry.spent.trials}: {decisions}: {outcome}", flush=True)

    def spend(self, seconds: float, trials: int = 0) -> None:
        before = self.entry.spent
        spent = Effort(trials=before.trials + trials, seconds=round(before.seconds + seconds, 3))
        self.entry = self.entry.but(spent=spent)

    def promote(self, decisions: Decisions, over_rule: float) -> None:
        """The store keeps the lowest ratio, so a new record gets one however the rule timed today."""
        ratio = rounded(min(over_rule, self.ratio * _OUTRANKS))
        self.entry = self.entry.but(
            record=Record(decisions=decisions, code=self.kernel.code(decisions), ratio=ratio)
        )

    def save(self) -> None:
        tried, record = [decisions for _, decisions, _ in self._unsaved], self.entry.record
        for spent, decisions, ratio in self._unsaved:
            if record and (record.decisions == decisions or record.decisions not in tried):
                self._reached = self.ratio
            trial = Trial(number=spent.trials, decisions=decisions, ratio=ratio, best=self._reached)
            self._store(self.entry, trial)
        self._unsaved.clear()
        self._store(self.entry)
