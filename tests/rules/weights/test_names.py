"""Which tensors are taken, and what they are called."""

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from modelbuild.api import ActionError
from modelbuild_rules.weights import keys

WRAPPERS = ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"]
LOOKALIKES = ["module", "submodule", "module_list", "my_orig_mod", "_orig_mod2", "0", "fc", "é"]

paths = st.lists(st.sampled_from(LOOKALIKES), max_size=3).map(lambda run: (*run, "weight"))
models = st.lists(paths, min_size=1, max_size=6, unique=True)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def numbered(runs):
    return {".".join(run): number for number, run in enumerate(runs)}


@seeded
@given(models, st.data())
def test_wrappers_never_change_the_result(model, data):
    outer = data.draw(st.lists(st.sampled_from([*WRAPPERS, "module"]), max_size=3))
    inner = st.lists(st.sampled_from(WRAPPERS), max_size=2)
    wrapped = [[*outer, *(part for segment in run for part in (*data.draw(inner), segment))] for run in model]
    assert keys.unwrap(numbered(wrapped)) == keys.unwrap(numbered(model))


@seeded
@given(models)
def test_a_models_own_names_are_untouched(model):
    names = numbered([*model, ("head", "bias")])
    assert keys.unwrap(names) == names


@seeded
@given(models, st.sampled_from(LOOKALIKES))
def test_drop_and_rename_match_whole_segments(model, head):
    names = numbered([*model, (head, "bias")])
    under = {name for name in names if name.split(".")[0] == head}
    assert keys.matching([head], names, "drop") == under
    renamed = keys.rename(names, {head: "new"})
    assert renamed.keys() & names.keys() == names.keys() - under
    assert keys.rename(renamed, {"new": head}) == names


NAMES = numbered([("a", "weight"), ("a", "b", "weight"), ("ab", "bias")])


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"a.": "x."}, ["x.weight", "x.b.weight", "ab.bias"]),
        ({"a": "x", "a.b": "y"}, ["x.weight", "y.weight", "ab.bias"]),
        ({"a": "ab", "ab": "a"}, ["ab.weight", "ab.b.weight", "a.bias"]),
        ({"a": ""}, ["weight", "b.weight", "ab.bias"]),
        ({"": "net"}, ["net.a.weight", "net.a.b.weight", "net.ab.bias"]),
        ({"ab.bias": "c"}, ["a.weight", "a.b.weight", "c"]),
    ],
)
def test_rename(table, expected):
    assert keys.rename(NAMES, table) == {name: number for number, name in enumerate(expected)}


def test_drop_takes_globs():
    assert keys.matching(["*.weight"], NAMES, "drop") == {"a.weight", "a.b.weight"}
    assert keys.matching(["a.*"], NAMES, "drop") == {"a.weight", "a.b.weight"}


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(ActionError, match=r"`drop` names 'ab.bais'.*Did you mean 'ab.bias'"):
        keys.matching(["ab.bais"], NAMES, "drop")
    with pytest.raises(ActionError, match="`rename` names 'b'"):
        keys.rename(NAMES, {"b": "c"})


def test_colliding_keys_are_both_named(weights):
    one = torch.ones(1)
    assert "collide" in (message := weights.error({"fc.weight": one, "_orig_mod.fc.weight": one}))
    assert "'_orig_mod.fc.weight' and 'fc.weight'" in message
    assert "'a.w' and 'b.w'" in weights.error({"a.w": one, "b.w": one}, rename={"a": "b"})
    assert "collide" in weights.error({"a.w": one, "a": {"w": one}}, select="a")


def state(value, prefix=""):
    return {f"{prefix}fc.weight": torch.full((2, 2), value), f"{prefix}fc.bias": torch.full((2,), value)}


@pytest.mark.parametrize(
    ("checkpoint", "raw", "averaged"),
    [
        ({"state_dict": state(1.0), "state_dict_ema": state(2.0, "module.")}, "state_dict", "state_dict_ema"),
        ({"model": state(1.0), "ema": {"steps": torch.tensor(9), **state(2.0, "module.")}}, "model", "ema"),
        ({"model": state(1.0), "ema": {"decay": 0.9, "shadow": state(2.0)}}, "model", "ema.shadow"),
        ({"state_dict": state(1.0), "callbacks": {"EMA": state(2.0)}}, "state_dict", "callbacks.EMA"),
        ({"state_dict": state(1.0, "net.") | state(2.0, "ema.module.")}, "state_dict.net", "state_dict.ema"),
        ({**state(1.0), "ema": state(2.0)}, ".", "ema"),
    ],
)
def test_two_sets_need_select(checkpoint, raw, averaged, weights):
    message = weights.error(checkpoint)
    assert f'select = "{raw}"' in message and f'select = "{averaged}"' in message
    assert weights(checkpoint, select=raw) == weights(state(1.0))
    assert weights(checkpoint, select=averaged) == weights(state(2.0))
    assert f'select = "{averaged}"' in weights.error(checkpoint, select="typo")


def test_an_unnamed_average_is_not_passed_over_in_silence(weights):
    assert 'select = "ema"' in weights.error({"model": state(1.0), "ema": {"shadow_params": [torch.ones(2)]}})


def test_select_can_take_several_sets_together(weights):
    parts = {"model": {"encoder": state(1.0), "decoder": state(2.0)}}
    assert weights(parts, select="model") == weights(state(1.0, "encoder.") | state(2.0, "decoder."))


def test_a_module_with_a_name_like_training_state_is_kept(weights):
    names = state(1.0, "loss.") | state(2.0, "optimizer.") | state(3.0, "ema.") | state(3.0, "x.y.")
    assert safetensors.torch.load(weights({"model": names})).keys() == names.keys()


def test_training_state_alone_is_refused(weights):
    assert "no model weights" in weights.error({"optimizer": {"state": {0: {"exp_avg": torch.ones(1)}}}})
    assert "no PyTorch tensors" in weights.error({"epoch": 1})
    assert "without a name" in weights.error(torch.ones(1))
    assert "leaves no tensor" in weights.error(state(1.0), drop=["fc"])
