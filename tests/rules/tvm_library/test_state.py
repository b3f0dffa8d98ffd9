"""Libraries that feed outputs back to inputs."""

import numpy as np
import pytest
import torch

from modelbuild.runtime import load
from rules.support import Net, Project, infer, normal

SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self, grows=False):
        super().__init__()
        self.grows, self.c = grows, torch.nn.Conv1d(2, 2, 3)
        self.register_buffer("history", torch.randn(1, 2, 2))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, chunk):
        joined = torch.cat([self.history, chunk], 2)
        if self.grows:
            self.history = joined
        else:
            self.history.copy_(joined[:, :, -2:])
        self.calls = self.calls + 1
        return self.c(joined)[..., -4:] * torch.where(self.calls > 40, 2.0, 1.0)
"""


def recurrent():
    net = Net(x=["batch", 6], h=["batch", 5])
    joined = net.node("Add", "sum", net.linear("from_x", "x", 6, 5), net.linear("from_h", "h", 5, 5))
    net.linear("y", net.node("Tanh", "next", joined), 5, 3)
    return net.model("next", "y")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("state"))
    cell = {"model": project.add_graph("cell", recurrent()), "device": "host", "dims": {"batch": 2}}
    project.add("fed", "tvm_library", **cell, state={"h": "next"}, params="separate")
    project.add("misspelt", "tvm_library", **cell, state={"h": "nxet"})
    project.add("misshapen", "tvm_library", **cell, state={"h": "y"})
    project.add("ranged", "tvm_library", **cell | {"dims": {"batch": {"max": 4}}}, state={"h": "next"})

    project.write("net.py", SOURCE)
    exec(SOURCE, scope := {})
    project.net = scope["Net"]().eval()
    torch.save(project.net.state_dict(), project / "net.pt")
    weights = project.add(
        "weights", "weights", checkpoint=project.add("checkpoint", "checkpoint", path="net.pt")
    )
    export = {"model": "net.py:Net", "weights": weights, "inputs": [{"name": "chunk", "shape": [1, 2, 4]}]}
    chunks = {"data": project.add_dataset("chunks", chunk=normal(5, 2, 4))}
    graph = project.add("onnx", "onnx", **export, check=chunks)
    project.add("buffers", "tvm_library", model=graph, device="host", check=chunks)
    project.add("grows", "onnx", **export, args={"grows": True})
    return project.make()


def test_each_instance_has_its_own_state(built):
    models = [load(built.output("fed", "model.so")) for _ in range(2)]
    assert (models[0].input_names, models[0].output_names) == (["x"], ["y"])
    for calls in (3, 2):
        states = [np.zeros((2, 5), "float32")] * 2
        for call in range(2 * calls):
            x, turn = normal(2, 6, seed=call), call % 2
            expected = infer(built.output("cell"), {"x": x, "h": states[turn]})
            np.testing.assert_allclose(models[turn](x)["y"], expected["y"], atol=1e-5)
            states[turn] = expected["next"]
        for model in models:
            model.reset()
    assert built.metrics("fed")["calls_checked"] > 20


def test_buffers_that_forward_changes_are_state_from_their_loaded_values(built):
    model = load(built.output("buffers", "model.so"))
    assert (model.input_names, model.output_names) == (["chunk"], ["output"])
    for call in range(45):
        chunk = normal(1, 2, 4, seed=call)
        np.testing.assert_allclose(model(chunk)["output"], built.net(torch.tensor(chunk)).detach(), atol=1e-5)


def test_what_cannot_be_state_is_refused(built):
    assert "Did you mean 'next'" in built.error("misspelt")
    assert "float32[2, 5], but the output 'y' is float32[2, 3]" in built.error("misshapen")
    assert "give batch one size" in built.error("ranged")
    assert "'history', which changes its shape" in built.error("grows")
