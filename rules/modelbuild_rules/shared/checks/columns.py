"""Judges an output's columns on their own scales, so that boxes in the hundreds cannot hide scores below 1.

A column is one index of the last axis, or of the axis after the samples', where channels are.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from modelbuild_rules.shared.checks.tolerance import Tolerance, fills

#: An error this large beside the differences between samples leaves little of those.
DROWNED = 0.7

# Columns are of another scale when they are this many times smaller than the next.
_GAP = 4
# With fewer values in each, a column can be small by chance. Then a gap counts only at these odds.
_ENOUGH_VALUES, _ODDS = 16, 1000
# Among more columns than this, some always stray, and none carries much.
_MOST_SINGLES = 64
# Where precision is given up, a handful of values says nothing, and nor does a class that is never likely.
_LEAST_SUPPORT, _LEAST_PROBABILITY = 8, 0.05


class Columns:
    """One output of every feed on both sides, with the sample as its first axis, summed up by column."""

    def __init__(self, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], axis: int) -> None:
        self.axis, self.size = axis, expected[0].shape[axis]
        totals = np.zeros((5, self.size))
        self._lows, self._highs = np.zeros((2, self.size))
        for pair in zip(expected, actual, strict=True):
            wanted, found = (self.rows(part).astype(np.float64) for part in pair)
            ignored = fills(wanted, found)
            wanted[ignored] = found[ignored] = 0
            with np.errstate(all="ignore"):
                squares = wanted**2
                totals += [
                    each.sum(0) for each in (~ignored, wanted, squares, squares**2, (found - wanted) ** 2)
                ]
            self._lows = np.minimum(self._lows, wanted.min(0, initial=0))
            self._highs = np.maximum(self._highs, wanted.max(0, initial=0))
        counts, sums, self._squares, self._fourths, self._errors = totals
        self._counts = np.maximum(counts, 1)
        self._variations = np.maximum(self._squares - sums**2 / self._counts, 0)
        self._scales = np.sqrt(self._squares / self._counts)
        #: For each column, whether it could hold probabilities.
        self.are_scores = (self._lows >= 0) & (self._highs <= 1)

    def rows(self, part: np.ndarray) -> np.ndarray:
        return np.moveaxis(part, self.axis, -1).reshape(-1, self.size)

    @cached_property
    def groups(self) -> list[np.ndarray]:
        """The columns, parted by scale. Probabilities are of one scale, however small some are."""
        order = np.argsort(self._scales, kind="stable")
        order = order[self._scales[order] > 0]
        gaps = self._scales[order[1:]] / self._scales[order[:-1]]
        cuts = [0]
        for cut in np.flatnonzero(gaps >= _GAP) + 1:
            log_odds = (cut - cuts[-1]) * np.log(gaps[cut - 1])
            if self._counts.max() >= _ENOUGH_VALUES or log_odds >= np.log(_ODDS):
                cuts.append(int(cut))
        parts = np.split(order, cuts[1:])
        scores = [part for part in parts if self.are_scores[part].all()]
        others = [part for part in parts if not self.are_scores[part].all()]
        return [
            np.sort(part) for part in (*others, *([np.concatenate(scores)] if scores else [])) if part.size
        ]

    def relative(self, group: np.ndarray) -> float:
        return float(np.sqrt(self._errors[group].sum() / self._squares[group].sum()))

    def spread(self, group: np.ndarray) -> float:
        """The typical standard deviation of these columns in the reference."""
        return float(np.sqrt(self._variations[group].sum() / self._counts[group].sum()))

    def is_negligible(self, group: np.ndarray) -> bool:
        """Whether these columns may be no more than what float32 leaves of a zero."""
        return bool(self._scales[group].max() <= 1e-6 * self._scales.max())

    def scaled_apart(self, tolerance: Tolerance) -> list[np.ndarray]:
        """The groups that can be judged, if there is more than one scale."""
        return [group for group in self.groups if len(self.groups) > 1 and self._is_telling(group, tolerance)]

    def strays(self, tolerance: Tolerance) -> Iterator[np.ndarray]:
        """The groups, and then the single columns, that miss the tolerance."""
        has_singles = self.size <= _MOST_SINGLES and self._counts.max() >= _ENOUGH_VALUES
        singles = np.arange(self.size if has_singles else 0)[:, np.newaxis]
        for group in (
            *self.scaled_apart(tolerance),
            *(one for one in singles if self._is_telling(one, tolerance)),
        ):
            errors = self._errors[group].sum()
            if tolerance.is_exact:
                # Functions such as the sigmoid are accurate beside 1, and not beside their tails.
                counts = (
                    errors / self._counts[group].sum() > (tolerance.of_peak / 100 * self._scales.max()) ** 2
                )
            else:
                counts = group.size > 1 or errors > DROWNED**2 * self._variations[group].sum()
            if counts and self.relative(group) > tolerance.column:
                yield group

    def describe(self, group: np.ndarray) -> str:
        """Such as `columns 4-7` or `channel 2`."""
        runs = np.split(group, np.flatnonzero(np.diff(group) > 1) + 1)
        shown = [f"{run[0]}-{run[-1]}" if run.size > 1 else str(run[0]) for run in runs[:6]]
        return f"{self.word}{'s' * (group.size > 1)} {', '.join(shown)}{', …' * (len(runs) > 6)}"

    @property
    def word(self) -> str:
        return "column" if self.axis == -1 else "channel"

    def _is_telling(self, group: np.ndarray, tolerance: Tolerance) -> bool:
        if tolerance.is_exact:
            return bool(self._squares[group].any())
        if self.is_negligible(group):
            return False
        likeliest = self._highs[self.are_scores].max(initial=0)
        if self.are_scores[group].all() and self._highs[group].max() < _LEAST_PROBABILITY * likeliest:
            return False
        return bool(self._squares[group].sum() ** 2 >= _LEAST_SUPPORT * self._fourths[group].sum())


def columns_of(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> list[Columns]:
    """By each axis that may hold columns. One whose size varies counts positions."""
    first = expected[0]
    axes = (-1, 1)[: first.ndim - 1] if first.dtype.kind == "f" else ()
    return [
        Columns(expected, actual, axis)
        for axis in axes
        if first.shape[axis]
        and all(p.ndim == first.ndim and p.shape[axis] == first.shape[axis] for p in expected)
    ]
