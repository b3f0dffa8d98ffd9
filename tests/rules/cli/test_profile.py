"""`modelbuild bench --profile`. The machine decides the times, so only what they are set against is exact."""

import json

import pytest

from modelbuild_rules.cli.bench.layers import profile_table
from modelbuild_rules.cli.bench.steps import Profile
from modelbuild_rules.shared.contracts import from_json
from rules.support import Project, residual_net

MARKUP = "<script>head"


def network(seed):
    net = residual_net(seed)
    net.nodes[-1].name = f"/{MARKUP}/Gemm"
    return net.model("logits")


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("profile"))
    model = project.add_graph("model", network(0))
    project.add(
        "library", "tvm_library", model=model, device="host", dims={"batch": {"max": 4}}, params="separate"
    )
    flags = ["--profile", "--json", "--dim", "batch=3", "--seconds", 0.1, "--threads", 1, "--no-openvino"]
    return project, json.loads(project.make().run("bench", ":library", *flags).stdout)


def test_layers_have_their_modules_names_and_their_work_at_the_size_that_ran(profiled):
    document = profiled[1]
    assert list(document["runtimes"]) == ["modelbuild", "onnxruntime"]
    products = {each["name"]: each for each in document["profile"]["layers"] if each["operations"]}
    assert {name: layer["operations"] for name, layer in products.items()} == {
        "stem": 2 * 3 * 8 * 8 * 16 * 27,
        "block.1": 2 * 3 * 4 * 4 * 16 * 144,
        "block.10": 2 * 3 * 4 * 4 * 16 * 144,
        MARKUP: 2 * 3 * 256 * 10,
    }
    assert products["block.10"]["nodes"] == ["block.10/Conv", "sum/Add", "joined/Relu"]
    (pool,) = (layer for layer in document["profile"]["layers"] if layer["name"] == "pool")
    assert (pool["bytes"], pool["bound"]) == (4 * 3 * 16 * (64 + 16), "memory")


def test_shares_follow_from_the_times_and_the_peaks(profiled):
    profile = profiled[1]["profile"]
    assert sum(layer["ms"] for layer in profile["layers"]) == pytest.approx(profile["ms"], rel=0.01)
    for layer in profile["layers"]:
        arithmetic = layer["operations"] / (profile["peak"]["fp32_gops"] * 1e6 * layer["ms"])
        assert layer["share_of_peak"] >= arithmetic - 0.002
        assert layer["bound"] == "memory" or layer["share_of_peak"] == pytest.approx(arithmetic, abs=0.002)
    lines = profile_table(from_json(Profile, profile)).splitlines()
    assert any(line.startswith("4 × contraction") for line in lines)


def test_the_report_draws_it_until_the_library_changes(profiled):
    project = profiled[0]
    assert b"model_timings" not in project.output("library", "model.so").read_bytes()
    page = project.run("report", ":library", "-o", "-").stdout
    assert "Profile of //:library" in page and "block.10" in page
    assert "&lt;script&gt;head" in page and MARKUP not in page
    project.add_graph("model", network(1))
    assert "Profile of" not in project.make().run("report", ":library", "-o", "-").stdout
