"""TorchScript and .pt2 files: as the `model` of `onnx`, and as checkpoints that are never loaded."""

import zipfile
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from modelbuild.api import BadAttribute, Planning
from modelbuild.core.attributes import Place
from modelbuild_rules.onnx.rule import Onnx
from rules.support import Project, normal, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


class Result(NamedTuple):
    scores: torch.Tensor
    pooled: torch.Tensor


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout())
        self.rnn = nn.GRU(4, 4, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, image, gain: float = 2.0):
        x = self.stem(image)
        rows = x.view(x.size(0), 4, x.size(2) * x.size(3)).transpose(1, 2)
        parts = []
        for index in range(2):
            parts.append(self.rnn(rows)[0][:, index] * gain if index else rows.sum(1) / rows.size(1))
        return Result(self.head(torch.cat(parts, 1)).softmax(-1), parts[0])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, image):
        self.seen = self.seen + 1
        return image * self.seen


class Branching(nn.Module):
    def forward(self, image):
        if image.sum() > 0:
            return image
        return -image


def net():
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project, example = Project(tmp_path_factory.mktemp("stored")), torch.ones(2, 2, 6, 6)
    project.write("net.py", "import torch\ndef load():\n    return torch.jit.load('traced.pt')\n")
    torch.jit.trace(net(), example).save(project / "traced.pt")
    torch.jit.script(net()).save(project / "scripted.pt")
    torch.jit.freeze(torch.jit.script(net())).save(project / "frozen.pt")
    torch.jit.script(Counting()).save(project / "counting.pt")
    torch.jit.script(Branching()).save(project / "branching.pt")
    torch.jit.trace(net().train(), example, check_trace=False).save(project / "training.pt")
    torch.save(net().state_dict(), project / "state.pt")
    dynamic = {"image": {0: torch.export.Dim.AUTO}, "gain": None}
    program = torch.export.export(net().stem, (example,))
    torch.export.save(program, project / "fixed.pt2")
    program = torch.export.export(Keywords(), (example,), {"gain": 3.0}, dynamic_shapes=dynamic)
    torch.export.save(program, project / "exported.pt2")

    inputs = [{"name": "image", "shape": ["batch", 2, 6, 6]}]
    for file in sorted(project.root.glob("*.pt*")):
        project.add(file.stem, "onnx", model=file.name, inputs=inputs)
    weights = project.add(
        "weights", "weights", checkpoint=project.add("file", "checkpoint", path="traced.pt")
    )
    project.add("returned", "onnx", model="net.py:load", weights=weights, inputs=inputs)
    return project.make()


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = net().stem

    def forward(self, image, *, gain):
        return {"features": self.stem(image).flatten(1) * gain}


@pytest.mark.parametrize("name", ["traced", "scripted", "frozen", "returned"])
def test_torchscript_gives_what_its_class_does_at_any_batch(built, name):
    image = normal(5, 2, 6, 6)
    outputs, expected = built.infer(name, image=image), net()(torch.tensor(image))
    for actual, wanted in zip(outputs.values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted.detach(), atol=1e-5)


def test_an_exported_program_keeps_its_constants_and_the_names_of_its_outputs(built):
    image = normal(5, 2, 6, 6)
    expected = Keywords()(torch.tensor(image), gain=3.0)["features"].detach()
    np.testing.assert_allclose(built.infer("exported", image=image)["features"], expected, atol=1e-5)


def test_a_buffer_that_changes_is_state(built):
    image, state = normal(2, 2, 6, 6), {"state.seen": np.float32([4]), "state_started": [True]}
    results = built.infer("counting", image=image, **state)
    np.testing.assert_allclose(results["output"], 5 * image)
    assert results["next_state.seen"] == 5


@pytest.mark.parametrize("name", ["traced", "scripted", "exported"])
def test_weights_and_nodes_are_named_after_the_stored_modules(built, name):
    graph = built.graph(name)
    assert "stem.0.weight" in stored(graph)
    assert "stem.0/Conv" in {node.name for node in graph.node}


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("fixed", "as float32[2, 2, 6, 6], and not as float32[any, 2, 6, 6]"),
        ("state", "Make it a `checkpoint`"),
        ("training", "in training mode"),
    ],
)
def test_a_file_that_cannot_give_its_function_says_why(built, name, phrase):
    assert phrase in built.error(name)


@pytest.mark.parametrize("attributes", [{"model": "a.pt2", "weights": ":w"}, {"model": "a.py:f"}])
def test_weights_go_with_code_alone(attributes):
    rule = Onnx.model_validate({"inputs": [{"name": "x", "shape": [1]}], **attributes})
    with pytest.raises(BadAttribute, match="`weights`"):
        rule.steps(Planning("t", Place("", ""), {}, {}, {}))


def test_a_pt2_checkpoint_gives_its_tensors_and_nothing_in_it_is_run(built, weights, tmp_path):
    trap = b"cos\nmkdir\n(V%s\ntR." % bytes(tmp_path / "ran")
    with zipfile.ZipFile(built / "fixed.pt2") as whole, zipfile.ZipFile(tmp_path / "m.pt", "w") as changed:
        for name in whole.namelist():
            is_program = "/sample_inputs/" in name or "/models/" in name
            changed.writestr(name, trap if is_program else whole.read(name))
    expected = {key: value.numpy() for key, value in net().stem.state_dict().items()}
    np.testing.assert_equal(safetensors.numpy.load(weights(tmp_path / "m.pt")), expected)
    assert not (tmp_path / "ran").exists()
