"""The search of one kernel. It starts from the rule's schedule and saves each trial as it is measured."""

import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from modelbuild.runtime.api import processor
from modelbuild_rules.shared.schedules.entries import Decisions, Effort, Entry, Hardware, Record, rounded
from modelbuild_rules.tvm_tune.budget import covers
from modelbuild_rules.tvm_tune.isolation import Failure
from modelbuild_rules.tvm_tune.space import Space
from modelbuild_rules.tvm_tune.stopwatch import Run, Stopwatch, Workload, required
from modelbuild_rules.tvm_tune.store import Store, Trial

if TYPE_CHECKING:
    from modelbuild_compiler.tunable import TunableKernel

SCREENING_ROUNDS = 4
_CONFIRMING_ROUNDS = 16
#: A record is this much faster than the rule, and half as much faster than the record that it replaces.
_MARGIN = 0.03
_LARGEST_BATCH = 8


class KernelSearch:
    def __init__(
        self,
        kernel: "TunableKernel",
        entry: Entry,
        limit: Effort,
        footprint: int,
        stopwatch: Stopwatch,
        store: Store,
        hardware: Hardware,
    ) -> None:
        self.entry = entry
        #: The trials of this run.
        self.measured = 0
        self._kernel, self._limit, self._stopwatch = kernel, limit, stopwatch
        self._save = partial(store.add, hardware)
        self._clock = time.monotonic()
        self._reached = self._ratio
        self._workload = Workload(*kernel.sample(0), footprint)
        self._space = Space(kernel.decide)
        if entry.record:
            self._space.observe(entry.record.decisions, entry.record.ratio)
        for trial in store.trials(hardware, entry.identity):
            self._space.observe(trial.decisions, trial.ratio)

        known = [self._space.rule.decisions, *([entry.record.decisions] if entry.record else [])]
        self._decisions: dict[Path, Decisions] = {}
        rule, *recorded = self._build(known)
        self._rule: Path = required(rule, entry.name)
        self._best: Path = required(recorded[0], entry.name) if recorded else self._rule

    def run(self) -> None:
        """Measures batches of schedules until the limit is reached, or none is left."""
        while batch := self._propose():
            built = self._build(batch)
            ratios = self._measure([library for library in built if isinstance(library, Path)])
            self._learn(batch, [each if isinstance(each, Failure) else ratios[each] for each in built])

    def _propose(self) -> list[Decisions]:
        spent = self.entry.spent
        if covers(spent, self._limit):
            return []
        size = min(processor.cores(), _LARGEST_BATCH)
        return self._space.propose(
            min(size, self._limit.trials - spent.trials) if self._limit.trials else size
        )

    def _build(self, batch: list[Decisions]) -> list[Path | Failure]:
        built = self._stopwatch.build([partial(self._kernel.compile, decisions) for decisions in batch])
        self._decisions |= {path: d for path, d in zip(built, batch, strict=True) if isinstance(path, Path)}
        return built

    def _measure(self, libraries: list[Path]) -> dict[Path, float | Failure]:
        """Screens the libraries beside the rule's. The best gets a longer race if it may be a record."""
        if not libraries:
            return {}
        ratios = dict(zip(libraries, self._screen(libraries), strict=True))
        timed = {path: ratio for path, ratio in ratios.items() if not isinstance(ratio, Failure)}
        if timed:
            leader = min(timed, key=timed.__getitem__)
            if timed[leader] < self._ratio * (1 - _MARGIN / 2):
                ratios[leader] = self._confirm(leader)
        return ratios

    def _learn(self, batch: list[Decisions], ratios: list[float | Failure]) -> None:
        elapsed, self._clock = time.monotonic() - self._clock, time.monotonic()
        for decisions, result in zip(batch, ratios, strict=True):
            ratio = None if isinstance(result, Failure) else rounded(result)
            before = self.entry.spent
            spent = Effort(trials=before.trials + 1, seconds=round(before.seconds + elapsed / len(batch), 3))
            self.entry = self.entry.but(spent=spent)
            if self.entry.record and self.entry.record.decisions == decisions:
                self._reached = self._ratio
            trial = Trial(number=spent.trials, decisions=decisions, ratio=ratio, best=self._reached)
            self._save(self.entry, trial)
            self._space.observe(decisions, ratio)
            self.measured += 1
            outcome = result.reason if isinstance(result, Failure) else f"{ratio} of the rule's time"
            print(f"trial {spent.trials}: {decisions}: {outcome}", flush=True)

    @property
    def _ratio(self) -> float:
        return self.entry.record.ratio if self.entry.record else 1.0

    def _screen(self, libraries: list[Path]) -> list[float | Failure]:
        runs = self._stopwatch.race([self._rule, *libraries], self._workload, SCREENING_ROUNDS)
        if not isinstance(runs, Failure):
            return [_judged(run, runs[0]) for run in runs[1:]]
        if len(libraries) > 1:
            return [self._screen([library])[0] for library in libraries]
        # The schedule is to blame only if the rule still runs.
        required(self._stopwatch.race([self._rule], self._workload, 1), self.entry.name)
        return [runs]

    def _confirm(self, library: Path) -> float | Failure:
        """Measures afresh, since the fastest of several screenings is often just the luckiest."""
        field = list(dict.fromkeys([self._rule, self._best, library]))
        runs = self._stopwatch.race(field, self._workload, _CONFIRMING_ROUNDS)
        if isinstance(runs, Failure):
            return runs
        rule, best, run = runs[0], runs[-2], runs[-1]
        ratio = _judged(run, rule)
        if not isinstance(ratio, Failure) and run.beats(rule, _MARGIN) and run.beats(best, _MARGIN / 2):
            decisions = self._decisions[library]
            # Stated through the record that it beat, it outranks that one however the rule timed today.
            ratio = rounded(self._ratio * run.over(best))
            record = Record(decisions=decisions, code=self._kernel.code(decisions), ratio=ratio)
            self.entry, self._best = self.entry.but(record=record), library
        return ratio


def _judged(run: Run, rule: Run) -> float | Failure:
    if all(agrees(found, expected) for found, expected in zip(run.outputs, rule.outputs, strict=True)):
        return run.over(rule)
    return Failure("its results differ from the rule's")


def agrees(found: np.ndarray, expected: np.ndarray) -> bool:
    """Equal but for the order of sums, which can also move a rounded integer by one."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind != "f":
        gaps = np.abs(found.astype(np.float64) - expected)
        return bool(gaps.max(initial=0) <= 1 and gaps.sum() <= 0.01 * gaps.size + 1)
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    tolerance = max(1e-4, 2 * float(np.finfo(expected.dtype).eps))
    return bool(np.allclose(found, expected, rtol=0, atol=tolerance * largest, equal_nan=True))
