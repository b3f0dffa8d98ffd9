"""The `quantize` rule, through the command line."""

import json
import os
import platform
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest

from harness import require
from modelbuild.runtime import load
from rules.support import Net, Project, infer, normal, perceptron, relative_error, residual_net, stored

IMAGES = normal(64, 3, 8, 8, seed=5)
BRIGHT = np.sign(IMAGES[:8])


def add_residual(project, seed=0):
    project.add_graph("residual", residual_net(seed).model("logits"))
    project.add_dataset("images", x=normal(64, 3, 8, 8, seed=1))
    project.add("static", "quantize", model=":residual", calibration=":images")
    project.add("dynamic", "quantize", model=":residual", mode="dynamic")
    project.add("searched", "quantize", model=":residual", calibration=":images", mode="auto")


def fragile_perceptron():
    """The same function, but one input of fc2 is so large that int8 loses all the others."""
    net = perceptron()
    net.weights["fc1.weight"][0] *= 300
    net.weights["fc1.bias"][0] *= 300
    net.weights["fc2.weight"][:, 0] /= 300
    return net.model("logits")


def embedding_net():
    net = Net(ids=["batch", 6])
    rows = net.node("Gather", "embed", net.weight("embed.weight", 512, 32), "ids")
    matrix = net.node("Transpose", "turned", net.weight("head.weight", 8, 32))
    return net.model(net.node("MatMul", "head", rows, matrix))


def recurrent_net():
    """A GRU, then an LSTM in both directions that gives only its last state. The weights are computed."""
    net = Net(x=[5, "batch", 32])
    net.weights |= {"first": np.array([0]), "second": np.array([1])}
    weights = (net.weight(f"gru.{name}", 96, 32, fan_in=32) for name in ("weight_ih", "weight_hh"))
    stacked = [net.node("Unsqueeze", f"{name}_stacked", name, "first") for name in weights]
    steps = net.node("Squeeze", "steps", net.node("GRU", "gru", "x", *stacked, hidden_size=32), "second")
    both = [net.weight(f"lstm.{name}", 2, 128, 32, fan_in=32) for name in ("weight_ih", "weight_hh")]
    net.node("LSTM", "lstm", steps, *both, hidden_size=32, direction="bidirectional")
    net.nodes[-1].output.insert(0, "")
    return net.model("lstm")


def detector():
    """Boxes in the hundreds beside scores, which come from features so faint that int8 rounds them to 0."""
    net = Net(x=["batch", 32])
    features = net.node(
        "Relu", "features", net.node("MatMul", "stem", "x", net.weight("stem.weight", 32, 48))
    )
    boxes, logits = (
        net.node("MatMul", n, features, net.weight(f"{n}.weight", 48, 4)) for n in ("box", "cls")
    )
    net.weights["stem.weight"][:, 24:] /= 1000
    net.weights["box.weight"] *= np.repeat(np.float32([[10], [0]]), 24, 0)
    net.weights["cls.weight"] *= np.repeat(np.float32([[0], [150]]), 24, 0)
    return net.model(net.node("Concat", "y", boxes, net.node("Sigmoid", "scores", logits), axis=1))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("quantize"))
    add_residual(project)
    project.tables = '[device.server]\ntriple = "x86_64-linux-gnu"\ncpu = "icelake-server"'
    static = project.targets["static"]
    for name, attributes in {
        "arm": {"device": "raspberry-pi-5"},
        "avx2": {"device": "x86-64-v3"},
        "cuda": {"device": "cuda-sm80"},
        "host": {"device": "host"},
        "portable": {"calibration": project.add_dataset("bright", x=BRIGHT)},
        "vnni": {"calibration": ":bright", "device": "server"},
        "per_tensor": {"per_channel": False, "method": "minmax"},
        "excluding": {"exclude": ["block.1", "stem.weight"]},
        "globbing": {"exclude": ["block.*", "Gemm"]},
        "mistyped": {"exclude": ["stam"]},
        "emptied": {"exclude": ["*"]},
        "oversize": {"check": {"max_bytes": "1 KB"}},
        "slow": {"check": {"max_latency_ms": 1e-6}},
        "twice": {"model": ":static"},
        "flat": {"calibration": project.add_dataset("zeros", x=np.zeros((4, 3, 8, 8), np.float32))},
        "misscaled": {
            "calibration": project.add_dataset("dim", x=IMAGES / 255),
            "check": {"data": ":images"},
        },
    }.items():
        project.add(name, **static | attributes)
    project.add("library", "tvm_library", model=":static", device="host", dims={"batch": 64})
    project.add("tables", "quantize", model=project.add_graph("embedding", embedding_net()))

    project.add("recurrent", "quantize", model=project.add_graph("cells", recurrent_net()))
    project.add("lstm_only", **project.targets["recurrent"], exclude=["gru"], per_channel=False)
    project.add("recurrent_library", "tvm_library", model=":recurrent", device="host", dims={"batch": 3})
    detecting = {"model": project.add_graph("detector", detector()), "calibration": ":rows"}
    project.add("ruined", "quantize", **detecting)
    project.add("rescued", "quantize", **detecting, mode="auto")

    fragile = {"model": project.add_graph("fragile", fragile_perceptron())}
    rows = normal(600, 32, seed=2)
    labels = infer(project / "fragile.onnx", {"x": rows})["logits"].argmax(1)
    fragile["calibration"] = project.add_dataset("rows", x=rows[:200], labels=labels[:200])
    check = {
        "data": project.add_dataset("test", x=rows[200:], labels=labels[200:]),
        "max_accuracy_drop": 0.06,
    }
    unlabelled = project.add_dataset("unlabelled", x=rows[:200])
    project.write(
        "score.py",
        """
        import numpy as np

        def closeness(outputs, reference):
            return -np.abs(outputs["logits"] - reference["logits"]).mean()
        """,
    )
    scored = {"data": ":test", "metric": "score.py:closeness", "max_accuracy_drop": 0.04}
    for name, attributes in {
        "broken": {"mode": "static"},
        "mended": {},
        "without_labels": {"calibration": unlabelled},
        "same_samples": {"calibration": ":test"},
        "uncalibrated": {"calibration": None},
        "cramped": {"check": {**check, "max_bytes": 15000}},
        "impossible": {"check": {"atol": 1e-9}},
        "broken_score": {"mode": "static", "check": scored},
        "mended_score": {"check": scored},
    }.items():
        project.add(name, "quantize", **{**fragile, "mode": "auto", "check": check, **attributes})
    return project.make()


