"""A kernel's schedules, and a model of their speed that picks the next ones to measure."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from modelbuild_rules.shared.schedules.entries import Decisions

#: `choose(name, options, default)`. Later questions depend on earlier answers.
Choose = Callable[[str, tuple[int, ...], int], int]
Decide = Callable[[Choose], Decisions]

# The model is a Gaussian process over the logarithm of a schedule's time over the rule's.
_SPREAD = 0.15
_NOISE = 0.03
#: How many decisions apart two schedules are before one's time says little about the other's.
_REACH = 3.0
#: The rule is good, so each departure from it is expected to cost this much.
_DEPARTURE = 0.03
#: How much worse than this a schedule is teaches nothing more about its neighbours.
_HOPELESS = 0.4
#: The model is fitted to this many trials, the best, and weighs this many candidates, the newest.
_MOST_FITTED, _MOST_WEIGHED = 200, 1000

_Key = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Point:
    """One schedule."""

    decisions: Decisions
    #: The answers that are not the rule's.
    departures: Decisions
    options: dict[str, tuple[int, ...]]

    @classmethod
    def near(cls, decide: Decide, wanted: Decisions) -> "Point":
        """The schedule with each wanted answer that is on offer, and the rule's for the rest."""
        departures, offered = {}, {}

        def choose(name: str, options: tuple[int, ...], default: int) -> int:
            offered[name] = options
            if name in wanted and wanted[name] in options and wanted[name] != default:
                departures[name] = wanted[name]
            return departures.get(name, default)

        return cls(decide(choose), departures, offered)

    @property
    def key(self) -> _Key:
        return tuple(sorted(self.decisions.items()))

    @property
    def alternatives(self) -> int:
        """About how many other schedules there are."""
        return math.prod(map(len, self.options.values())) - 1

    def neighbours(self, decide: Decide) -> Iterator["Point"]:
        for name, options in self.options.items():
            for option in options:
                if option != self.decisions[name]:
                    yield Point.near(decide, {**self.departures, name: option})


class Space:
    """The candidates are the neighbours of the best schedules so far, so no space is too large."""

    def __init__(self, decide: Decide) -> None:
        self._decide = decide
        self.rule = Point.near(decide, {})
        self._points = {self.rule.key: self.rule}
        self._seen = {self.rule.key: 0.0}
        self._explored: set[_Key] = set()

    def observe(self, decisions: Decisions, ratio: float | None) -> None:
        """`ratio` is the time over the rule's, or None for a schedule that failed."""
        point = Point.near(self._decide, decisions)
        if point.decisions == decisions and point.departures:
            self._points[point.key] = point
            self._seen[point.key] = _HOPELESS if ratio is None else min(math.log(ratio), _HOPELESS)

    def propose(self, count: int) -> list[Decisions]:
        """Unmeasured schedules that could well be the fastest; fewer than `count` once they run out."""
        ranked = sorted(self._seen, key=self._seen.__getitem__)
        for rank, key in enumerate(key for key in ranked if key not in self._explored):
            if rank >= count and len(self._points) - len(self._seen) >= count:
                break
            self._explored.add(key)
            self._points |= {point.key: point for point in self._points[key].neighbours(self._decide)}
        fitted = ranked[:_MOST_FITTED]
        candidates = [key for key in self._points if key not in self._seen][-_MOST_WEIGHED:]
        points = [self._points[key] for key in fitted + candidates]
        known = {index: self._seen[key] for index, key in enumerate(fitted)}
        for _ in range(min(count, len(candidates))):
            mean, deviation = _predict(points, known)
            hope = mean - deviation
            hope[list(known)] = np.inf
            # Taking the prediction as measured steers the rest of the batch elsewhere.
            known[int(hope.argmin())] = mean[hope.argmin()]
        return [points[index].decisions for index in list(known)[len(fitted) :]]


def _predict(points: list[Point], known: dict[int, float]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation at every point, given the values at some."""
    rows = list(known)
    distance = np.zeros((len(rows), len(points)))
    for name in sorted({name for point in points for name in point.decisions}):
        # Any change to a decision is half a step, and doubling or halving it is a whole one.
        place = np.log2([1 + abs(point.decisions.get(name, 0)) for point in points])
        gap = np.abs(place[rows, None] - place)
        distance += ((gap > 0) + np.minimum(gap, 1)) / 2
    across = _SPREAD**2 * np.exp(-distance / _REACH)
    weights = np.linalg.solve(across[:, rows] + _NOISE**2 * np.eye(len(rows)), across)
    expected = _DEPARTURE * np.array([len(point.departures) for point in points])
    mean = expected + (np.array(list(known.values())) - expected[rows]) @ weights
    return mean, np.sqrt(np.maximum(_SPREAD**2 - (across * weights).sum(0), 0))
