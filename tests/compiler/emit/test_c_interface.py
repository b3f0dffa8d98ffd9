"""A C++ program that links two models: as shipped, and with the libraries' C under the sanitizers."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from compiler.graphs import Graph, platform
from harness import require
from modelbuild.runtime.api import required_bits
from modelbuild_compiler.compile import compile_model
from modelbuild_compiler.emit.files import KERNELS_FILE, SOURCE_FILE, Interfaces
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_rules.shared.devices.resolve import machine_for
from modelbuild_rules.shared.libraries.parts import write_parameters
from modelbuild_rules.shared.toolchain.linking import link_library

PROGRAM = Path(__file__).with_name("two_models.cpp")
X = np.random.default_rng(0).standard_normal((1, 48, 24, 24), np.float32)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The program's working folder, and each model's code. Their kernels are parallel, and need scratch."""
    require(shutil.which("g++"), "g++")
    folder, codes = tmp_path_factory.mktemp("models"), {}
    X.tofile(folder / "x.bin")
    for seed, symbol in enumerate(("first", "second")):
        graph = Graph(seed)
        x = graph.op("Conv", graph.given(X), graph.weight(48, 48, 3, 3, scale=0.05), pads=[1] * 4)
        graph.check(y := graph.op("MatMul", graph.op("Tanh", x), graph.weight(24, 19 + seed)))
        graph.expected()[y].tofile(folder / f"{symbol}.bin")
        parts = split_model(graph.model())
        if seed:
            write_parameters(parts.values, folder)
        else:
            safetensors.numpy.save_file(dict(parts.values), folder / "foreign.safetensors")
        embedded = None if seed else parts.values
        machine = machine_for(platform("x86-64-v3"))
        codes[symbol] = compile_model(parts.graph, machine, {}, embedded, symbol=symbol).code
    return folder, codes


def assert_passes(models, tmp_path, flags):
    folder, codes = models
    includes = [f"-I{tmp_path / symbol}" for symbol in codes]
    subprocess.run(["g++", PROGRAM, *includes, *flags, "-pthread", "-o", tmp_path / "run"], check=True)
    # ThreadSanitizer cannot start where addresses are randomized widely.
    fixed = ["setarch", "-R"] if subprocess.run(["setarch", "-R", "true"]).returncode == 0 else []
    environment = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1"}
    command = [*fixed, tmp_path / "run"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout, done.stderr) == (0, "both are right\n", "")


@pytest.mark.parametrize("static", [False, True])
def test_the_shipped_files(models, tmp_path, static):
    for symbol, code in models[1].items():
        (tmp_path / symbol).mkdir()
        link_library(code, platform("x86-64-v3"), tmp_path / symbol, static=static)
    shutil.copy(models[0] / "params.safetensors", tmp_path / "second")
    assert_passes(models, tmp_path, [*tmp_path.glob("*/libmodel.a" if static else "*/model.so")])


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_under_the_sanitizers(models, tmp_path, sanitizers):
    flags = ["-O1", "-g", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    interfaces = Interfaces(required_bits("x86_64", ["avx2"]), static=True)
    for symbol, code in models[1].items():
        (folder := tmp_path / symbol).mkdir()
        (folder / f"{symbol}.h").write_text(code.header)
        own = [flag.replace("gnu23", "gnu2x") for flag in code.write(folder, interfaces)]
        subprocess.run(["gcc", "-c", *own, *flags, SOURCE_FILE], cwd=folder, check=True)
    assert len(list(tmp_path.glob(f"*/{KERNELS_FILE}"))) == 2
    assert_passes(models, tmp_path, [*flags, *tmp_path.glob("*/*.o")])
