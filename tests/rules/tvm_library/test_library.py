"""tvm_library and `modelbuild run`, through the command line."""

import json
import shutil
import struct

import numpy as np
import onnx
import pytest
from onnx import helper

from harness import Workspace
from modelbuild.runtime import load
from rules.libraries import FLOAT, classifier, classify, feed_of, model_of, require_emulator, weights_for

BUILD_FILE = """
[device.gateway]
triple = "aarch64-unknown-linux-gnu"
cpu = "cortex-a55"
cores = 2
glibc = "2.31"

[target.model]
rule = "onnx_file"
path = "model.onnx"

[target.data]
rule = "dataset"
path = "data.npz"

[target.good.host]
rule = "tvm_library"
model = "//:model"
device = "host"
dims = { batch = 2, bach = 3 }
check = { max_latency_ms = 10000 }

[target.good.arm]
rule = "tvm_library"
model = "//:model"
device = "raspberry-pi-5"
dims = { batch = 2 }
params = "separate"
check = { data = "//:data", max_accuracy_drop = 0.0 }

[target.good.fleet]
rule = "tvm_library"
model = "//:model"
device = ["raspberry-pi-4", "graviton3", "gateway", "cuda-sm90"]
dims = { batch = 2 }

[target.odd]
rule = "onnx_file"
path = "odd.onnx"

[target.bad.operators]
rule = "tvm_library"
model = "//:odd"
device = "host"
params = "separate"

[target.bad.dims]
rule = "tvm_library"
model = "//:model"
device = "host"

[target.bad.size]
rule = "tvm_library"
model = "//:model"
device = "host"
dims = { batch = 2 }
check = { max_bytes = "1 KB" }

[target.bad.latency]
rule = "tvm_library"
model = "//:model"
device = "host"
dims = { batch = 2 }
check = { max_latency_ms = 1e-6 }

[target.bad.emulated-latency]
rule = "tvm_library"
model = "//:model"
device = "raspberry-pi-4"
dims = { batch = 2 }
check = { max_latency_ms = 10000 }
"""
SAMPLES = feed_of(7)
X86, AARCH64 = 62, 183
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    space = Workspace(folder / "workspace", folder / "cache")
    space.write("buildfile.toml", BUILD_FILE)
    onnx.save(classifier(), space / "model.onnx")
    np.savez(space / "data.npz", **SAMPLES, labels=classify(SAMPLES, weights_for(0)).argmax(1))
    nodes = [
        helper.make_node("Scaler", ["x"], ["z"], "scale", domain="ai.onnx.ml", offset=[1.0], scale=[2.0]),
        helper.make_node("Binarizer", ["z"], ["y"], "decide", domain="ai.onnx.ml"),
    ]
    odd = model_of(nodes, [("x", FLOAT, [3, 2])], [("y", FLOAT, [3, 2])], {})
    odd.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(odd, space / "odd.onnx")
    return space


@pytest.fixture(scope="module")
def good(space):
    return space.build("//good/...", env=NO_GPU)


@pytest.fixture(scope="module")
def bad(space, good):
    return space.build("-k", "//bad/...", code=None).targets


@pytest.mark.parametrize(
    ("name", "machine", "verified"),
    [
        ("host", X86, "native"),
        ("arm", AARCH64, "emulated"),
        ("raspberry-pi-4", AARCH64, "emulated"),
        ("graviton3", AARCH64, "emulated"),
        ("gateway", AARCH64, "emulated"),
        ("cuda-sm90", X86, "no"),
    ],
)
def test_each_device_gets_its_own_code_and_the_truest_check(space, good, name, machine, verified):
    require_emulator(verified == "emulated")
    (target,) = (target for label, target in good.targets.items() if label.endswith(name))
    assert struct.unpack_from("<H", (space / target["dir"] / "model.so").read_bytes(), 18) == (machine,)
    assert target["metrics"]["verified"] == verified
    assert target["metrics"]["max_abs_error"] < 1e-5


def test_the_outputs_are_the_documented_files(space, good):
    assert set(good.targets["//good:host"]["files"]) == {"model.so", "model.h", "manifest.json"}
    assert set(good.targets["//good:arm"]["files"]) == {
        "model.so",
        "model.h",
        "manifest.json",
        "params.safetensors",
    }
    assert good.metrics("//good:arm")["accuracy"] == 1
    assert good.metrics("//good:host")["latency_ms"] > 0
    feed = feed_of(2)
    scores = load(space / "out/good/host")(**feed)["scores"]
    np.testing.assert_allclose(scores, classify(feed, weights_for(0)), atol=1e-5)


