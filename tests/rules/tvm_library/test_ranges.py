"""Ranged dimensions through the command line: from a PyTorch model to tuned and bundled libraries."""

import json
import subprocess
import tarfile

import numpy as np
import pytest
import torch

from harness import Workspace
from modelbuild.runtime import load

NET = """
import numpy as np, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(50, 64), nn.Linear(64, 64)

    def forward(self, ids):
        x = self.table(ids)
        h = self.mix((x @ x.transpose(1, 2) / 64).softmax(-1) @ x)
        low = x < 0
        h[low] = x[low] * 2
        h[x[..., 0] > 0.5] = -1.0
        return {"states": h, "early": x[ids < 10]}

class Unrolled(Net):
    def forward(self, ids):
        return sum(self.table(ids[:, n]) for n in range(int(ids.shape[1])))

def sentences():
    for length in (3, 17, 17, 40, 1, 9):
        yield {"ids": np.random.randint(0, 50, length)}
"""
BUILD_FILE = """
[target]
checkpoint = { rule = "checkpoint", path = "net.pt" }
weights = { rule = "weights", checkpoint = ":checkpoint" }
data = { rule = "dataset", loader = "net.py:sentences" }
int8 = { rule = "quantize", model = ":onnx", calibration = ":data" }
tuned = { rule = "tvm_tune", model = ":onnx", device = "host", trials = 4, DIMS }
host = { rule = "tvm_library", model = ":onnx", device = "host", schedules = ":tuned", DIMS }
small = { rule = "tvm_library", model = ":int8", device = "wasm", check.data = ":data", DIMS }
release = { rule = "bundle", targets = [":host", ":small"] }
onnx = { rule = "onnx", model = "net.py:Net", weights = ":weights", INPUTS }
unrolled = { rule = "onnx", model = "net.py:Unrolled", weights = ":weights", INPUTS }
"""
DIMS = "dims = { batch = 1, sequence = { max = 48, typical = 12 } }"
INPUTS = 'inputs = [{ name = "ids", shape = ["batch", "sequence"], dtype = "int64" }]'


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    folder, scope = tmp_path_factory.mktemp("ranges"), {}
    space = Workspace(folder / "workspace", folder / "cache")
    space.write("net.py", NET)
    space.write("buildfile.toml", BUILD_FILE.replace("DIMS", DIMS).replace("INPUTS", INPUTS))
    exec(NET, scope)
    torch.manual_seed(0)
    space.net = scope["Net"]().requires_grad_(False)
    torch.save(space.net.state_dict(), space / "net.pt")
    space.first = space.build("-k", "//...", code=1)
    return space


def test_one_library_follows_pytorch_at_any_length_and_says_where_it_was_checked(space):
    checked = space.first.metrics("//:host")["sizes_checked"]["sequence"]
    assert {1, 12, 48} < set(checked) and any(size % 2 for size in checked[1:])
    model = load(space / "out/host")
    for ids in ([[20]], [[3, 20, 4, 49, 0]], [list(range(48))]):
        for name, expected in space.net(torch.tensor(ids)).items():
            np.testing.assert_allclose(model(np.array(ids))[name], expected, atol=1e-5, strict=True)


def test_samples_of_different_lengths_calibrate_and_check(space):
    assert space.first.metrics("//:small")["samples"] == space.first.metrics("//:int8")["samples"] == 6


def test_tuning_measures_ranged_kernels_once(space):
    assert space.first.metrics("//:tuned")["trials"] > 0
    torch.save({key: value * 1.01 for key, value in space.net.state_dict().items()}, space / "other.pt")
    other = space.copy(space.root.with_name("retrained"), space.cache)
    other.edit("buildfile.toml", "net.pt", "other.pt")
    assert other.build("//:tuned").metrics("//:tuned")["trials"] == 0


def test_an_export_that_fixes_a_dimension_fails_and_names_it(space):
    assert (
        "'sequence' is declared dynamic, but the export fixed it"
        in space.first.targets["//:unrolled"]["error"]
    )


def test_the_bundles_programs_take_sizes(space, tmp_path):
    with tarfile.open(space / "out/release/release.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    np.array([1, 20, 2, 30, 40]).tofile(tmp_path / "ids")
    (tmp_path / "sizes").write_text("3\r\n2")
    for start in (["release/host/{}"], ["node", "release/small/{}.mjs"]):
        selftest, example = ([word.format(name) for word in start] for name in ("selftest", "example"))
        assert subprocess.check_output(selftest, cwd=tmp_path, text=True).endswith("passed\n")
        printed = subprocess.check_output([*example, "sizes", "ids", "a", "b"], cwd=tmp_path, text=True)
        assert printed == "[1,3,64] [2,64]\n[1,2,64] [0,64]\n"


def test_javascript_tells_sizes_by_lengths(space):
    script = """
        const model = await (await import("./model.mjs")).load();
        console.log(model.run({ ids: [1, 2, 30] }).states.length, JSON.stringify(model.shapes.early));
        try { model.run({ ids: new BigInt64Array(49) }); } catch (error) { console.log(error.message); }
    """
    said = subprocess.check_output(["node", "--input-type=module", "-e", script], cwd=space / "out/small")
    assert said.decode().splitlines() == ["192 [2,64]", "sequence is 49, but the model takes 1 to 48"]


def test_run_and_bench_take_sizes_and_datasets(space):
    np.savez(space / "one.npz", ids=[[1, 2, 30]])
    assert "early: float32[2, 64]" in space.run("run", "//:host", "--input", "one.npz").stdout
    np.savez(space / "long.npz", ids=np.zeros((1, 49), int))
    assert "takes 1 to 48" in space.run("run", "//:host", "--input", "long.npz", code=2).stderr
    bench = ["bench", "//:host", "--json", "--no-pytorch", "--seconds", "0.1"]
    assert json.loads(space.run(*bench, "--dim", "sequence=7").stdout)["inputs"] == {"ids": [1, 7]}
    assert json.loads(space.run(*bench, "--data", "//:data").stdout)["inferences"] == 6


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("{ typical = 3 }", "max"),
        ("{ max = 8, typical = 9 }", "outside the range"),
        ("{ max = 50, multiple_of = 16 }", "Did you mean 48 or 64"),
        ("{ maximum = 8 }", "max"),
    ],
)
def test_a_wrong_range_is_a_build_file_error(space, tmp_path, table, message):
    copy = space.copy(tmp_path / "copy")
    copy.edit("buildfile.toml", "{ max = 48, typical = 12 }", table)
    said = copy.run("build", "-n", "//:host", code=2).stderr
    assert message in said and "buildfile.toml:" in said
