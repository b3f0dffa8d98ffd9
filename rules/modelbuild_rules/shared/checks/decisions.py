"""Judges what a user would decide from an output: the best class, and whether a score passes one half."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from modelbuild_rules.shared.checks.columns import Columns

# Near a tie either answer is right. A winner is clear when it leads by this many standard deviations.
_CLEAR_LEAD = 0.5
_CLEAR_SCORE, _THRESHOLD = 0.6, 0.5
_ENOUGH_DECISIONS = 16
# A class vanishes when it is lost in this share of at least so many samples, at these odds against chance.
_LOST_SHARE, _LEAST_SAMPLES, _ODDS = 0.75, 3, 100


@dataclass(frozen=True)
class Decisions:
    """The reference's clear decisions, as flat arrays: for which sample, for which class, and if it holds."""

    #: How a class is decided on, such as `column {} is the largest`.
    phrase: str
    samples: np.ndarray
    classes: np.ndarray
    kept: np.ndarray

    def changed(self, allowed: float) -> str | None:
        """Describes the decisions that change, if more than this fraction does."""
        lost = self.classes[~self.kept]
        if self.kept.size < _ENOUGH_DECISIONS or lost.size <= allowed * self.kept.size:
            return None
        values, counts = np.unique(lost, return_counts=True)
        return (
            f"{lost.size:,} of {self.kept.size:,} clear decisions change, most often that "
            f"{self.phrase.format(values[counts.argmax()])}"
        )

    def vanished(self) -> str | None:
        """Describes a class that all but disappears, however rare it is."""
        values, classes = np.unique(self.classes, return_inverse=True)
        # The pixels or tokens of one sample fall together, so each sample counts once.
        pairs = self.samples * values.size + classes
        had, kept = (
            np.bincount(np.unique(some) % values.size, minlength=values.size)
            for some in (pairs, pairs[self.kept])
        )
        lost, common = had - kept, had >= _LEAST_SAMPLES
        for index in np.flatnonzero(common & (lost >= _LOST_SHARE * had)):
            # The rate at which the other classes are lost, taken for 1 in 20 until there is more to go by.
            rate = (lost.sum() - lost[index] + 1) / (had.sum() - had[index] + 20)
            ways = had[index] * math.log(2) if kept[index] else 0
            if lost[index] * math.log(rate) + ways + math.log(common.sum() * _ODDS) < 0:
                return (
                    f"a class vanishes: {self.phrase.format(values[index])} in {had[index]:,} samples, "
                    f"and now in {kept[index]:,} of those"
                )
        return None


def of_values(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> Decisions:
    """An integer or boolean output holds the decisions themselves."""
    wanted, found = (np.concatenate(side, axis=None) for side in (expected, actual))
    return Decisions("the value is {}", _owners(expected, 1), wanted, wanted == found)


def of_labels(labels: np.ndarray, before: np.ndarray, after: np.ndarray) -> Decisions:
    """The predictions that were right."""
    right = (before == labels).ravel()
    owners = _owners([np.atleast_1d(labels)], 1)
    kept = (after == labels).ravel()
    return Decisions("label {} is recognized", owners[right], labels.ravel()[right], kept[right])


def of_scores(
    columns: Columns, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]
) -> Iterator[Decisions]:
    wanted, found = (np.concatenate([columns.rows(part) for part in side]) for side in (expected, actual))
    owners = _owners(expected, columns.size)
    for group in columns.groups:
        if group.size > 1 and not columns.is_negligible(group):
            runner_up, best = np.partition(wanted[:, group], -2)[:, -2:].T
            with np.errstate(invalid="ignore"):
                clear = best - runner_up > _CLEAR_LEAD * columns.spread(group)
            before, after = (side[clear][:, group].argmax(1) for side in (wanted, found))
            yield Decisions(
                f"{columns.word} {{}} is the largest", owners[clear], group[before], before == after
            )
    rows, classes = np.nonzero((wanted > _CLEAR_SCORE) & columns.are_scores)
    phrase = f"{columns.word} {{}} is above {_THRESHOLD}"
    yield Decisions(phrase, owners[rows], classes, found[rows, classes] > _THRESHOLD)


def _owners(parts: Sequence[np.ndarray], width: int) -> np.ndarray:
    """The sample that each row of `width` values belongs to."""
    rows = [math.prod(part.shape[1:]) // width for part in parts for _ in range(len(part))]
    return np.repeat(np.arange(len(rows)), rows)