def test_a_cuda_library_says_what_it_holds_and_that_it_has_not_run(space, good):
    folder = space / "out/good/fleet/cuda-sm90"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["device"]["cuda"], manifest["gpu_code"]) == ("sm_90", "cubin")
    assert b".target sm_90" in (folder / "model.so").read_bytes()
    assert "needs an NVIDIA GPU" in good.stderr


def test_a_size_for_a_dimension_that_the_model_lacks_gets_a_warning(good):
    assert "dims.bach has no effect" in good.stderr
    assert "dims.batch" not in good.stderr


def test_a_second_build_runs_nothing(space, good):
    assert space.build("//good/...", env=NO_GPU).built == set()


def test_without_an_emulator_the_library_is_the_same_but_unverified(space, good, tmp_path):
    lacking = space.build("//good:arm", env={"QEMU_LD_PREFIX": str(tmp_path)})
    assert lacking.metrics("//good:arm")["verified"] == "no"
    assert "apt-get install qemu-user libc6-arm64-cross" in lacking.stderr
    assert lacking.targets["//good:arm"]["files"] == good.targets["//good:arm"]["files"]
    require_emulator()
    assert space.build("//good:arm").metrics("//good:arm")["verified"] == "emulated"


def test_wrong_numbers_from_the_emulator_fail_the_build_and_leave_nothing(space, good, tmp_path):
    require_emulator()
    faulty = tmp_path / "qemu-aarch64"
    faulty.write_text(
        f'#!/bin/sh\n{shutil.which("qemu-aarch64")} "$@"\n'
        "[ -f output0.bin ] && printf AAAA | dd of=output0.bin conv=notrunc status=none\nexit 0\n"
    )
    faulty.chmod(0o755)
    copy = Workspace(shutil.copytree(space.root, tmp_path / "copy"), space.cache)
    copy.edit("buildfile.toml", "max_accuracy_drop = 0.0", "max_accuracy_drop = 0.5")
    failed = copy.build("//good:arm", env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, code=1)
    assert "the worst is 12.0784" in failed.targets["//good:arm"]["error"]
    assert not (copy / "out/good/arm/model.so").exists()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("operators", ["Scaler: scale", "Binarizer: decide"]),
        ("dims", ["batch", "dims"]),
        ("size", ["above check.max_bytes = 1,000"]),
        ("latency", ["above check.max_latency_ms"]),
        ("emulated-latency", ["Emulated timings say nothing", "rpc"]),
    ],
)
def test_what_cannot_be_built_is_explained(space, bad, name, words):
    assert bad[f"//bad:{name}"]["status"] == "failed"
    for word in words:
        assert word in bad[f"//bad:{name}"]["error"]
    assert not (space / "out/bad" / name / "model.so").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"raspberry-pi-5"', '"raspberry-pi5"', "Did you mean 'raspberry-pi-5'"),
        ('triple = "aarch64-unknown-linux-gnu"', "", "needs a triple"),
        ("aarch64-unknown-linux-gnu", "riscv64-linux-gnu", "is not supported"),
        ('glibc = "2.31"', 'glibc = "2.17"', "'2.28'"),
        ('glibc = "2.31"', 'rpc = "gateway"', "HOST:PORT"),
    ],
)
def test_a_wrong_device_is_a_build_file_error(space, tmp_path, old, new, message):
    copy = Workspace(shutil.copytree(space.root, tmp_path / "copy"), space.cache)
    copy.edit("buildfile.toml", old, new)
    stderr = copy.run("build", "-n", "//good/...", code=2).stderr
    assert message in stderr
    assert "buildfile.toml:" in stderr


@pytest.mark.parametrize("label", ["//good:host", "//good:arm", "//:model"])
def test_run_takes_any_number_of_samples_by_name(space, good, label, tmp_path):
    require_emulator(label == "//good:arm")
    space.run("run", label, "--input", "data.npz", "--output", tmp_path / "results")
    with np.load(tmp_path / "results") as results:
        assert list(results) == ["scores", "best"]
        np.testing.assert_allclose(results["scores"], classify(SAMPLES, weights_for(0)), atol=1e-5)


def test_run_prints_the_outputs_and_names_bad_input(space, good):
    feed = {name: array.astype("float64") for name, array in feed_of(2).items()}
    np.savez(space / "one.npz", **feed)
    printed = space.run("run", "//good:host", "--input", "one.npz").stdout
    assert f"best: int64[2]\n{classify(feed, weights_for(0)).argmax(1)}" in printed

    np.savez(space / "renamed.npz", input_1=feed["input.1"])
    assert (
        "Did you mean 'input.1'" in space.run("run", "//good:host", "--input", "renamed.npz", code=2).stderr
    )
    assert "not an .npz file" in space.run("run", "//good:host", "--input", "model.onnx", code=2).stderr
    assert "neither a library" in space.run("run", "//:data", "--input", "one.npz", code=2).stderr
