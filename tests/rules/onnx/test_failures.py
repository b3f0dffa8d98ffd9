"""A model that cannot be exported or compiled: the error has its line, the cause and a cure."""

import re
from pathlib import Path

import pytest
import torch

from rules.support import Project

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

SOURCE = """\
import numpy as np
import torch

class Net(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.gain, self.step = torch.nn.Parameter(torch.ones(1)), step

    def forward(self, x):
        x = x * self.gain
        if self.step == "branch":
            return helper(x)
        if self.step == "numpy":
            return torch.tensor(np.unwrap(np.asarray(x.detach())))
        if self.step == "operator":
            return torch.special.zeta(x.abs() + 2, 1)
        if self.step == "uncompiled":
            return x + torch.rand_like(x) * 0
        return x

def helper(x):
    return x if x.sum() > 0 else -x
"""
CASES = {
    "branch": ["net.py:12, in forward", "net.py:22, in helper\n    return x if x.sum() > 0", "torch.where"],
    "numpy": ["net.py:14, in forward", "hands a tensor to NumPy", "torch's functions"],
    "operator": [
        "net.py:16, in forward\n    return torch.special.zeta",
        "no ONNX for",
        "zeta",
        "other operators",
    ],
    "library": ["RandomUniformLike", "net.py:18, in forward\n    return x + torch.rand_like", "as an input"],
    "script": ["test_failures.py:", "if x.sum() > 0:", "torch.where"],
}


class Branching(torch.nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x
        return -x


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project, inputs = Project(tmp_path_factory.mktemp("failures")), [{"name": "x", "shape": [2, 3]}]
    project.write("net.py", SOURCE)
    torch.save({"gain": torch.ones(1)}, project / "net.pt")
    torch.jit.script(Branching()).save(project / "script.pt")
    weights = project.add("weights", "weights", checkpoint=project.add("file", "checkpoint", path="net.pt"))
    for step in ("branch", "numpy", "operator", "uncompiled", "sound"):
        project.add(step, "onnx", model="net.py:Net", args={"step": step}, weights=weights, inputs=inputs)
    project.add("script", "onnx", model="script.pt", inputs=inputs)
    project.add("library", "tvm_library", model=":uncompiled", device="host")
    project.add("sound_library", "tvm_library", model=":sound", device="host")
    return project.make()


@pytest.mark.parametrize("name", CASES)
def test_the_error_is_short_and_the_raw_trace_is_in_the_log(built, name):
    error = built.error(name)
    for phrase in CASES[name]:
        assert phrase in error
    assert len(error.splitlines()) <= 8
    log = re.search(rf"error: //:{name}: .*?log: (\S+)", built.outcome.stderr, re.S)[1]
    assert "Traceback" in Path(log).read_text()


def test_moving_lines_compiles_nothing_and_errors_follow_them(built, tmp_path):
    assert b"net.py" not in built.output("uncompiled").read_bytes()
    moved = Project(tmp_path)
    moved.cache, moved.targets = built.cache, built.targets
    for name in ("net.pt", "script.pt"):
        moved.write(name, (built / name).read_bytes())
    moved.write("net.py", "\n\n" + SOURCE)
    moved.make("library", "sound_library")
    assert moved.ran("sound", "export")
    assert moved.report("sound_library")["status"] == "cached"
    assert "net.py:20, in forward" in moved.error("library")
