"""The last word on a set of records, given the times of its races."""

from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest

from modelbuild_rules.tvm_tune.whole_model import best_records_in_place


@pytest.mark.parametrize(("usual", "disturbed"), [(0.92, 1.05), (1.04, 0.9)])
def test_one_disturbed_race_does_not_decide(usual, disturbed):
    ratios, entries = cycle([usual, disturbed, usual, usual, usual]), [SimpleNamespace(kernel="only")]
    model = SimpleNamespace(
        layers=["only"],
        rule=None,
        choices_of=list,
        keep=list,
        race=lambda variants, rounds: np.ones((2, rounds, 1)) * np.reshape([1, next(ratios)], (2, 1, 1)),
    )
    assert best_records_in_place(model, entries) == (entries, pytest.approx(usual))
