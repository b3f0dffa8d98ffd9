"""A kernel's schedules, what races have said of them, and which to race next."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from modelbuild_compiler.schedule.records import ALGORITHMS
from modelbuild_rules.shared.schedules.entries import Decisions
from modelbuild_rules.tvm_tune.surrogate import SPREAD, Gap, predict

#: `choose(name, options, default)`. Later questions depend on earlier answers.
Choose = Callable[[str, tuple[int, ...], int], int]
Decide = Callable[[Choose], Decisions]

#: The rule is good, so each departure from it is expected to cost this much.
_DEPARTURE = 0.03
#: How far a departure's effect is expected to lie from that, for all kernels of one kind.
_BY_KIND = 0.04
#: How much worse than this a schedule is teaches nothing more about its neighbours.
_HOPELESS = 0.4
#: What is fused into two kernels of the same shapes, or follows them, moves a gap by about this much.
_BETWEEN_TWINS = 0.02
#: The model is fitted to this many pairs of schedules, and weighs this many candidates: the newest of both.
_MOST_FITTED, _MOST_WEIGHED = 300, 600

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
        return _key(self.decisions)

    @property
    def is_plain_algorithm(self) -> bool:
        """Whether it leaves the rule only in its algorithm."""
        return self.departures.keys() <= set(ALGORITHMS)

    def neighbours(self, decide: Decide) -> Iterator["Point"]:
        for name, options in self.options.items():
            for option in options:
                if option != self.decisions[name]:
                    yield Point.near(decide, {**self.departures, name: option})


def alternatives(decide: Decide) -> int:
    """About how many schedules there are beside the rule's. Each algorithm has questions of its own."""
    rule = Point.near(decide, {})
    answers = [{name: n} for name in ALGORITHMS for n in rule.options.get(name, ())]
    points = {point.key: point for point in (rule, *(Point.near(decide, each) for each in answers))}
    sizes = ([len(own) for name, own in p.options.items() if name not in ALGORITHMS] for p in points.values())
    return sum(map(math.prod, sizes)) - 1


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

    def note(self, space: "Space", point: Point, other: Point, gap: float) -> None:
        own, others = _terms(space.name, point), _terms(space.name, other)
        row = {t: n for t, n in own.items() if t not in others} | {
            t: -n for t, n in others.items() if t not in own
        }
        self._seen[space, point.key, other.key] = (
            row,
            gap - _DEPARTURE * (len(point.departures) - len(other.departures)),
        )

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
        weights = np.linalg.solve(known @ known.T + SPREAD**2 * np.eye(len(seen)), [gap for _, gap in seen])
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
        self._gaps: dict[tuple[_Key, _Key], Gap] = {}
        self._raced, self._failed, self._explored = {self.rule.key: None}, set[_Key](), set[_Key]()

    def observe(self, decisions: Decisions, ratio: float | None) -> None:
        """`ratio` is the time over the rule's, or None for a schedule that failed."""
        if ratio is None:
            self._failed.add(_key(decisions))
        gap = Gap(_HOPELESS, _HOPELESS**2) if ratio is None else Gap(math.log(ratio))
        self.compare(decisions, self.rule.decisions, gap)

    def compare(self, decisions: Decisions, against: Decisions, gap: Gap, borrowed: bool = False) -> None:
        """Notes one race of two schedules. One that is `borrowed` was of a kernel of the same shapes."""
        point, other = self._point(decisions), self._point(against)
        if not (point and other) or point is other:
            return
        pair = point.key, other.key
        gap = Gap(min(gap.mean, _HOPELESS), gap.variance).doubted(_BETWEEN_TWINS * borrowed)
        self._gaps[pair] = gap.joined(self._gaps.pop(pair)) if pair in self._gaps else gap
        self._raced |= dict.fromkeys(pair)
        if not borrowed:
            self._experience.note(self, point, other, self._gaps[pair].mean)

    def expected(self, decisions: Decisions, against: Decisions) -> float:
        """The gap between two raced schedules, going by all the races."""
        return float(self._predict([_key(decisions)], against)[0][0])

    def challengers(self, leader: Decisions, boldness: float) -> list[tuple[Decisions, float]]:
        """The other raced schedules by their hope of beating the leader, with the gap that is hoped for.

        That is `boldness` standard deviations better than expected.
        """
        keys = [key for key in self._raced if key not in self._failed and key != _key(leader)]
        mean, deviation = self._predict(keys, leader)
        hopes = zip((self._points[key].decisions for key in keys), mean - boldness * deviation, strict=True)
        return sorted(hopes, key=lambda pair: pair[1])

    def propose(
        self, count: int, taken: Collection[Decisions] = (), leader: Decisions | None = None
    ) -> list[Decisions]:
        """Unraced schedules that could well beat the leader; fewer than `count` once they run out.

        Other algorithms come first, since one's time says little of the next. Those that are `taken` are
        about to be raced anyway.
        """
        leader, raced = leader or self.rule.decisions, list(self._raced)
        ranked = [raced[n] for n in np.argsort(self._predict(raced, leader)[0], kind="stable")]
        for rank, key in enumerate(ranked):
            if rank > count and len(self._points) - len(raced) >= count:
                break
            if key not in self._explored:
                self._explored.add(key)
                self._points = {p.key: p for p in self._points[key].neighbours(self._decide)} | self._points
        candidates = [key for key in self._points if key not in self._raced][:_MOST_WEIGHED]
        candidates = [key for key in candidates if self._points[key].decisions not in taken] or candidates
        chosen: dict[tuple[_Key, _Key], Gap] = {}
        while candidates and len(chosen) < count:
            mean, deviation = self._predict(candidates, leader, chosen)
            is_later = [not self._points[key].is_plain_algorithm for key in candidates]
            best = int(np.lexsort((mean - deviation, is_later))[0])
            # Taking the prediction as measured steers the rest of the batch elsewhere.
            chosen[candidates.pop(best), _key(leader)] = Gap(mean[best])
        return [self._points[key].decisions for key, _ in chosen]

    def _point(self, decisions: Decisions) -> Point | None:
        """None if they are no schedule of this kernel."""
        key = _key(decisions)
        if key not in self._points and (point := Point.near(self._decide, decisions)).key == key:
            self._points[key] = point
        return self._points.get(key)

    def _predict(
        self, keys: Sequence[_Key], against: Decisions, supposed: Mapping[tuple[_Key, _Key], Gap] = {}
    ) -> tuple[np.ndarray, np.ndarray]:
        gaps = dict(list(self._gaps.items())[-_MOST_FITTED:]) | dict(supposed)
        places = {key: n for n, key in enumerate(dict.fromkeys([*keys, _key(against), *chain(*gaps)]))}
        points = [self._points[key] for key in places]
        mean, deviation = predict(
            [point.decisions for point in points],
            self._experience.expected(self.name, points),
            {(places[first], places[second]): gap for (first, second), gap in gaps.items()},
            places[_key(against)],
        )
        return mean[: len(keys)], deviation[: len(keys)]


def _key(decisions: Decisions) -> _Key:
    return tuple(sorted(decisions.items()))
