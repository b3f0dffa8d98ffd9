"""The way to a GPU, as far as it goes without one: through the command line, to a stand-in driver."""

import json
import os
import re
import shutil
import struct
import subprocess
import tarfile
from importlib import metadata
from pathlib import Path

import onnx
import pytest

import stand_in_gpu
from harness import Workspace
from modelbuild.api import BadAttribute, Planning
from modelbuild.core.attributes import Place
from modelbuild_compiler.gpu import nvrtc
from modelbuild_rules.shared.toolchain import zig
from modelbuild_rules.tvm_library.rule import TvmLibrary
from rules.libraries import classifier, device_of
from rules.tvm_tune.models import parsed

BUILD_FILE = """
[target]
model = { rule = "onnx_file", path = "model.onnx" }
kernel = { rule = "onnx_file", path = "kernel.onnx" }
tuning = { rule = "tvm_tune", model = ":kernel", device = "cuda-sm80", trials = 1 }
release = { rule = "bundle", targets = [":server", ":robot"] }
package = { rule = "bundle", targets = [":server"], format = "wheel" }
refused = { rule = "bundle", targets = [":later"] }

[target.server]
rule = "tvm_library"
model = ":model"
device = "cuda-sm75"
dims = { batch = { max = 8 } }
symbol = "net"

[target.robot]
rule = "tvm_library"
model = ":model"
device = "jetson-orin"
dims = { batch = 1 }
link = "static"

[target.source]
rule = "tvm_library"
model = ":model"
device = "cuda-sm80"
dims = { batch = 2 }
params = "separate"
gpu_code = "source"

[target.later]
rule = "tvm_library"
model = ":model"
device = "cuda-sm90"
dims = { batch = 2 }
gpu_code = "source"
"""
NVCC = """#!/bin/sh
while [ "$1" != -o ]; do [ "$1" = -arch ] && arch=$2; shift; done
[ "$NVCC_FAILS" ] && echo "nvcc is out of order" && exit 1
grep -q __global__ "$3" && printf 'a cubin for %s' "$arch" > "$2"
"""


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    space = Workspace(folder / "workspace", folder / "cache")
    space.write("buildfile.toml", BUILD_FILE)
    onnx.save(classifier(), space / "model.onnx")
    onnx.save(parsed("net (float[512] x) => (float[512] y) { y = Relu(x) }", {}), space / "kernel.onnx")
    return space


def test_a_bundle_needs_only_libc_and_the_driver_and_tests_itself(space, tmp_path):
    outcome = space.build("//:release", "//:server", "//:package", env={"CUDA_VISIBLE_DEVICES": ""})
    assert outcome.metrics("//:server")["verified"] == outcome.metrics("//:robot")["verified"] == "no"
    with tarfile.open(next((space / "out/release").glob("*.tar.gz"))) as archive:
        archive.extractall(tmp_path, filter="data")
    server, robot = (next(tmp_path.rglob(name)) for name in ("server", "robot"))
    assert struct.unpack_from("<H", (robot / "selftest").read_bytes(), 18) == (183,)
    assert b".target sm_87" in (robot / "libmodel.a").read_bytes()
    assert json.loads((server / "manifest.json").read_text())["gpu_code"] == "cubin"
    dynamic = subprocess.check_output(["readelf", "-d", server / "model.so"], text=True)
    assert set(re.findall(r"\[(lib\w+)", dynamic)) <= {"libc", "libdl", "libpthread"}
    assert list((space / "out/package").glob("*.whl"))
    assert nvrtc.PACKAGE in "".join(path.read_text() for path in (space / "out/release").glob("*.json*"))

    def selftest(machine):
        return subprocess.run([server / "selftest"], cwd=server, env=machine, capture_output=True, text=True)

    without = selftest({"CUDA_VISIBLE_DEVICES": ""})
    assert without.returncode
    assert "needs an NVIDIA GPU" in without.stdout + without.stderr
    shutil.copy(space / "out/server/kernels.cu", tmp_path)
    done = selftest(stand_in_gpu.machine_for(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_extra_decides_the_form_and_its_version_joins_the_key(monkeypatch):
    def compiling(**attributes):
        rule = TvmLibrary.model_validate({"model": ":m", "device": "cuda-sm86", **attributes})
        step = rule.steps(Planning("t", Place("", ""), {}, {}, {}))[0]
        return step.args["gpu_code"], nvrtc.PACKAGE in step.tools

    assert compiling() == ("cubin", True)
    assert compiling(schedules="schedules.json") == ("source", False)
    monkeypatch.setattr(nvrtc, "PACKAGE", "absent")
    assert compiling() == ("source", False)
    for attributes in ({"gpu_code": "cubin"}, {"symbol": "net"}, {"link": "static"}):
        with pytest.raises(BadAttribute, match="Install the extra `cuda`"):
            compiling(**attributes)


@pytest.fixture(scope="module")
def idle_gpu(tmp_path_factory):
    """For TVM's real CUDA runtime. What that imports and idle_gpu.c does not define just succeeds."""
    folder = tmp_path_factory.mktemp("idle")
    source = Path(__file__).with_name("idle_gpu.c").read_text()
    runtime = metadata.distribution("apache-tvm").locate_file("tvm/lib/libtvm_runtime_cuda.so").read_bytes()
    names = {"cuInit", *(name.decode() for name in re.findall(rb"(?<=\0)cu(?:da)?[A-Z]\w+(?=\0)", runtime))}
    rest = (f"int {name}(void) {{ return 0; }}\n" for name in sorted(names) if f" {name}(" not in source)
    (folder / "gpu.c").write_text(source + "".join(rest))
    (folder / "versions").write_text("libcudart.so.13 { global: *; };")
    arguments = ["-shared", "-o", "libcuda.so.1", "gpu.c", "-Wl,--version-script=versions"]
    zig.cc(arguments, device_of("host"), folder)
    shutil.copy(folder / "libcuda.so.1", folder / "libcudart.so.13")
    (folder / "nvcc").write_text(NVCC)
    (folder / "nvcc").chmod(0o755)
    path = f"{folder}:{os.environ['PATH']}"
    return {"LD_LIBRARY_PATH": str(folder), "PATH": path, "GPU_LOG": str(folder / "log")}


def test_source_is_compiled_for_a_gpu_that_fits_and_its_wrong_answers_fail_the_build(space, idle_gpu):
    outcome = space.build("-k", "//:source", "//:refused", env=idle_gpu, code=1)

    assert "TVM does not match ONNX Runtime" in outcome.targets["//:source"]["error"]
    log = Path(idle_gpu["GPU_LOG"]).read_text()
    assert "load a cubin for sm_80" in log
    assert "launch" in log

    assert outcome.metrics("//:later")["verified"] == "no"
    assert "sm_90 or later, and this machine's is sm_80" in outcome.stderr
    assert "cannot hold a CUDA library in source form" in outcome.targets["//:refused"]["error"]


def test_tuning_that_measures_nothing_fails_and_is_not_cached(space, idle_gpu):
    for _ in range(2):
        outcome = space.build("//:tuning", env=idle_gpu | {"NVCC_FAILS": "1"}, code=1)
        assert "no kernel could be timed" in outcome.targets["//:tuning"]["error"]
        assert "nvcc is out of order" in outcome.targets["//:tuning"]["error"]
