"""The last word on a set of records, given the times of its races."""

from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest

from compiler.graphs import platform
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_rules.tvm_tune.in_place import ModelInPlace
from modelbuild_rules.tvm_tune.whole_model import best_records_in_place
from rules.tvm_tune.models import two_layers


@pytest.mark.parametrize(("usual", "disturbed"), [(0.92, 1.05), (1.04, 0.9)])
def test_one_disturbed_race_does_not_decide(usual, disturbed):
    ratios, entries = (
        cycle([usual, disturbed, usual, usual, usual, usual]),
        [SimpleNamespace(kernel="only", record=None)],
    )
    model = SimpleNamespace(
        layers=["only"],
        rule=None,
        choices_of=list,
        keep=list,
        race=lambda variants, rounds: np.ones((2, rounds, 1)) * np.reshape([1, next(ratios)], (2, 1, 1)),
    )
    assert best_records_in_place(model, entries) == (entries, pytest.approx(usual))


@pytest.mark.parametrize(("proven", "kept"), [((), "a"), (("of b",), "ab")])
def test_a_record_that_loses_now_stays_only_if_it_won_the_finals(proven, kept):
    entries = [SimpleNamespace(kernel=name, record=SimpleNamespace(code=f"of {name}")) for name in "ab"]

    def race(variants, rounds):
        layers = [[0.8 if "a" in each else 1, 1.05 if "b" in each else 1] for each in variants]
        return np.repeat(np.array(layers)[:, None], rounds, 1)

    model = SimpleNamespace(
        layers=["a", "b"], rule=[], choices_of=lambda some: [e.kernel for e in some], keep=list, race=race
    )
    assert "".join(entry.kernel for entry in best_records_in_place(model, entries, proven)[0]) == kept


def test_each_library_has_its_turn_at_being_loaded_first(tmp_path):
    model = ModelInPlace(split_model(two_layers()).graph, platform("host"), {"batch": 2}, tmp_path)
    model._race = lambda variants, rounds: np.array([[[name, place]] for place, name in enumerate(variants)])
    names, places = np.array([model.race([7, 8, 9], 1)[:, 0] for _ in range(3)]).transpose(2, 0, 1)
    assert names.tolist() == [[7, 8, 9]] * 3
    assert sorted(places.argmin(1)) == [0, 1, 2]
