"""Compares detections as sets: pairs the rows of two sides, whatever their order and their number.

Outputs that have the same number of rows, such as boxes, scores and labels, are paired together.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from modelbuild_rules.shared.checks.samples import Feed, Samples
from modelbuild_rules.shared.checks.selections import Selection

# Two rows are one detection when they differ by less than this, each column on its own scale.
_NEAR_EXACT, _NEAR_LOSSY = 0.01, 0.25
_TIE = 1e-4
# Among fewer rows, a column may be in order by chance.
_LEAST_SORTED = 5
_MOST_PAIRS = 2**25


@dataclass
class Pairing:
    #: The results, with only the rows that both sides have, in the reference's order.
    expected: list[Feed] = field(default_factory=list)
    actual: list[Feed] = field(default_factory=list)
    #: The outputs that were paired, and their rows: the reference's, those lost, and those that are new.
    names: set[str] = field(default_factory=set)
    rows: int = 0
    lost: int = 0
    gained: int = 0
    #: Whether rows that the reference sorts by a score came in no such order.
    is_unsorted: bool = False

    @property
    def changed(self) -> int:
        return max(self.lost, self.gained)


def pair(samples: Samples, expected: Sequence[Feed], actual: Sequence[Feed], *, exact: bool) -> Pairing:
    """`exact` says that the two sides differ by rounding alone."""
    pairing = Pairing()
    for wanted, found, batch in zip(expected, actual, samples.batches, strict=True):
        wanted, found = dict(wanted), dict(found)
        for (count, other, lead), axes in _groups(samples.selections, wanted, found, batch).items():
            is_ranked = any(samples.selections[name].is_ranked for name in axes)
            pairing.rows += count * lead
            if (is_ranked or (count != other and not exact)) and count * other <= _MOST_PAIRS:
                pairing.names.update(axes)
                _pair_rows(pairing, wanted, found, axes, lead, exact)
        pairing.expected.append(wanted)
        pairing.actual.append(found)
    return pairing


def _groups(
    selections: Mapping[str, Selection], wanted: Feed, found: Feed, batch: int | None
) -> dict[tuple[int, int, int], dict[str, int]]:
    """Each output's axis of rows, by the counts on both sides and the number of samples before that axis."""
    groups: dict[tuple[int, int, int], dict[str, int]] = defaultdict(dict)
    for name in (name for name in wanted if name in selections and name in found):
        ours, theirs = np.shape(wanted[name]), np.shape(found[name])
        axes = [axis for axis in selections[name].axes if axis < len(ours) == len(theirs)]
        differing = [axis for axis, sizes in enumerate(zip(ours, theirs, strict=False)) if len({*sizes}) > 1]
        if not axes or len(differing) > 1 or not set(differing) <= set(axes):
            continue
        # Files often leave the batch of an output, or its four coordinates, as unknown as its count.
        axis = next(iter([*differing, *(a for a in axes if a or ours[0] != batch), *axes]))
        axis = axes[0] if axis and 0 in axes and not differing and _is_one_row(wanted, selections) else axis
        groups[ours[axis], theirs[axis], ours[0] if axis and ours[0] == batch else 1][name] = axis
    return groups


def _is_one_row(results: Feed, selections: Mapping[str, Selection]) -> bool:
    return any(np.shape(results[name]) == (1,) for name in selections if name in results)


