"""From PyTorch to a library: the recipes for new weights and for fp16, with awkward names throughout."""

import json
import runpy

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

from harness import Workspace
from modelbuild.runtime import ModelError, load
from rules.support import infer, stored

NETS = """
import torch
from torch import nn

class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 20, 3, bias=False), nn.BatchNorm2d(20), nn.ReLU())
        self.norm = nn.BatchNorm2d(20)
        self.head = nn.Linear(20, 4)

    def forward(self, image, offset):
        pooled = self.norm(self.features(image)).mean((2, 3))
        return {"logits.0": self.head(pooled * 0.5) + offset, "pooled": pooled}

def volume():
    return nn.Sequential(nn.Conv3d(1, 1, 3, padding=1), nn.ReLU(), nn.GroupNorm(1, 1), nn.Sigmoid())
"""

BUILD_FILE = """
[target.pair.checkpoint]
rule = "checkpoint"
path = "pair.pt"

[target.pair.weights]
rule = "weights"
checkpoint = ":checkpoint"

[target.pair.onnx]
rule = "onnx"
model = "nets.py:Pair"
weights = ":weights"
inputs = [{ name = "input.1", shape = ["batch", 3, 9, 9] }, { name = "input.0", shape = ["batch", 4] }]

[target.pair.library]
rule = "tvm_library"
model = ":onnx"
device = "host"
dims = { batch = 2 }
params = "separate"

[target.volume.checkpoint]
rule = "checkpoint"
path = "volume.pt"

[target.volume.weights]
rule = "weights"
checkpoint = ":checkpoint"

[target.volume.onnx]
rule = "onnx"
model = "nets.py:volume"
weights = ":weights"
inputs = [{ name = "scan", shape = [1, 1, 96, 96, 96] }]
outputs = ["mask"]
precision = "fp16"

[target.volume.library]
rule = "tvm_library"
model = ":onnx"
device = "host"
params = "separate"
"""
IMAGE, OFFSET = (np.random.default_rng(0).standard_normal(s, np.float32) for s in ((2, 3, 9, 9), (2, 4)))


def net_of(space, name, seed=None):
    """With no seed, it is as initialized: the two batch norms then hold equal tensors."""
    torch.manual_seed(seed or 0)
    net = runpy.run_path(space / "nets.py")[name]().eval()
    for key, tensor in net.state_dict().items():
        if seed and tensor.is_floating_point():
            tensor.uniform_(0.5, 2) if "running_var" in key else tensor.normal_(0, 0.5)
    return net


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    space = Workspace(folder / "workspace", folder / "cache")
    space.write("buildfile.toml", BUILD_FILE)
    space.write("nets.py", NETS)
    torch.save(net_of(space, "Pair").state_dict(), space / "pair.pt")
    torch.save(net_of(space, "volume").state_dict(), space / "volume.pt")
    return space


@pytest.fixture(scope="module")
def first(space):
    return space.build("//pair:library", "//volume:onnx", "//volume:library")


def assert_matches(model, net):
    with torch.no_grad():
        expected = net(torch.from_numpy(IMAGE), torch.from_numpy(OFFSET))
    actual = model(**{"input.0": OFFSET, "input.1": IMAGE})
    assert list(actual) == ["logits.0", "pooled"]
    for name, array in actual.items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-3, atol=1e-4)


def test_names_reach_the_manifest_and_parameters_keep_their_values(space, first):
    manifest = json.loads((space / "out/pair/library/manifest.json").read_text())
    state = {k: v for k, v in net_of(space, "Pair").state_dict().items() if v.is_floating_point()}
    assert [tensor["name"] for tensor in manifest["inputs"]] == ["input.1", "input.0"]
    assert {tensor["name"] for tensor in manifest["parameters"]} == state.keys()
    assert not {tensor["name"] for tensor in manifest["constants"]} & state.keys()
    for name, array in safetensors.numpy.load_file(space / "out/pair/library/params.safetensors").items():
        np.testing.assert_array_equal(array, state[name])


def test_set_params_gives_what_pytorch_gives_even_for_folded_parameters(space, first):
    model, net = load(space / "out/pair/library"), net_of(space, "Pair", seed=1)
    model.set_params(net.state_dict())
    assert_matches(model, net)
    net.features[1].running_var *= 3
    model.set_params({"features.1.running_var": net.features[1].running_var.numpy()})
    assert_matches(model, net)
    with pytest.raises(ModelError, match="no parameter 'p0'"):
        model.set_params({"p0": IMAGE})


def test_retraining_remakes_only_the_parameters(space, first):
    net = net_of(space, "Pair", seed=2)
    torch.save(net.state_dict(), space / "pair.pt")
    second = space.build("//pair:library")
    before, after = (outcome.targets["//pair:library"]["files"] for outcome in (first, second))
    assert [name for name in before if before[name] != after[name]] == ["params.safetensors"]
    assert [outcome.metrics("//pair:library")["compiled"] for outcome in (first, second)] == [1, 0]
    assert_matches(load(space / "out/pair/library"), net)


def test_fp16_group_norm_over_a_large_volume_has_one_input_and_no_nan(space, first):
    exported = space / "out/volume/onnx/model.onnx"
    onnx.checker.check_model(exported, full_check=True)
    graph = onnx.load(exported).graph
    assert [(v.name, v.type.tensor_type.elem_type) for v in graph.input] == [("scan", onnx.TensorProto.FLOAT)]
    assert stored(graph)["0.weight"].dtype == np.float16
    model = load(space / "out/volume/library")
    assert model.input_names == ["scan"]
    scan = np.random.default_rng(1).standard_normal((1, 1, 96, 96, 96), np.float32)
    with torch.no_grad():
        expected = net_of(space, "volume")(torch.from_numpy(scan)).numpy()
    for outputs in (infer(exported, {"scan": scan}), model(scan=scan)):
        assert outputs["mask"].dtype == np.float32
        assert np.abs(outputs["mask"] - expected).max() < 2e-3


def test_an_fp16_library_takes_the_float32_state_dict_unless_it_overflows(space, first):
    model, net = load(space / "out/volume/library"), net_of(space, "volume", seed=1)
    model.set_params(net.state_dict())
    with pytest.raises(ModelError, match=r"'0\.bias' has values beyond the range of float16"):
        model.set_params({"0.bias": np.array([1e6], np.float32)})
    scan = np.random.default_rng(2).standard_normal((1, 1, 96, 96, 96), np.float32)
    with torch.no_grad():
        assert np.abs(model(scan=scan)["mask"] - net(torch.from_numpy(scan)).numpy()).max() < 2e-3
