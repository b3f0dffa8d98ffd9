"""A kernel's schedules, and a model of their speed that picks the next ones to measure."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from modelbuild_rules.shared.schedules.entries import Decisions

#: `choose(name, options, default)`. Later questions depend on earlier answers.
Choose = Callable[[str, tuple[int, ...], int], int]
Decide = Callable[[Choose], Decisions]

# The model is a Gaussian process over the logarithm of a schedule's time over the rule's.
_SPREAD = 0.15
_NOISE = 0.04
#: How many decisions apart two schedules are before one's time says little about the other's.
_REACH = 3.0
#: The rule is good, so each departure from it is expected to cost this much.
_DEPARTURE = 0.03
#: How far a departure's effect is expected to lie from that, for all kernels of one kind.
_BY_KIND = 0.04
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


def starting_from(decide: Decide, start: Decisions) -> Decide:
    """The same questions, of which this schedule is taken for the rule's."""
    moved = Point.near(decide, start).departures

    def ask(choose: Choose, name: str, options: tuple[int, ...], default: int) -> int:
        return choose(name, options, moved[name] if moved.get(name) in options else default)

    return lambda choose: decide(partial(ask, choose))


class Experience:
    """What departures from the rule did for the other kernels of a model. One that helped is tried first."""

    def __init__(self) -> None:
        self._seen: dict[object, tuple[dict[object, float], float]] = {}

    def note(self, space: "Space", point: Point, value: float) -> None:
        self._seen[space, point.key] = _terms(space.name, point), value - _DEPARTURE * len(point.departures)

    def expected(self, name: str, points: Sequence[Point]) -> np.ndarray:
        """For a kernel of this name, by ridge regression on the latest trials that share a term with it."""
        rows = [_terms(name, point) for point in points]
        usual = _DEPARTURE * np.array([len(point.departures) for point in points])
        own = {term for row in rows for term in row}
        seen = [(row, gap) for row, gap in self._seen.values() if not own.isdisjoint(row)][-_MOST_FITTED:]
        if not seen:
            return usual
        rows += [row for row, _ in seen]
        columns = {term: n for n, term in enumerate(dict.fromkeys(term for row in rows for term in row))}
        matrix = np.zeros((len(rows), len(columns)))
        for line, row in zip(matrix, rows, strict=True):
            line[[columns[term] for term in row]] = list(row.values())
        wanted, known = matrix[: len(points)], matrix[len(points) :]
        weights = np.linalg.solve(known @ known.T + _SPREAD**2 * np.eye(len(seen)), [gap for _, gap in seen])
        return usual + wanted @ (known.T @ weights)


def _terms(name: str, point: Point) -> dict[object, float]:
    """A name is a kernel's kind, and then its shapes."""
    kind, terms = name.partition(" ")[0], dict[object, float]()
    for answer in point.departures.items():
        terms |= {(kind, answer[0]): _BY_KIND, (kind, answer): _BY_KIND}
    return terms


class Space:
    """The candidates are the neighbours of the best schedules so far, so no space is too large."""

    def __init__(self, decide: Decide, name: str = "", experience: Experience | None = None) -> None:
        self._decide, self.name, self._experience = decide, name, experience or Experience()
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
            self._experience.note(self, point, self._seen[point.key])

    def borrow(self, decisions: Decisions, ratio: float) -> None:
        """Takes a trial of a kernel of the same shapes for its own, unless it has one."""
        point = Point.near(self._decide, decisions)
        if point.decisions == decisions and point.key not in self._seen:
            self._points[point.key], self._seen[point.key] = point, min(math.log(ratio), _HOPELESS)

    def most_promising(self, excluded: Collection[Decisions]) -> tuple[Decisions, float]:
        """The measured schedule that is likeliest to be fastest, going by its like too, and its ratio."""
        fitted = sorted(self._seen, key=self._seen.__getitem__)[:_MOST_FITTED]
        points = [self._points[key] for key in fitted]
        known = dict(enumerate(map(self._seen.__getitem__, fitted)))
        mean, _ = _predict(points, known, self._experience.expected(self.name, points))
        mean[[point.decisions in excluded for point in points]] = np.inf
        return points[mean.argmin()].decisions, math.exp(mean.min())

    def propose(self, count: int, taken: Collection[Decisions] = ()) -> list[Decisions]:
        """Unmeasured schedules that could well be the fastest; fewer than `count` once they run out.

        Those that are `taken` are about to be measured anyway.
        """
        ranked = sorted(self._seen, key=self._seen.__getitem__)
        for rank, key in enumerate(key for key in ranked if key not in self._explored):
            if rank >= count and len(self._points) - len(self._seen) >= count:
                break
            self._explored.add(key)
            self._points |= {point.key: point for point in self._points[key].neighbours(self._decide)}
        fitted = ranked[:_MOST_FITTED]
        candidates = [key for key in self._points if key not in self._seen][-_MOST_WEIGHED:]
        candidates = [key for key in candidates if self._points[key].decisions not in taken] or candidates
        points = [self._points[key] for key in fitted + candidates]
        known = {index: self._seen[key] for index, key in enumerate(fitted)}
        expected = self._experience.expected(self.name, points)
        for _ in range(min(count, len(candidates))):
            mean, deviation = _predict(points, known, expected)
            hope = mean - deviation
            hope[list(known)] = np.inf
            # Taking the prediction as measured steers the rest of the batch elsewhere.
            known[int(hope.argmin())] = mean[hope.argmin()]
        return [points[index].decisions for index in list(known)[len(fitted) :]]


def _predict(
    points: list[Point], known: dict[int, float], expected: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation at every point, given the values at some and a guess at all."""
    rows = list(known)
    distance = np.zeros((len(rows), len(points)))
    for name in sorted({name for point in points for name in point.decisions}):
        # Any change to a decision is half a step, and doubling or halving it is a whole one.
        place = np.log2([1 + abs(point.decisions.get(name, 0)) for point in points])
        gap = np.abs(place[rows, None] - place)
        distance += ((gap > 0) + np.minimum(gap, 1)) / 2
    across = _SPREAD**2 * np.exp(-distance / _REACH)
    weights = np.linalg.solve(across[:, rows] + _NOISE**2 * np.eye(len(rows)), across)
    mean = expected + (np.array(list(known.values())) - expected[rows]) @ weights
    return mean, np.sqrt(np.maximum(_SPREAD**2 - (across * weights).sum(0), 0))