@pytest.mark.parametrize(
    "name", ["static", "dynamic", "searched", "arm", "avx2", "cuda", "host", "per_tensor"]
)
def test_int8_is_close_to_float_on_samples_that_no_step_saw(built, name):
    assert stored(built.graph(name))["logits.weight"].dtype == np.int8
    error = relative_error(built.infer(name, x=IMAGES)["logits"], built.infer("residual", x=IMAGES)["logits"])
    assert 0 < error < 0.06


def test_the_int8_model_compiles_and_the_library_agrees(built):
    output = load(built.output("library", ""))(x=IMAGES)["logits"]
    assert relative_error(output, built.infer("static", x=IMAGES)["logits"]) < 0.02


def test_types_suit_the_device(built):
    points = {name: stored(built.graph(name))["x_zero_point"] for name in ("static", "arm", "cuda")}
    assert [point.dtype for point in points.values()] == [np.uint8, np.int8, np.int8]
    assert points["cuda"] == 0
    assert built.output("avx2").read_bytes() == built.output("static").read_bytes()
    assert stored(built.graph("per_tensor"))["stem.weight_scale"].shape == ()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs this Python on an emulated x86 processor")
def test_a_portable_model_does_not_saturate_on_x86_without_vnni(built):
    require(shutil.which("qemu-x86_64"), "qemu-x86_64, from qemu-user")
    script = textwrap.dedent("""
        import numpy, onnxruntime
        onnxruntime.disable_telemetry_events()
        sessions = [onnxruntime.InferenceSession(f"out/{name}/model.onnx") for name in ("portable", "vnni")]
        print([session.run(None, dict(numpy.load("bright.npz")))[0].tolist() for session in sessions])
    """)
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script]
    outputs = json.loads(subprocess.run(command, cwd=built.root, capture_output=True, check=True).stdout)
    portable, vnni = (relative_error(y, built.infer("residual", x=BRIGHT)["logits"]) for y in outputs)
    assert portable < 0.05 < vnni


def test_exclude_matches_whole_segments_weights_globs_and_operators(built):
    assert built.metrics("excluding")["float_layers"] == ["stem/Conv", "block.1/Conv"]
    assert built.metrics("globbing")["float_layers"] == ["block.1/Conv", "block.10/Conv", "logits/Gemm"]
    weights = stored(built.graph("excluding"))
    assert [weights[f"block.{index}.weight"].dtype for index in (1, 10)] == [np.float32, np.int8]
    assert "stem.weight" not in weights, "a float weight that batch norm changed must not keep its name"


