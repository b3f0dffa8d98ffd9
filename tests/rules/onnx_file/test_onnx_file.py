"""The `onnx_file` rule, and models that are a set of files."""

import numpy as np
import onnx
import pytest
from onnx import helper

from modelbuild_rules.quantize.arithmetic import PORTABLE
from modelbuild_rules.quantize.quantizer import Quantizer, Scheme
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.graphs import files
from rules.support import Net, Project, infer, normal, perceptron, relative_error, residual_net


def old_model():
    """Opset 9 lists weights among the inputs, and its Softmax flattens all axes after the first."""
    net = Net(**{"input.1": [None, 3, 4, 4]})
    proto = net.model(net.node("Softmax", "y", net.conv("conv", "input.1", 3, 2)), opset=9)
    proto.ir_version = 3
    proto.graph.input.extend(
        helper.make_tensor_value_info(t.name, 1, t.dims) for t in proto.graph.initializer
    )
    return proto


def save_apart(project, name, seed=0):
    (project / name).mkdir(exist_ok=True)
    (project / name / "tensors.bin").unlink(missing_ok=True)
    path = project / name / "net.onnx"
    onnx.save(perceptron(seed).model("logits"), path, save_as_external_data=True, location="tensors.bin")
    project.add(name, "onnx_file", path=f"{name}/net.onnx")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("onnx_file"))
    project.add_graph("old", old_model())
    project.add_graph("whole", perceptron().model("logits"))
    for name in ("apart", "lost", "short"):
        save_apart(project, name)
    (project / "lost/tensors.bin").unlink()
    project.write("short/tensors.bin", bytes(100))
    for name, content in {
        "cut": (project / "whole.onnx").read_bytes()[:5000],
        "pointer": b"version https://git-lfs.github.com/spec/v1\n",
    }.items():
        project.write(f"{name}.onnx", content)
        project.add(name, "onnx_file", path=f"{name}.onnx")
    net = Net(x=["batch", "width"])
    narrow = net.model(net.linear("y", "x", 5, 2))
    project.add_graph("guessed", narrow)
    project.add("sized", "quantize", model=project.add_graph("told", narrow, dims={"width": 5}))
    return project.make()


def test_an_old_opset_is_upgraded_with_its_names_and_meaning(built):
    assert [value.name for value in built.graph("old").input] == ["input.1"]
    assert (built.metrics("old")["original_opset"], built.metrics("old")["opset"]) == (9, 17)
    feed = {"input.1": normal(5, 3, 4, 4)}
    np.testing.assert_allclose(
        built.infer("old", **feed)["y"], infer(built / "old.onnx", feed)["y"], atol=1e-6
    )


def test_dims_reach_the_checks_of_later_stages(built):
    assert built.metrics("sized")["cosine"] > 0.99


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("lost", "tensors.bin, which is missing"),
        ("short", "tensors.bin is cut short"),
        ("cut", "is not an ONNX model, or is cut short"),
        ("pointer", "git lfs pull"),
        ("guessed", "set `dims` or check.data"),
    ],
)
def test_a_bad_file_is_named(built, name, phrase):
    assert phrase in built.error(name)


def test_external_data_gives_the_same_bytes_and_is_in_the_key(built):
    assert built.report("apart")["files"] == built.report("whole")["files"]
    graph = (built / "apart/net.onnx").read_bytes()
    save_apart(built, "apart", seed=1)
    built.write("apart/net.onnx", graph)
    assert built.make().outcome.built == {"//:apart"}
    assert built.report("apart")["files"] != built.report("whole")["files"]


def test_a_model_past_the_limit_is_a_file_set_that_runs_and_quantizes(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "INLINE_LIMIT", 2000)
    feed = {"x": normal(4, 3, 8, 8)}
    expected = Reference(files.OnnxModel(residual_net().model("logits"), tmp_path))(feed)["logits"]
    files.OnnxModel(residual_net().model("logits"), tmp_path).write(tmp_path)
    np.testing.assert_allclose(infer(tmp_path / files.MODEL, feed)["logits"], expected, atol=1e-5)

    (out := tmp_path / "int8").mkdir()
    quantizer = Quantizer(files.OnnxModel.read(tmp_path), PORTABLE, [], lambda: [feed], tmp_path)
    quantizer.build(Scheme("minmax", per_channel=True)).write(out)
    assert (out / files.DATA).exists()
    assert relative_error(infer(out / files.MODEL, feed)["logits"], expected) < 0.05
