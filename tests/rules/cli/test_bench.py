"""`modelbuild bench`."""

import json
import multiprocessing
import threading
import time

import numpy as np
import pytest
import safetensors.numpy

from modelbuild.api import ActionError
from modelbuild_rules.cli.bench.command import table
from modelbuild_rules.cli.bench.steps import BenchResults
from modelbuild_rules.cli.bench.turns import take_turns
from modelbuild_rules.shared.contracts import from_json

BUILD_FILE = """
[workspace]
[target.checkpoint]
rule = "checkpoint"
path = "linear.safetensors"
[target.weights]
rule = "weights"
checkpoint = ":checkpoint"
[target.onnx]
rule = "onnx"
model = "torch.nn:Linear"
args = { in_features = 8, out_features = 4 }
weights = ":weights"
inputs = [{ name = "x", shape = ["batch", 8] }]
[target.library]
rule = "tvm_library"
model = ":onnx"
device = "host"
dims = { batch = 3 }
"""


def test_a_library_beside_its_peers(workspace):
    workspace.write("buildfile.toml", BUILD_FILE)
    weights = {"weight": np.eye(4, 8, dtype=np.float32), "bias": np.ones(4, np.float32)}
    workspace.write("linear.safetensors", safetensors.numpy.save(weights))
    figures = json.loads(
        workspace.run("bench", ":library", "--json", "--threads", 1, "--seconds", 0.1).stdout
    )
    assert (figures["label"], figures["threads"], figures["inputs"]) == ("//:library", 1, {"x": [3, 8]})
    assert list(figures["runtimes"]) == ["modelbuild", "onnxruntime", "openvino", "pytorch"]
    assert all(min(found.values()) > 0 for found in figures["runtimes"].values())
    ours = figures["runtimes"]["modelbuild"]
    assert ours["size_bytes"] == workspace.build(":library").metrics("//:library")["bytes"]
    assert ours["peak_memory_bytes"] < figures["runtimes"]["pytorch"]["peak_memory_bytes"]

    ours["ratio"], figures["runtimes"]["openvino"]["ratio"] = 0.9, 0.6
    assert "OpenVINO wins: this library takes 1.50" in table(":library", from_json(BenchResults, figures))
    figures["runtimes"]["openvino"]["ratio"] = 2
    for ratio, verdict in (1.3, "ONNX Runtime wins"), (0.7, "This library wins"), (1.01, "within 2%"):
        ours["ratio"] = ratio
        assert verdict in table(":library", from_json(BenchResults, figures))
    assert "Name a library" in workspace.run("bench", ":weights", code=2).stderr
    assert "Name a tvm_library" in workspace.run("bench", ":onnx", "--profile", code=2).stderr
    np.savez(workspace / "wrong.npz", x=np.zeros((2, 5), np.float32))
    assert "--input holds 'x'" in workspace.run("bench", ":onnx", "--input", "wrong.npz", code=2).stderr


def test_a_spinning_runtime_stands_still_during_the_others_turn():
    spins, moved = multiprocessing.RawValue("q"), multiprocessing.RawValue("q")

    def spinner():
        def spin():
            while True:
                spins.value += 1

        threading.Thread(target=spin, daemon=True).start()
        return lambda: time.sleep(0.01)

    def watcher():
        def watch():
            before = spins.value
            time.sleep(0.01)
            moved.value += spins.value != before

        return watch

    timings = take_turns({"spinner": spinner, "watcher": watcher}, 0.1)
    assert spins.value > 0 and len(timings["watcher"].rounds) >= 3
    assert moved.value == 0


def test_a_runtime_that_fails_is_named(capsys):
    assert list(take_turns({"fine": lambda: int, "peer": lambda: 1 / 0}, 0.1, ["peer"])) == ["fine"]
    assert "peer failed: division by zero. It is left out" in capsys.readouterr().out
    with pytest.raises(ActionError, match="broken failed: division by zero"):
        take_turns({"fine": lambda: int, "broken": lambda: 1 / 0}, 0.1)
