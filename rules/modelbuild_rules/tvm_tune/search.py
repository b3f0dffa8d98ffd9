"""The search of one kernel alone, where it cannot be timed in its model: on a board or a GPU."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from modelbuild.runtime.api import processor
from modelbuild_rules.shared.schedules.entries import Decisions
from modelbuild_rules.tvm_tune.isolation import Failure
from modelbuild_rules.tvm_tune.progress import Progress
from modelbuild_rules.tvm_tune.space import Point
from modelbuild_rules.tvm_tune.stopwatch import Run, Stopwatch, Workload, required

if TYPE_CHECKING:
    from modelbuild_compiler.tunable import TunableKernel

SCREENING_ROUNDS = 4
_CONFIRMING_ROUNDS = 16
#: A record is this much faster than the rule, and half as much faster than the record that it replaces.
_MARGIN = 0.03
_LARGEST_BATCH = 8


class KernelSearch:
    def __init__(self, progress: Progress, footprint: int, stopwatch: Stopwatch) -> None:
        self._progress, self._kernel, self._stopwatch = progress, progress.kernel, stopwatch
        self._clock, entry = time.monotonic(), progress.entry
        self._workload = Workload(*self._kernel.sample(0), footprint)
        known = [progress.space.rule.decisions, *([entry.record.decisions] if entry.record else [])]
        self._decisions: dict[Path, Decisions] = {}
        rule, *recorded = self._build(known)
        self._rule: Path = required(rule, entry.name)
        self._best: Path = required(recorded[0], entry.name) if recorded else self._rule

    def run(self) -> None:
        """Measures batches of schedules until the limit is reached, or none is left."""
        progress = self._progress
        while batch := progress.space.propose(min(processor.cores(), _LARGEST_BATCH, progress.left)):
            built = self._build(batch)
            ratios = self._measure([library for library in built if isinstance(library, Path)])
            elapsed, self._clock = time.monotonic() - self._clock, time.monotonic()
            for decisions, each in zip(batch, built, strict=True):
                result = each if isinstance(each, Failure) else ratios[each]
                progress.space.observe(decisions, None if isinstance(result, Failure) else result)
                progress.count(decisions, result, elapsed / len(batch))
            progress.save()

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
            if timed[leader] < self._progress.ratio * (1 - _MARGIN / 2):
                ratios[leader] = self._confirm(leader)
        return ratios

    def _screen(self, libraries: list[Path]) -> list[float | Failure]:
        runs = self._stopwatch.race([self._rule, *libraries], self._workload, SCREENING_ROUNDS)
        if not isinstance(runs, Failure):
            return [_judged(run, runs[0]) for run in runs[1:]]
        if len(libraries) > 1:
            return [self._screen([library])[0] for library in libraries]
        # The schedule is to blame only if the rule still runs.
        required(self._stopwatch.race([self._rule], self._workload, 1), self._progress.entry.name)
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
            self._progress.promote(self._decisions[library], ratio)
            self._best, ratio = library, self._progress.ratio
        return ratio


def give_the_rules_results(
    tried: Sequence[tuple["TunableKernel", Decisions]], stopwatch: Stopwatch
) -> list[bool]:
    """For each kernel alone, on seeded values, which would show an error that a model's next layers hide."""
    compilers = [
        partial(kernel.compile, each)
        for kernel, decisions in tried
        for each in (Point.near(kernel.decide, {}).decisions, decisions)
    ]
    size = processor.cores()
    built = [
        path for n in range(0, len(compilers), size) for path in stopwatch.build(compilers[n : n + size])
    ]
    verdicts = []
    for (kernel, _), rule, other in zip(tried, built[::2], built[1::2], strict=True):
        runs = None
        if isinstance(rule, Path) and isinstance(other, Path):
            runs = stopwatch.race([rule, other], Workload(*kernel.sample(0)), 1)
        verdicts.append(isinstance(runs, list) and not isinstance(_judged(runs[1], runs[0]), Failure))
    return verdicts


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
