"""`mode = "weights"` and `auto` with `bits`, on a model that does not generate."""

import numpy as np
import onnx
import pytest

from modelbuild.runtime import load
from rules.support import Net, Project, normal, relative_error

#: A few inputs are far larger than the rest, so errors in their columns matter most.
SAMPLES = normal(64, 128) * np.where(np.arange(128) % 32, 1, 30).astype("float32")
ROOM = 30_000


def three_layers():
    """`loud` gives most of the result. All three have one size."""
    net = Net(x=["batch", 128])
    parts = [net.linear(name, "x", 128, 96) for name in ("first", "loud", "last")]
    net.weights["loud.weight"] *= 20
    net.node("Sum", "y", *parts)
    return net.model("y")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("weights"))
    model, data = project.add_graph("float", three_layers()), project.add_dataset("samples", x=SAMPLES)
    loose = {"data": data, "min_cosine": 0.9}
    project.add("plain", "quantize", model=model, mode="weights", check=loose)
    project.add("calibrated", "quantize", model=model, mode="weights", calibration=data, check=loose)
    project.add("auto", "quantize", model=model, mode="auto", bits=4, check=loose | {"max_bytes": ROOM})
    project.add("cramped", "quantize", model=model, mode="auto", bits=4, check={"max_bytes": 1000})
    project.add("library", "tvm_library", model=":auto", device="host", dims={"batch": 64})
    return project.make()


def error_of(built, name):
    return relative_error(built.infer(name, x=SAMPLES)["y"], built.infer("float", x=SAMPLES)["y"])


def test_weights_are_standard_four_bit_tensors(built):
    assert sum(t.data_type == onnx.TensorProto.INT4 for t in built.graph("plain").initializer) == 3
    assert built.metrics("plain")["size_ratio"] < 0.17
    assert error_of(built, "plain") < 0.1


def test_calibration_spends_precision_on_what_matters(built):
    assert error_of(built, "calibrated") < 0.5 * error_of(built, "plain")


def test_auto_keeps_the_most_sensitive_layer_at_8_bits(built):
    assert built.metrics("auto")["kept_at_8_bits"] == ["loud.weight"]
    assert built.metrics("auto")["bytes"] <= ROOM
    assert error_of(built, "auto") < 0.2 * error_of(built, "plain")
    assert "above check.max_bytes" in built.error("cramped")


def test_the_library_agrees(built):
    actual = load(built.output("library", "model.so"))(SAMPLES)["y"]
    assert relative_error(actual, built.infer("auto", x=SAMPLES)["y"]) < 0.03
