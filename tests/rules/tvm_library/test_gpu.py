"""The way to a GPU, as far as it can be followed without one: TVM's real CUDA runtime on a mock driver."""

import os
import re
import shutil
from importlib import metadata
from pathlib import Path

import onnx

from modelbuild_rules.shared.toolchain import zig
from rules.libraries import classifier, device_of

BUILD_FILE = """
[target.model]
rule = "onnx_file"
path = "model.onnx"

[target.library]
rule = "tvm_library"
model = ":model"
device = ["cuda-sm80", "cuda-sm90"]
dims = { batch = 2 }
params = "separate"
gpu_code = "source"
"""
NVCC = """#!/bin/sh
while [ "$1" != -o ]; do [ "$1" = -arch ] && arch=$2; shift; done
grep -q __global__ "$3" && printf 'a cubin for %s' "$arch" > "$2"
"""


def install_idle_gpu(folder):
    """Every function that TVM imports and idle_gpu.c does not define just succeeds."""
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


def test_a_gpu_that_fits_is_used_and_its_wrong_answers_fail_the_build(workspace, tmp_path):
    workspace.write("buildfile.toml", BUILD_FILE)
    onnx.save(classifier(), workspace / "model.onnx")
    outcome = workspace.build("-k", "//:library", env=install_idle_gpu(tmp_path), code=1)

    assert "TVM does not match ONNX Runtime" in outcome.targets["//library:cuda-sm80"]["error"]
    log = (tmp_path / "log").read_text()
    assert "load a cubin for sm_80" in log
    assert "launch" in log

    assert outcome.metrics("//library:cuda-sm90")["verified"] == "no"
    assert "sm_90 or later, and this machine's is sm_80" in outcome.stderr
