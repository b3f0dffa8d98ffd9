"""`modelbuild inspect`, in a folder that has no build file."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from modelbuild.runtime.api import Device, Manifest, Tensor


def facts(workspace, path):
    return json.loads(workspace.run("inspect", "--json", path).stdout)


def test_a_training_checkpoint(workspace):
    state = {"module._orig_mod.fc.weight": torch.ones(2, 3, dtype=torch.bfloat16)}
    optimizer = {"state": {0: {"exp_avg": torch.ones(9)}}, "param_groups": []}
    ema = {"fc.weight": torch.ones(2, 3), "fc.bias": torch.ones(2, device="meta")}
    torch.save({"model": state, "ema": ema, "optimizer": optimizer, "epoch": 7}, workspace / "a.pt")
    found = facts(workspace, "a.pt")
    assert (found["kind"], found["entries"], found["not_weights"]) == (
        "checkpoint",
        {"epoch": "7"},
        ["optimizer"],
    )
    model, averaged = found["sets"]["model"], found["sets"]["ema"]
    assert model["tensors"] == [{"name": "module._orig_mod.fc.weight", "dtype": "bfloat16", "shape": [2, 3]}]
    assert (model["parameters"], model["bytes"], model["wrappers_to_strip"]) == (
        6,
        12,
        ["_orig_mod", "module"],
    )
    assert "'fc.bias' has no values" in averaged["problems"][0]
    assert [path.name for path in workspace.root.iterdir()] == ["a.pt"]


def test_long_tables_are_cut_and_names_stay_text(workspace):
    state = {"\x1b[2J\n.weight": torch.ones(1)} | {f"layer{n}.weight": torch.ones(4, 5) for n in range(39)}
    torch.save(state, workspace / "a.pt")
    shown = workspace.run("inspect", "a.pt").stdout
    assert "\x1b" not in shown and r"\x1b[2J\n.weight" in shown
    assert "float32  [4, 5]" in shown and "and 10 more" in shown and "layer38" not in shown
    assert "layer38" in workspace.run("inspect", "--all", "a.pt").stdout


def test_an_onnx_model_with_external_data(workspace):
    image = helper.make_tensor_value_info("input.1", onnx.TensorProto.FLOAT, ["batch", None, 4])
    result = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    weight = numpy_helper.from_array(np.ones((4, 2), np.float32), "w")
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["input.1", "w"], ["y"])], "g", [image], [result], [weight]
    )
    (workspace / "export").mkdir()
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])
    onnx.save(
        model, workspace / "export/m.onnx", save_as_external_data=True, location="w.data", size_threshold=0
    )
    (workspace / "export/w.data").unlink()
    found = facts(workspace, "export")
    assert found["inputs"] == [{"name": "input.1", "dtype": "float32", "shape": ["batch", None, 4]}]
    assert (found["opsets"], found["operators"]) == ({"ai.onnx": 13}, [{"name": "MatMul", "count": 1}])
    assert (found["parameters"], found["problems"]) == (8, ["w.data is missing"])
    workspace.write("cut.onnx", (workspace / "export/m.onnx").read_bytes()[:40])
    assert "truncated" in workspace.run("inspect", "cut.onnx", code=1).stderr


def test_a_library_is_described_without_being_loaded(workspace):
    library = workspace.write("lib/model.so", b"\x7fELF, but no loader would take it")
    assert "no manifest.json" in workspace.run("inspect", library, code=1).stderr
    device = Device("board", "aarch64-linux-gnu", "cortex-a76", (), 4, "2.28", ())
    image, weight = Tensor("image", (1, 28), "float32"), Tensor("fc.weight", (2, 28), "int8")
    manifest = Manifest(device, (image,), (), "embedded", (weight,), (), 3, 1, library.stat().st_size, "0.27")
    manifest.write(library.parent)
    shown = workspace.run("inspect", library).stdout
    assert "cortex-a76" in shown and "image  [1, 28]  float32" in shown and "fc.weight" in shown
    assert facts(workspace, "lib")["kernels_tuned"] == 1
    library.write_bytes(b"\x7fELF of another build")
    assert "is not the model.so that the manifest" in workspace.run("inspect", library, code=1).stderr


@pytest.mark.parametrize(
    ("name", "code", "words"), [("best.pt", 1, "git-LFS pointer"), ("bets.pt", 2, "Did you mean 'best.pt'")]
)
def test_a_file_that_cannot_be_shown(name, code, words, workspace):
    workspace.write("best.pt", "version https://git-lfs.github.com/spec/v1\n")
    assert words in workspace.run("inspect", name, code=code).stderr
