"""Races variants of a model against its leaders, the best schedules so far.

A variant tries a schedule for each of several kernels. No two of them are neighbours, so each can be charged
with what it does to the next: that one may now find its data in another core's cache.
"""

import time
from collections.abc import Collection, Iterable, Sequence
from itertools import count, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from modelbuild.runtime.api import processor
from modelbuild_rules.shared.schedules.entries import Decisions
from modelbuild_rules.tvm_tune.effect import effect
from modelbuild_rules.tvm_tune.isolation import Failure
from modelbuild_rules.tvm_tune.stopwatch import required
from modelbuild_rules.tvm_tune.surrogate import Gap

if TYPE_CHECKING:
    from modelbuild_rules.tvm_tune.in_place import Choices, ModelInPlace, Variant

SCREENING_ROUNDS = 8
#: More races tell more than longer ones, where there is time for them.
_DUELLING_ROUNDS, _ROUNDS_OF_MANY = 6, 3
#: Each variant in a race holds its own copy of the weights.
_FEWEST_AT_ONCE = 4


class Duel(NamedTuple):
    kernel: str
    rival: Decisions
    #: Of the leader, over its rival.
    gap: Gap


class Duels:
    def __init__(self, model: "ModelInPlace", rules: "Choices", records: "Choices") -> None:
        self._model = model
        self._neighbours = {pair for a, b in pairwise(model.layers) for pair in ((a, b), (b, a))}
        self.leaders, self._best = {**rules, **records}, model.keep(records)

    def fits(self, kernel: str, variant: Collection[str]) -> bool:
        return not any(other == kernel or (kernel, other) in self._neighbours for other in variant)

    def lead(self, leaders: "Choices") -> None:
        if leaders:
            self.leaders |= leaders
            self._best = self._model.keep(self.leaders)

    def screen(self, batch: Sequence["Choices"]) -> list[dict[str, Gap] | Failure]:
        """For each variant, its schedules' gaps to the leaders in one race."""
        return [
            races
            if isinstance(races, Failure)
            else {i: effect(self._model.layers, races, i, tried) for i in tried}
            for tried, races in zip(batch, self._measure(batch, SCREENING_ROUNDS, 1), strict=True)
        ]

    def against(self, rivals: Iterable[tuple[str, Decisions]], races: int, until: float = 0) -> list[Duel]:
        """At least so many races, and more `until` then. Rivals whose variant fails are left out."""
        batch: list[dict[str, Decisions]] = []
        for i, decisions in rivals:
            if (variant := next((each for each in batch if self.fits(i, each)), None)) is None:
                batch.append(variant := {})
            variant[i] = decisions
        results = self._measure(batch, _ROUNDS_OF_MANY if until else _DUELLING_ROUNDS, races, until)
        return [
            Duel(i, tried[i], effect(self._model.layers, [seconds[::-1] for seconds in timed], i, tried))
            for tried, timed in zip(batch, results, strict=True)
            if not isinstance(timed, Failure)
            for i in tried
        ]

    def _measure(
        self, batch: Sequence["Choices"], rounds: int, races: int, until: float = 0
    ) -> list[list[np.ndarray] | Failure]:
        """For each variant, what `_race` gives in each race, or its failure."""
        size = max(_FEWEST_AT_ONCE, processor.cores())
        groups = [range(len(batch))[start : start + size] for start in range(0, len(batch), size)]
        built = [
            v for group in groups for v in self._model.build([{**self.leaders, **batch[n]} for n in group])
        ]
        failures = {n: variant for n, variant in enumerate(built) if isinstance(variant, Failure)}
        runnable = {n: variant for n, variant in enumerate(built) if not isinstance(variant, Failure)}
        timed: list[list[np.ndarray]] = [[] for _ in batch]
        for done in count():
            if len(failures) == len(batch) or (done >= races and time.monotonic() >= until):
                break
            for group in ([n for n in group if n not in failures] for group in groups):
                for n, seconds in zip(group, self._race([runnable[n] for n in group], rounds), strict=True):
                    if isinstance(seconds, Failure):
                        failures[n] = seconds
                    else:
                        timed[n].append(seconds)
        return [failures.get(n, own) for n, own in enumerate(timed)]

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