def _pair_rows(
    pairing: Pairing, wanted: Feed, found: Feed, axes: Mapping[str, int], lead: int, exact: bool
) -> None:
    """Rewrites these outputs in `wanted` and `found`."""
    tables = [
        {name: _rows(side[name], axis, lead) for name, axis in axes.items()} for side in (wanted, found)
    ]
    is_float = np.concatenate([np.full(t.shape[2], t.dtype.kind == "f") for t in tables[0].values()])
    first, second = (np.concatenate(list(side.values()), 2, dtype=np.float64) for side in tables)
    matches = []
    for ours, theirs in zip(first, second, strict=True):
        matches.append(np.array(sorted(_matches(ours, theirs, is_float, exact)), int).reshape(-1, 2))
        _count_changes(pairing, ours[:, is_float], theirs[:, is_float], matches[-1], exact)
    # Every sample of a batch needs as many rows, so those with fewer repeat what the reference has.
    length = max(map(len, matches))
    for name, axis in axes.items():
        kept = [np.array(tables[0][name][:, :length]) for _ in range(2)]
        for sample, pairs in enumerate(matches):
            for side in (0, 1):
                kept[side][sample, : len(pairs)] = tables[side][name][sample, pairs[:, side]]
        found[name] = _restored(kept[1].astype(found[name].dtype), found[name].shape, axis, lead)
        wanted[name] = _restored(kept[0], wanted[name].shape, axis, lead)


def _rows(array: np.ndarray, axis: int, lead: int) -> np.ndarray:
    """Sample, row and column."""
    moved = np.moveaxis(array, axis, 1) if lead > 1 else np.moveaxis(array, axis, 0)[np.newaxis]
    return moved.reshape(*moved.shape[:2], math.prod(moved.shape[2:]))


def _restored(rows: np.ndarray, shape: tuple[int, ...], axis: int, lead: int) -> np.ndarray:
    others = [size for place, size in enumerate(shape) if place != axis]
    others.insert(int(lead > 1), rows.shape[1])
    return np.moveaxis(rows.reshape(others), int(lead > 1), axis)


def _matches(
    ours: np.ndarray, theirs: np.ndarray, is_float: np.ndarray, exact: bool
) -> Iterator[tuple[int, int]]:
    """The nearest rows first. Labels and indices must be equal."""
    if not len(ours) or not len(theirs):
        return
    first, second = (np.nan_to_num(side[:, is_float], posinf=0, neginf=0) for side in (ours, theirs))
    scales = np.sqrt((first**2).mean(0))
    scales = np.maximum(scales, 1e-3 * np.median(scales) if scales.any() else 1)
    first, second = (side / np.where(scales > 0, scales, 1) for side in (first, second))
    squares = (first**2).sum(1)[:, np.newaxis] + (second**2).sum(1) - 2 * first @ second.T
    _, kinds = np.unique(np.concatenate([ours, theirs])[:, ~is_float], axis=0, return_inverse=True)
    is_alike = kinds.reshape(-1, 1)[: len(ours)] == kinds.ravel()[len(ours) :]
    near = (_NEAR_EXACT if exact else _NEAR_LOSSY) ** 2 * max(1, first.shape[1])
    rows, columns = np.nonzero(is_alike & (squares <= near))
    free_rows, free_columns = set(rows.tolist()), set(columns.tolist())
    for index in np.lexsort((np.abs(rows - columns), squares[rows, columns].round(12))):
        if (row := int(rows[index])) in free_rows and (column := int(columns[index])) in free_columns:
            free_rows.remove(row)
            free_columns.remove(column)
            yield row, column
            if not free_rows or not free_columns:
                return


def _count_changes(
    pairing: Pairing, ours: np.ndarray, theirs: np.ndarray, pairs: np.ndarray, exact: bool
) -> None:
    lost, gained = (np.delete(side, pairs[:, n], 0) for n, side in enumerate((ours, theirs)))
    scores = (ours[:-1] >= ours[1:]).all(0) & (ours[:1] > ours[-1:]).any(0)
    if len(ours) >= _LEAST_SORTED and scores.any():
        pairing.is_unsorted |= not (theirs[:-1] >= theirs[1:])[:, scores].all(0).any()
    if exact and len(lost) == len(gained) and scores.any():
        # Where a list is cut off among equal scores, either row may be the last.
        last = ours[-1, scores]
        if np.isclose(np.concatenate([lost, gained])[:, scores], last, rtol=_TIE, atol=0).all(0).any():
            return
    pairing.lost += len(lost)
    pairing.gained += len(gained)