def test_tables_and_transposed_weights_are_int8_under_their_own_names(built):
    weights, ids = stored(built.graph("tables")), np.arange(500, 512).reshape(2, 6)
    assert weights["embed.weight"].dtype == weights["head.weight"].dtype == np.int8
    assert (
        relative_error(built.infer("tables", ids=ids)["head"], built.infer("embedding", ids=ids)["head"])
        < 0.03
    )


def test_dynamic_mode_says_when_convolutions_keep_the_model_large(built):
    assert "convolutions need static mode" in built.outcome.stderr


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("mistyped", ["'stam' matches no layer", "Did you mean 'stem'?"]),
        ("emptied", ["exclude leaves no layer"]),
        ("oversize", ["above check.max_bytes = 1,000"]),
        ("slow", ["above check.max_latency_ms"]),
        ("twice", ["quantize the float32 model"]),
        ("flat", ["every value in `calibration` is the same"]),
        ("misscaled", ["relative error", "first part at node 'stem/Conv'"]),
        ("broken", ["accuracy fell from 1.0000", "first part at node 'fc2/Gemm'", "alone:\n  fc2/Gemm"]),
        ("broken_score", ["score.py:closeness fell"]),
        ("cramped", ["check holds for none", "within check.max_bytes", "alone:\n  fc2/Gemm"]),
        ("impossible", ["check holds for none", "alone:\n  fc2/Gemm"]),
    ],
)
def test_a_fault_fails_the_build_and_is_named(built, name, phrases):
    for phrase in phrases:
        assert phrase in built.error(name)


@pytest.mark.parametrize(
    ("name", "searched", "judged"),
    [
        ("mended", 200, 400),
        ("mended_score", 200, 400),
        ("without_labels", 200, 200),
        ("same_samples", 200, 200),
        ("uncalibrated", 200, 200),
    ],
)
def test_auto_leaves_only_the_sensitive_layer_in_float_and_is_judged_on_other_samples(
    built, name, searched, judged
):
    metrics = built.metrics(name)
    assert metrics["float_layers"] == ["fc2/Gemm"]
    assert (metrics["search_samples"], metrics["samples"]) == (searched, judged)


def test_bytes_are_the_same_at_another_path_hash_seed_and_thread_count(built, tmp_path):
    other = Project(tmp_path)
    add_residual(other)
    core = {min(os.sched_getaffinity(0))}
    other.make(env={"PYTHONHASHSEED": "3"}, preexec_fn=lambda: os.sched_setaffinity(0, core))
    for name in ("static", "dynamic", "searched"):
        assert other.output(name).read_bytes() == built.output(name).read_bytes()


def test_retraining_changes_only_values_and_a_new_check_repeats_only_a_search(built, tmp_path):
    other = Project(tmp_path)
    add_residual(other, seed=1)
    other.make()
    for name in ("static", "dynamic"):
        before, after = onnx.load(built.output(name)), onnx.load(other.output(name))
        assert before != after
        for tensor in (*before.graph.initializer, *after.graph.initializer):
            tensor.ClearField("raw_data")
        assert before == after

    for name in ("static", "searched"):
        other.targets[name]["check"] = {"min_cosine": 0.9}
    other.make()
    assert other.outcome.built == {"//:static", "//:searched"}
    assert other.ran("searched", "quantize")
    assert not other.ran("static", "quantize")


def test_recurrent_weights_are_int8(built):
    assert built.metrics("recurrent")["int8_layers"] == 2
    assert built.metrics("recurrent")["size_ratio"] < 0.3
    assert stored(built.graph("recurrent"))["gru.weight_hh"].dtype == np.int8
    assert built.metrics("lstm_only")["float_layers"] == ["gru/GRU"]
    x = normal(5, 3, 32)
    actual = load(built.output("recurrent_library", ""))(x=x)["lstm"]
    assert relative_error(actual, built.infer("cells", x=x)["lstm"]) < 0.03


def test_boxes_do_not_hide_that_the_scores_are_ruined(built):
    assert "columns 4-7" in built.error("ruined")
    expected, actual = (built.infer(name, x=normal(50, 32, seed=9))["y"] for name in ("detector", "rescued"))
    assert relative_error(actual[:, 4:], expected[:, 4:]) < 0.1
