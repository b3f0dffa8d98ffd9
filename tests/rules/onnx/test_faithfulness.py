"""An export computes what PyTorch does, on hard inputs too, or else it fails."""

from functools import partial

import numpy as np
import pytest
import torch

from modelbuild.runtime import load
from rules.onnx import torch_models
from rules.onnx.test_export import add_export, add_weights, seeded, small_project
from rules.support import normal

X = {"name": "x", "shape": [2, 3, 4]}
NUMBERS = {"name": "n", "shape": [2, 20], "dtype": "int64"}
MASK = {"name": "attention_mask", "shape": [2, 3], "dtype": "int64"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = small_project(tmp_path_factory.mktemp("faithfulness"))
    del project.targets["small"]
    weights = add_weights(project, "mix", seeded(torch_models.Attending).state_dict())

    def add(name, model, *inputs, **attributes):
        project.add(name, "onnx", model=f"net.py:{model}", weights=weights, inputs=[*inputs], **attributes)

    add("attending", "Attending", X, {"name": "keep", "shape": [2, 3], "dtype": "bool"})
    add("dividing", "Dividing", X | {"shape": ["batch", 4]}, NUMBERS)
    add("empty_rows", "WrongForEmptyRows", X, MASK)
    add("large", "WrongForLargeIntegers", X, NUMBERS)
    for how in ("assigned", "in_place", "number", "cache"):
        add(how, "Remembering", X, args={"how": how})
    for name, convolves in {"double": False, "double_conv": True}.items():
        state = seeded(partial(torch_models.Double, convolves)).state_dict()
        add_export(project, name, "Double", state, [X | {"dtype": "float64"}], args={"convolves": convolves})
    add_export(project, "deep", "Deep", seeded(torch_models.Deep).state_dict(), [X | {"shape": [8, 64]}])
    project.add("deep_fault", **project.targets["deep"], args={"fault": 1.001})
    for name in ("attending", "double", "deep"):
        project.add(f"{name}_library", "tvm_library", model=f":{name}", device="host")
    return project.make()


def in_pytorch(model, **feed):
    with torch.no_grad():
        results = seeded(model)(*map(torch.tensor, feed.values()))
    return [tensor.numpy() for tensor in torch.utils._pytree.tree_leaves(results)]


def in_library(project, name, **feed):
    return list(load(project.output(f"{name}_library", ""))(**feed).values())


def test_a_wholly_masked_row_gives_zeros(built):
    feed = {"x": normal(2, 3, 4), "keep": np.array([[False] * 3, [False, True, True]])}
    expected = in_pytorch(torch_models.Attending, **feed)
    assert not expected[0][0].any()
    for actual in (list(built.infer("attending", **feed).values()), in_library(built, "attending", **feed)):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_division_is_exact_for_any_integer_and_sign(built):
    numbers = np.random.default_rng(0).integers(-(2**62), 2**62, (2, 20)) >> np.arange(0, 60, 3)
    feed = {"x": np.float32([[1, -1, 0.3, -0.6]] * 5), "n": numbers}
    actual = built.infer("dividing", **feed).values()
    for found, wanted in zip(actual, in_pytorch(torch_models.Dividing, **feed), strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, atol=1e-6)
        else:
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("name", "phrase"), [("empty_rows", "a wholly masked row in 'attention_mask'"), ("large", "'n' from -")]
)
def test_a_fault_that_only_a_hard_sample_shows_fails(built, name, phrase):
    assert f"on a sample with {phrase}" in built.error(name)


def test_float64_keeps_its_digits_or_is_refused_by_name(built):
    x = np.random.default_rng(0).standard_normal((2, 3, 4))
    np.testing.assert_allclose(in_library(built, "double", x=x), in_pytorch(torch_models.Double, x=x), 1e-12)
    assert "takes float64" in built.error("double_conv")


@pytest.mark.parametrize("how", ["assigned", "in_place"])
def test_a_buffer_that_changes_is_state_long_before_it_shows(built, how):
    feed = {"x": normal(2, 3, 4), "state.seen": np.array(1000, "float32")}
    first, later = (built.infer(how, **feed, state_started=[started]) for started in (False, True))
    assert (first["next_state.seen"], later["next_state.seen"]) == (1, 1001)
    np.testing.assert_allclose(later["output"], 2 * first["output"])


def test_a_counter_warns_and_a_cache_does_not(built):
    assert "forward changes 'calls'" in built.report("number")["warnings"][0]
    assert built.metrics("cache")
    assert not built.report("cache").get("warnings")


@pytest.mark.parametrize("name", ["deep", "deep_library"])
def test_a_deep_model_is_allowed_its_own_rounding_noise(built, name):
    # No output exceeds 1, so this is beyond the default's absolute part.
    assert built.metrics(name)["max_abs_error"] > 2e-4


def test_noise_does_not_excuse_a_fault_in_one_layer(built):
    assert "rounding alone moves values" in built.error("deep_fault")
