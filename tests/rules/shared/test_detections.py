"""Detections are compared as sets: their order among near ties is free, and nothing else is."""

from dataclasses import replace

import numpy as np
import pytest

from modelbuild_rules.shared.checks.detections import pair
from modelbuild_rules.shared.checks.samples import as_seeded
from modelbuild_rules.shared.checks.selections import Selection

RANDOM = np.random.default_rng(0)
FOUND = {
    "boxes": RANDOM.uniform(0, 300, (8, 4)).astype("float32"),
    "scores": np.float32([0.9, 0.8, 0.8, 0.7, 0.6, 0.55, 0.52, 0.51]),
    "labels": np.arange(8) % 3,
}
SAMPLES = replace(
    as_seeded([{"x": np.zeros((1, 3))}]), selections=dict.fromkeys(FOUND, Selection((0,), True))
)


def rows(*order, **changes):
    return {name: array[list(order)] for name, array in (FOUND | changes).items()}


def test_tied_rows_may_swap():
    pairing = pair(SAMPLES, [FOUND], [rows(0, 2, 1, 3, 4, 5, 6, 7)], exact=True)
    assert (pairing.changed, pairing.is_unsorted) == (0, False)
    np.testing.assert_equal(pairing.actual, [FOUND])


@pytest.mark.parametrize(
    ("actual", "lost", "gained"),
    [
        (rows(0, 1, 2, 4, 5, 6, 7), 1, 0),
        (rows(), 8, 0),
        (rows(0, 0, 1, 2, 3, 4, 5, 6, 7), 0, 1),
        (rows(*range(8), labels=np.array([1, 1, 2, 0, 1, 2, 0, 1])), 1, 1),
        (rows(*range(8), boxes=FOUND["boxes"][[0, 2, 1, 3, 4, 5, 6, 7]]), 2, 2),
    ],
)
def test_a_missing_repeated_relabelled_or_mixed_row_counts(actual, lost, gained):
    pairing = pair(SAMPLES, [FOUND], [actual], exact=True)
    assert (pairing.lost, pairing.gained) == (lost, gained)


def test_rows_that_lose_their_order_are_noticed():
    assert pair(SAMPLES, [FOUND], [rows(7, 1, 2, 3, 4, 5, 6, 0)], exact=True).is_unsorted
