"""The repository's own build file, built by a copy of modelbuild that is installed outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
import torch

from harness import REPOSITORY, Workspace, require

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
#: Fewer than the example asks for: what is tested does not depend on how good the schedules are.
TRIALS = 16
#: `test_everywhere.py` builds the rest.
TARGETS = ("//model/...", "//deploy/...")


def copy(names, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if (REPOSITORY / name).is_dir():
            shutil.copytree(REPOSITORY / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(REPOSITORY / name, folder)


def install(top):
    """From a git URL to a wheel to an environment that borrows only the dependencies. Gives its Python."""
    copy(["pyproject.toml", "README.md", ".gitignore", "modelbuild", "rules"], top / "source")
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Sources"]):
        subprocess.run([*GIT, *arguments], cwd=top / "source", check=True)
    venv.create(top / "env", symlinks=True)
    python, pip = str(top / "env/bin/python"), [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run([*pip, "wheel", *offline, "-w", top, f"git+{(top / 'source').as_uri()}"], check=True)
    subprocess.run([*pip, "--python", python, "install", *offline, *top.glob("*.whl")], check=True)
    (packages,) = top.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = subprocess.check_output(
        [python, "-Ic", "import modelbuild_rules as m; print(m.__file__)"], text=True
    )
    assert where.startswith(str(packages))
    return python


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    require(shutil.which("qemu-aarch64"), "qemu-aarch64, from qemu-user")
    top = tmp_path_factory.mktemp("example")
    copy(["buildfile.toml", "examples/mnist"], top / "workspace")
    workspace = Workspace(top / "workspace", top / "cache", install(top))
    workspace.edit("buildfile.toml", "trials = 64", f"trials = {TRIALS}")
    workspace.first = workspace.build(*TARGETS, "--remote-cache", top / "shared")
    return workspace


def clone(example, folder):
    """At another path, with an empty cache of its own and the first build's shared cache."""
    workspace = example.copy(folder / "clone")
    workspace.edit(
        "buildfile.toml", "[workspace]", f"[workspace]\nremote_cache = '{example.cache}/../shared'"
    )
    return workspace


def test_the_arm_library_reads_digits_under_emulation(example):
    metrics = example.first.metrics("//deploy:arm")
    assert (metrics["verified"], metrics["samples"]) == ("emulated", 1000)
    assert metrics["accuracy"] > example.first.metrics("//model:int8")["reference_accuracy"] - 0.01 > 0.94


def test_int8_is_under_a_third_of_the_size_and_keeps_its_accuracy(example):
    small, large = ((example / f"out/model/{name}/model.onnx").stat().st_size for name in ("int8", "onnx"))
    metrics = example.first.metrics("//model:int8")
    assert metrics["size_ratio"] == pytest.approx(small / large, abs=1e-3) and small <= large / 3
    assert metrics["accuracy"] > 0.95 and metrics["accuracy_drop"] < 0.01


def test_the_host_library_uses_what_tuning_found(example):
    (device,) = json.loads((example / "out/deploy/schedules/schedules.json").read_text())["devices"]
    records = sum(kernel["record"] is not None for kernel in device["kernels"])
    assert 0 < example.first.metrics("//deploy:schedules")["trials"] <= TRIALS
    assert example.first.metrics("//deploy:host")["kernels_tuned"] == records


def test_the_report_has_each_stage_with_its_latency_and_the_tuning_curves(example):
    example.run("report", *TARGETS)
    page = (example / "out/report.html").read_text()
    (example / "out/report.html").unlink()
    assert example.first.metrics("//deploy:host")["one_core_ms"] > 0
    for words in ("on one core (ms)", "raspberry-pi-5", "emulated", "Tuning of //deploy:schedules"):
        assert words in page


def test_neither_a_second_build_nor_a_fresh_clone_runs_an_action(example, tmp_path):
    assert not example.build(*TARGETS).built
    fresh = clone(example, tmp_path)
    assert not fresh.build(*TARGETS).built
    assert fresh.outputs() == example.outputs()


def test_saving_again_stops_at_weights_and_retraining_measures_nothing(example, tmp_path):
    workspace = clone(example, tmp_path)
    path = workspace / "examples/mnist/mnist.pt"
    state = {key.removeprefix("_orig_mod."): value for key, value in torch.load(path).items()}
    torch.save(state, path)
    assert workspace.build("//deploy:host").built == {"//model:checkpoint", "//model:weights"}

    torch.save({key: value * 1.01 for key, value in state.items()}, path)
    retrained = workspace.build("//deploy:host")
    assert retrained.metrics("//deploy:schedules")["trials"] == 0
    assert retrained.targets["//deploy:host"]["files"] != example.first.targets["//deploy:host"]["files"]


def test_every_byte_is_reproduced(example):
    assert json.loads(example.run("reproduce", "--json", *TARGETS).stdout)["reproducible"]
