"""modelbuild.runtime on real libraries."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from onnx import helper

from modelbuild.runtime import ModelError, load, processor
from rules.libraries import FLOAT, build, classifier, classify, feed_of, model_of, weights_for

pytestmark = pytest.mark.slow

FEED = feed_of(2)
X = FEED["input.1"]


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    return build(classifier(), tmp_path_factory.mktemp("embedded"))


@pytest.fixture(scope="module")
def separate(tmp_path_factory):
    return build(classifier(), tmp_path_factory.mktemp("separate"), separate=True)


@pytest.fixture
def copy(separate, tmp_path):
    return shutil.copytree(separate, tmp_path / "copy")


def assert_classifies(model, weights, feed=FEED):
    np.testing.assert_allclose(model(**feed)["scores"], classify(feed, weights), atol=1e-5)


def python(script, *args):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", script, *args]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_declared_names_and_order_hold(embedded):
    model = load(embedded / "model.so")
    assert (model.input_names, model.output_names) == (["input.1", "input.0"], ["scores", "best"])
    assert_classifies(model, weights_for(0))
    by_position = model(FEED["input.1"], FEED["input.0"])
    assert list(by_position["best"]) == list(classify(FEED, weights_for(0)).argmax(1))


def test_strided_inputs_are_read_by_value_and_results_are_the_callers_own(embedded):
    model = load(embedded)
    first = model(**{name: np.asfortranarray(array) for name, array in FEED.items()})
    model(**feed_of(2, seed=1))
    np.testing.assert_allclose(first["scores"], classify(FEED, weights_for(0)), atol=1e-5)


@pytest.mark.parametrize(
    ("positional", "named", "message"),
    [
        ((), {"input_1": X, "input.0": X}, r"no input 'input_1'. Did you mean 'input.1'"),
        ((X,), {}, "no value was given for the input 'input.0'"),
        ((X, X, X), {}, "3 inputs were given"),
        ((X,), {"input.1": X}, "both by position and by name"),
        ((X, X[:1]), {}, r"'input.0' has shape \[1, 8\], but the library was built for \[2, 8\]"),
        ((X.astype("float64"), X), {}, "'input.1' is float64, but the library takes float32"),
        ((X.astype(">f4"), X), {}, "takes float32"),
    ],
)
def test_a_wrong_call_is_named(embedded, positional, named, message):
    with pytest.raises(ModelError, match=message):
        load(embedded)(*positional, **named)


def test_any_subset_of_parameters_can_be_set_in_any_order(separate):
    model, other, current = load(separate), load(separate), weights_for(0)
    random = np.random.default_rng(0)
    for seed in range(1, 20):
        changed = {name: value for name, value in weights_for(seed).items() if random.random() < 0.5}
        model.set_params(changed)
        current |= {name: value.copy() for name, value in changed.items()}
        for value in changed.values():
            value[...] = np.nan
        assert_classifies(model, current)
    assert_classifies(other, weights_for(0))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"fc.wieght": X}, "no parameter 'fc.wieght'. Did you mean 'fc.weight'"),
        ({"input.0": X}, "no parameter 'input.0'"),
        ({"fc.num_batches_tracked": 3}, "no parameter"),
        ({"fc.weight": np.zeros((5, 8), "float32")}, r"shape \[5, 8\]"),
        ({"fc.weight": np.zeros((8, 5), "int32")}, "is int32"),
    ],
)
def test_a_refused_change_changes_nothing(separate, wrong, message):
    model = load(separate)
    with pytest.raises(ModelError, match=message):
        model.set_params({"fc.bias": weights_for(1)["fc.bias"], **wrong})
    model.set_params({})
    assert_classifies(model, weights_for(0))


def test_embedded_parameters_and_constants_cannot_be_set(embedded, tmp_path):
    with pytest.raises(ModelError, match='params = "separate"'):
        load(embedded).set_params(weights_for(1))
    nodes = [helper.make_node("Reshape", ["x", "shape"], ["y"])]
    reshape = model_of(nodes, [("x", FLOAT, [6])], [("y", FLOAT, [2, 3])], {"shape": np.array([2, 3])})
    model = load(build(reshape, tmp_path, separate=True, batch=None))
    assert model(x=np.arange(6, dtype="float32"))["y"].tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ModelError, match="'shape' is a constant"):
        model.set_params({"shape": np.array([3, 2])})


def test_a_library_rebuilt_at_the_same_path_is_the_new_one(tmp_path):
    before = load(build(classifier(0), tmp_path / "out"))
    shutil.rmtree(tmp_path / "out")
    after = load(build(classifier(1), tmp_path / "out"))
    assert_classifies(after, weights_for(1))
    assert_classifies(before, weights_for(0))


def test_a_library_for_another_machine_is_refused(embedded, tmp_path, monkeypatch):
    with pytest.raises(ModelError, match=r"'raspberry-pi-5' and cannot run here: it is for aarch64"):
        load(build(classifier(), tmp_path, "raspberry-pi-5"))
    features = processor.features()
    monkeypatch.setattr(processor, "features", lambda: features - {"avx2"})
    with pytest.raises(ModelError, match="lacks avx2"):
        load(embedded)


def _edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _save_parameters(folder, values):
    safetensors.numpy.save_file(values, folder / "params.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "Give the output folder"),
        (lambda f: os.truncate(f / "model.so", 4096), "cut short"),
        (lambda f: (f / "model.so").write_bytes(bytes((f / "model.so").stat().st_size)), "cannot be loaded"),
        (lambda f: os.truncate(f / "manifest.json", 50), "is damaged"),
        (lambda f: _edit_manifest(f, version=4), "is version 4"),
        (lambda f: _edit_manifest(f, tvm="0.1", symbol=None), "needs apache-tvm 0.1"),
        (lambda f: (f / "params.safetensors").unlink(), "does not hold this library's parameters"),
        (lambda f: os.truncate(f / "params.safetensors", 200), "does not hold"),
        (lambda f: _save_parameters(f, {"fc.bias": X}), "does not hold"),
        (lambda f: _save_parameters(f, weights_for(0) | {"extra": X}), "no parameter 'extra'"),
    ],
)
def test_damaged_files_are_named(copy, damage, message):
    damage(copy)
    with pytest.raises(ModelError, match=message):
        load(copy)


def test_threads_can_share_a_model(embedded):
    model = load(embedded)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: assert_classifies(model, weights_for(0), feed_of(2, seed)), range(100)))


def test_it_stands_apart_and_lets_torch_and_tvm_load_later(embedded):
    script = """
