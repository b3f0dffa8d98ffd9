"""What the comparisons accept and refuse, and the samples on which they run."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from pydantic import ValidationError

from modelbuild.api import ActionError
from modelbuild_rules.shared.checks.attributes import Check
from modelbuild_rules.shared.checks.divergence import first_divergence
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.samples import Samples, dataset_samples, seeded_samples
from modelbuild_rules.shared.checks.signature import InputSpec, Signature, signature_of
from modelbuild_rules.shared.checks.steps import Limits
from modelbuild_rules.shared.checks.tolerance import FP16, FP32, TO_INT8
from modelbuild_rules.shared.checks.verdict import Comparison, assess
from modelbuild_rules.shared.graphs.files import OnnxModel
from rules.support import Net, normal, residual_net

VALUES = normal(100, 10)


def verdict(expected, actual, tolerance=FP32, labels=None, score=None, **limits):
    samples = Samples([{"x": VALUES}], [100], [100], labels)
    return assess(
        Comparison(("a", "b"), samples, [{"y": expected}], [{"y": actual}], tolerance),
        Limits(**limits),
        score,
    )


@pytest.mark.parametrize("size", [1e-21, 1, 1e12])
@pytest.mark.parametrize(
    ("tolerance", "honest", "faulty"), [(FP32, 1e-5, 1e-2), (FP16, 2e-3, 0.1), (TO_INT8, 0.1, 0.5)]
)
def test_default_tolerances_do_not_depend_on_the_size_of_the_outputs(size, tolerance, honest, faulty):
    expected, noise = VALUES * size, normal(100, 10, seed=1) * size
    assert not verdict(expected, expected + honest * noise, tolerance).problems
    for wrong in (expected + faulty * noise, expected * 0, expected * 2, expected[::-1]):
        assert verdict(expected, wrong, tolerance).problems


@pytest.mark.parametrize(
    ("actual", "phrase"),
    [
        (np.where(VALUES > 3, np.nan, VALUES), "are NaN"),
        (np.where(VALUES > 3, np.inf, VALUES), "are infinite"),
        (VALUES[:, :1], "is float32[100, 1]"),
        (VALUES.astype(np.float16), "is float16"),
    ],
)
def test_no_tolerance_excuses_a_nan_a_shape_or_a_type(actual, phrase):
    assert phrase in verdict(VALUES, actual, atol=1e9).problems[0]


def test_a_mask_fill_does_not_widen_the_tolerance():
    expected = np.where(VALUES > 1, np.float32(-3e38), VALUES)
    assert not verdict(expected, expected).problems
    assert verdict(expected, expected + np.float32(0.01)).problems


def test_an_accuracy_drop_of_exactly_the_limit_holds():
    labels, actual = VALUES.argmax(1), VALUES.copy()
    actual[:3] *= -1
    assert not verdict(VALUES, actual, TO_INT8, labels, max_accuracy_drop=0.03).problems
    assert (
        "fell from 1.0000 to 0.9700"
        in verdict(VALUES, actual, TO_INT8, labels, max_accuracy_drop=0.029).problems[0]
    )


def test_accuracy_on_labels_that_do_not_fit_excuses_nothing():
    found = verdict(VALUES, -VALUES, TO_INT8, (VALUES.argmax(1) + 1) % 10, max_accuracy_drop=0.01)
    assert "relative error" in found.problems[0]
    assert "Do the labels number the classes" in found.warnings[0]


def test_accuracy_vouches_only_for_the_output_that_it_scores():
    samples = Samples([{"x": VALUES}], [100], [100], VALUES.argmax(1))
    expected, actual = {"classes": VALUES, "boxes": VALUES}, {"classes": VALUES * 2, "boxes": VALUES * 2}
    comparison = Comparison(("a", "b"), samples, [expected], [actual], TO_INT8)
    (problem,) = assess(comparison, Limits(max_accuracy_drop=0.01), None).problems
    assert problem.startswith("'boxes'")


def test_accuracy_skips_ignored_labels():
    labels = np.where(np.arange(100) < 60, -100, VALUES.argmax(1))
    assert verdict(VALUES, VALUES, labels=labels).results.accuracy == 1


def test_a_metric_that_measures_an_error_excuses_nothing():
    def error(outputs, reference):
        return np.abs(outputs["y"] - reference["y"]).mean()

    found = verdict(VALUES, -VALUES, TO_INT8, score=error, metric="m.py:error")
    assert "relative error" in found.problems[0]
    assert "return its negative" in found.warnings[0]


def test_an_argmax_may_flip_only_among_very_many():
    classes = np.arange(100_000).reshape(100, -1) % 21
    flipped = classes.copy()
    flipped[0, 0] += 1
    assert not verdict(classes, flipped).problems
    assert verdict(classes[:, :10], flipped[:, :10]).problems


def test_outputs_that_ignore_the_inputs_are_pointed_out():
    assert "proves little" in verdict(VALUES * 0, VALUES * 0).warnings[0]


def test_an_offset_does_not_hide_that_the_signal_is_lost():
    lost = (VALUES + 100, VALUES * 0 + 100, TO_INT8)
    assert "clear decisions change" in verdict(*lost).problems[0]
    assert "no longer tell inputs apart" in verdict(*lost, min_cosine=0.99).warnings[0]
    assert not verdict(VALUES + 100, VALUES + 100.1, TO_INT8).warnings


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


@pytest.mark.parametrize(("tolerance", "factor"), [(FP32, 0.99), (FP16, 0.8), (TO_INT8, 0.2)])
@pytest.mark.parametrize("as_channels", [False, True])
def test_large_columns_do_not_hide_small_ones(tolerance, factor, as_channels):
    expected = np.c_[VALUES[:, :4] * 300, sigmoid(VALUES[:, 4:])]
    actual = expected * np.float32([1] * 4 + [factor] * 6)
    if as_channels:
        expected, actual = (np.repeat(side[..., np.newaxis], 3, 2) for side in (expected, actual))
    (problem,) = verdict(expected, actual, tolerance).problems
    assert f"{'channels' if as_channels else 'columns'} 4-9" in problem


def test_a_rare_class_that_vanishes_fails_though_accuracy_holds():
    labels = np.where(np.arange(100) < 4, 9, np.arange(100) % 9)
    expected = np.eye(10, dtype=np.float32)[labels] * 8 + VALUES
    actual = expected.copy()
    actual[:4, 9] -= 12
    assert "vanishes" in verdict(expected, actual, TO_INT8, labels, max_accuracy_drop=0.05).problems[0]
    assert verdict(expected, actual, TO_INT8).problems
    assert "vanishes" in verdict(labels, np.minimum(labels, 8), TO_INT8).problems[0]


def test_columns_that_are_all_but_zero_decide_nothing():
    """MiniLM has such columns, and float16 flushes them."""
    expected = VALUES * np.float32([1] * 8 + [1e-32] * 2)
    expected[:, 8] = -np.abs(expected[:, 8])
    expected[:, 9] = np.abs(expected[:, 9])
    assert not verdict(expected, expected.astype(np.float16).astype(np.float32), FP16).problems


@pytest.mark.parametrize("seed", range(20))
def test_honest_noise_passes_whatever_the_columns_hold(seed):
    random = np.random.default_rng(seed)
    width = random.choice([2, 5, 30, 200])
    logits = normal(100, width, seed=seed) * 3 + random.normal(0, 3, width).astype(np.float32)
    noisy = logits + 0.15 * normal(100, width, seed=seed + 100)
    for head in (np.asarray, sigmoid, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)):
        assert not verdict(head(logits), head(noisy), TO_INT8).problems


@pytest.mark.parametrize(("text", "count"), [("70 KB", 70000), ("1.5kib", 1536), (12, 12), ("2 MiB", 2**21)])
def test_sizes(text, count):
    assert Check(max_bytes=text).max_bytes == count


@pytest.mark.parametrize("text", ["70 K B", "-1", True, "0"])
def test_what_is_not_a_size(text):
    with pytest.raises(ValidationError, match="expected a size"):
        Check(max_bytes=text)


def test_seeded_ids_span_their_table_and_dynamic_dimensions_vary():
    net = Net(ids=["batch", "tokens"])
    proto = net.model(net.node("Gather", "y", net.weight("table", 7, 2), net.node("Identity", "same", "ids")))
    feeds = [feed["ids"] for feed in seeded_samples(signature_of(proto)).feeds]
    assert set(np.concatenate(feeds, axis=None)) == set(range(7))
    assert all(len({ids.shape[axis] for ids in feeds}) > 1 for axis in (0, 1))


@pytest.mark.parametrize("shape", [("batch", 10), (1, 10), (8, 10), (10,)])
def test_every_sample_is_fed_exactly_once(shape):
    signature = Signature((InputSpec("x", np.dtype("float32"), shape),), {})
    samples = dataset_samples({"x": VALUES.astype(np.float64)}, signature, "data")
    np.testing.assert_equal(np.concatenate(samples.unpadded(samples.feeds, "x")), VALUES)


@pytest.mark.parametrize(
    ("arrays", "phrase"),
    [
        ({"images": VALUES}, "Did you mean 'images'?"),
        ({"image": VALUES[:, :3]}, "with shape"),
        ({"image": np.full((2, 10), 255, np.uint8)}, "after any scaling"),
    ],
)
def test_a_dataset_that_does_not_fit_is_named(arrays, phrase):
    with pytest.raises(ActionError, match=phrase):
        dataset_samples(arrays, Signature((InputSpec("image", np.dtype("float32"), (1, 10)),), {}), "data")


@pytest.mark.parametrize("only_when_fused", [False, True])
def test_the_first_node_at_which_another_runtime_goes_wrong_is_named(only_when_fused):
    def faulty(proto: onnx.ModelProto, feed):
        if not only_when_fused or "block.1" not in [output.name for output in proto.graph.output]:
            for node in proto.graph.node:
                node.op_type = "Abs" if node.name == "inner/Relu" else node.op_type
        return list(Reference(OnnxModel(proto, Path()))(feed).values())

    model = OnnxModel(residual_net().model("logits"), Path())
    assert "'inner/Relu'" in first_divergence(model, {"x": normal(2, 3, 8, 8)}, faulty, FP32)


@pytest.mark.parametrize("zeros", [(), (7,), (7, -3)])
def test_the_reference_does_not_saturate_a_product_of_two_inputs(zeros):
    """ONNX Runtime's own kernel does, on x86 without VNNI."""
    stored = [
        f"{kind} {name} = {{{n}}}" for kind, name, n in zip(("uint8", "int8"), "pq", zeros, strict=False)
    ]
    text = f"""<ir_version: 9, opset_import: ["": 20]> net (uint8[2, 64] a, int8[64, 3] b) => (int32[2, 3] y)
        <{", ".join(stored)}> {{ y = MatMulInteger({", ".join("abpq"[: 2 + len(zeros)])}) }}"""
    feed = {"a": np.full((2, 64), 255, np.uint8), "b": np.full((64, 3), 127, np.int8)}
    left, right, *_ = *zeros, 0, 0
    found = Reference(OnnxModel(onnx.parser.parse_model(text), Path()))(feed)["y"]
    assert found.tolist() == [[64 * (255 - left) * (127 - right)] * 3] * 2
