"""What races between pairs of schedules say of any other pair: a Gaussian process over log time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from modelbuild_compiler.schedule.records import ALGORITHMS
from modelbuild_rules.shared.schedules.entries import Decisions

SPREAD = 0.15
#: How many decisions apart two schedules are before one's time says little about the other's.
_REACH = 8.0
#: Any two algorithms count as this many decisions apart, whatever their numbers.
_TO_AN_ALGORITHM = 3.0
#: Where memory happens to lie moves a whole race by about this much, however many rounds it has.
_BETWEEN_RACES = 0.015
#: Of a race whose rounds are not known.
_USUAL_NOISE = 0.03
#: The standard error of a median, over the median deviation and the root of the count.
_MEDIAN_ERROR = 1.86


class Gap(NamedTuple):
    """The logarithm of one schedule's time over another's, as far as it is known."""

    mean: float
    variance: float = _USUAL_NOISE**2

    @classmethod
    def of(cls, rounds: np.ndarray, scale: float = 1) -> "Gap":
        """From one race, of layers that take `scale` units of time. A busy machine's counts for less."""
        middle = float(np.median(rounds))
        scatter = _MEDIAN_ERROR * float(np.median(np.abs(rounds - middle)))
        return cls(middle, (scale * _BETWEEN_RACES) ** 2 + scatter**2 / len(rounds))

    @property
    def ratio(self) -> float:
        return float(np.exp(self.mean))

    def doubted(self, deviation: float) -> "Gap":
        return Gap(self.mean, self.variance + deviation**2)

    def joined(self, other: "Gap") -> "Gap":
        variance = 1 / (1 / self.variance + 1 / other.variance)
        return Gap((self.mean / self.variance + other.mean / other.variance) * variance, variance)


def predict(
    schedules: Sequence[Decisions], expected: np.ndarray, gaps: Mapping[tuple[int, int], Gap], against: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of each schedule's gap to one, given a guess at each one's log time.

    `gaps` and `against` name schedules by their places.
    """
    rows, places = np.unique([against, *(n for pair in gaps for n in pair)], return_inverse=True)
    alike = _covariance(schedules, rows)
    mean, variance = expected - expected[against], 2 * (SPREAD**2 - alike[places[0]])
    if gaps:
        (first, second), (seen, noise) = np.array(list(gaps)).T, np.array(list(gaps.values())).T
        across = alike[places[1::2]] - alike[places[2::2]]
        among = across[:, first] - across[:, second] + np.diag(noise)
        across = across - across[:, [against]]
        weights = np.linalg.solve(among, across)
        mean = mean + (seen - expected[first] + expected[second]) @ weights
        variance = variance - (across * weights).sum(0)
    return mean, np.sqrt(np.maximum(variance, 0))


def _covariance(schedules: Sequence[Decisions], rows: np.ndarray) -> np.ndarray:
    distance = np.zeros((len(rows), len(schedules)))
    for name in sorted({name for decisions in schedules for name in decisions}):
        # Any change to a decision is half a step, and doubling or halving it is a whole one.
        place = np.log2([1 + abs(decisions.get(name, 0)) for decisions in schedules])
        gap = np.abs(place[rows, None] - place)
        distance += (
            _TO_AN_ALGORITHM * (gap > 0) if name in ALGORITHMS else ((gap > 0) + np.minimum(gap, 1)) / 2
        )
    return np.asarray(SPREAD**2 * np.exp(-distance / _REACH))