import sys, numpy as np
from modelbuild.runtime import load
model = load(sys.argv[1])
x = np.ones((2, 8), "float32")
before = model(x, 2 * x)["scores"]
ours = [name for name in sys.modules if name.startswith("modelbuild") and ".runtime" not in name]
assert ours == ["modelbuild"], ours
assert not {"torch", "tvm", "tvm_ffi", "onnx", "safetensors", "pydantic"} & sys.modules.keys()

import torch, tvm
assert (model(torch.ones(2, 8), 2 * x)["scores"] == before).all()
stock = tvm.relax.VirtualMachine(tvm.runtime.load_module(sys.argv[1] + "/model.so"), tvm.cpu())
assert (stock["main"](tvm.runtime.tensor(x), tvm.runtime.tensor(2 * x))[0].numpy() == before).all()
print("same")
"""
    assert python(script, embedded) == ["same"]


def test_a_forked_child_can_use_a_model_that_ran_in_parallel(tmp_path):
    weights = {"w": np.ones((512, 512), "float32")}
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    wide = model_of(nodes, [("x", FLOAT, [256, 512])], [("y", FLOAT, [256, 512])], weights)
    script = """
import multiprocessing, sys, numpy as np
from modelbuild.runtime import load
model = load(sys.argv[1])
def first(value):
    return int(model(np.full((256, 512), value, "float32"))["y"][-1, -1])
print(first(1), flush=True)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(first, [2]).get(60))
"""
    assert python(script, build(wide, tmp_path, batch=None)) == ["512", "1024"]
