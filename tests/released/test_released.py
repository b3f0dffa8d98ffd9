"""Today's code against what the users of each release hold, through the command line and public Python."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from harness import Workspace, require
from modelbuild.runtime import ModelError, load
from released import surface

SETS = sorted(path.parent for path in Path(__file__).parent.glob("*/files.tar.xz"))
LIBRARIES = ["host", "separate"]
assert SETS


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return folder


class Release:
    """A fresh copy of one set."""

    def __init__(self, source, top):
        self.top = unpack(source / "files.tar.xz", top)
        self.workspace = Workspace(top / "workspace", top / "cache")
        self.answers = np.load(self.workspace / "answers.npz")
        self.targets = json.loads((top / "build.json").read_text())["targets"]
        self.schedules = json.loads((self.workspace / "schedules.json").read_text())

    def document(self, *arguments):
        return json.loads(self.workspace.run(*arguments, "--json").stdout)

    def library(self, name):
        return self.workspace / f"out/deploy/{name}"

    def assert_answers(self, logits, weights="logits"):
        np.testing.assert_allclose(logits, self.answers[weights], rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module", params=SETS, ids=lambda path: path.name)
def source(request):
    return request.param


@pytest.fixture
def old(source, tmp_path):
    """As the release left it."""
    return Release(source, tmp_path)


@pytest.fixture(scope="module")
def rebuilt(source, tmp_path_factory):
    """Built by today's code, on the release's caches."""
    release = Release(source, tmp_path_factory.mktemp("rebuilt"))
    shutil.rmtree(release.workspace / "out")
    release.outcome = release.workspace.build(*surface.BUILT)
    return release


@pytest.fixture(params=["old", "rebuilt"])
def either(source, request):
    return request.getfixturevalue(request.param)


def includes(today, released):
    """Whether a JSON value holds all that another does. Objects may have gained keys."""
    if isinstance(released, dict):
        return all(key in today and includes(today[key], value) for key, value in released.items())
    if isinstance(released, list):
        return len(today) == len(released) and all(map(includes, today, released))
    return today == released


def test_the_local_cache_opens_whole_and_sound(old):
    stats = json.loads((old.top / "stats.json").read_text())
    assert includes(old.document("cache", "stats"), stats)
    assert old.workspace.run("cache", "verify").stderr == ""
    assert includes(old.document("cache", "stats"), stats)


def test_a_build_on_the_old_caches_loses_nothing(rebuilt, old):
    assert not re.search("remote cache|damaged", rebuilt.outcome.stderr)
    rebuilt.workspace.run("cache", "verify")
    kept = [*old.top.glob("shared-cache/**/*"), *old.top.glob("cache/*/records/**/*")]
    assert [path for path in kept if not (rebuilt.top / path.relative_to(old.top)).exists()] == []


@pytest.mark.parametrize("origin", ["cache", "shared-cache", "schedules.json"])
def test_stored_schedules_are_all_listed_and_exported(old, origin):
    for name in {"cache", "shared-cache"} - {origin}:
        shutil.rmtree(old.top / name)
    if origin == "schedules.json":
        old.workspace.run("schedules", "import", origin)
    assert includes(old.document("schedules", "list")["devices"], old.schedules["devices"])
    exported = json.loads(old.workspace.run("schedules", "export").stdout)
    assert includes(exported["devices"], old.schedules["devices"])


def test_records_apply_to_the_same_kernels_with_no_trial(rebuilt):
    (device,) = rebuilt.schedules["devices"]
    tuning, kernels = rebuilt.outcome.metrics("//deploy:schedules"), len(device["kernels"])
    assert (tuning["trials"], tuning["kernels"], tuning["kernels_reused"]) == (0, kernels, kernels)
    tuned = rebuilt.outcome.metrics("//deploy:host")["kernels_tuned"]
    assert tuned == rebuilt.targets["//deploy:host"]["metrics"]["kernels_tuned"] > 0


def test_the_lock_file_is_enforced_and_its_revisions_are_kept(old):
    lock = json.loads((old.workspace / "modelbuild.lock").read_text())
    assert lock["pins"]
    old.workspace.edit("modelbuild.lock", f'"onnx": "{lock["tools"]["onnx"]}"', '"onnx": "0.1"')
    drift = old.workspace.run("build", "--locked", "-n", "//...", code=3).stderr
    assert "onnx: locked 0.1, installed" in drift
    assert "not locked" not in drift
    old.workspace.run("lock", env={"HF_HUB_OFFLINE": "1"})
    renewed = json.loads((old.workspace / "modelbuild.lock").read_text())
    assert (renewed["pins"], lock["tools"].keys() - renewed["tools"].keys()) == (lock["pins"], set())
    old.workspace.run("build", "--locked", "-n", "//...")


def test_a_library_with_embedded_parameters_loads_and_keeps_them(either):
    model = load(either.library("host"))
    assert (model.input_names, model.output_names, model.param_names) == (["image"], ["logits"], [])
    either.assert_answers(model(image=either.answers["image"])["logits"])
    with pytest.raises(ModelError, match="separate"):
        model.set_params({"head.bias": np.zeros(10, np.float32)})


def test_a_library_with_separate_parameters_takes_new_ones(either):
    model = load(either.library("separate"), threads=1)
    either.assert_answers(model(either.answers["image"])["logits"])
    model.set_params(dict(np.load(either.workspace / "retrained.npz")))
    either.assert_answers(model(either.answers["image"])["logits"], "retrained")


@pytest.mark.parametrize("name", LIBRARIES)
def test_inspect_shows_an_old_library(old, name):
    manifest = json.loads((old.library(name) / "manifest.json").read_text())
    described = {key: value for key, value in manifest.items() if key not in ("format", "version")}
    assert includes(old.document("inspect", old.library(name)), {**described, "problems": []})


#: The manual gives the case of separate parameters in words, and these are those words.
WITH_SEPARATE_PARAMETERS = """
import json, safetensors.numpy
folder = "out/deploy/separate"
stored = safetensors.numpy.load_file(f"{folder}/params.safetensors")
names = [tensor["name"] for tensor in json.load(open(f"{folder}/manifest.json"))["parameters"]]
machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(f"{folder}/model.so"), tvm.cpu())
transformed = machine["transform_params"](*(tvm.runtime.tensor(stored[name]) for name in names))
logits = machine["main"](tvm.runtime.tensor(batch), *transformed).numpy()
"""


def test_the_manuals_snippets_run(either, tmp_path):
    snippets = [(either.top / name).read_text() for name in ("with_stock_tvm.py", "from_python.py")]
    snippets.insert(1, WITH_SEPARATE_PARAMETERS)
    program = [
        "import sys, numpy as np; batch, results = np.load('answers.npz')['image'], []",
        *(f"{snippet}\nresults.append(logits); del logits" for snippet in snippets),
        "np.save(sys.argv[1], results)",
    ]
    results = tmp_path / "results.npy"
    subprocess.run([sys.executable, "-c", "\n".join(program), results], cwd=either.workspace.root, check=True)
    stock, separate, ours = np.load(results)
    for logits in (stock, separate, ours):
        either.assert_answers(logits)


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_c_program_builds_by_the_old_command_in_todays_bundle(rebuilt, tmp_path, name):
    require(shutil.which("cc"), "a C compiler")
    folder = unpack(rebuilt.workspace / surface.BUNDLE, tmp_path) / "release/deploy" / name
    shutil.copyfile(rebuilt.workspace / "program.c", folder / "example.c")
    (command,) = re.findall(r"^ +(cc .*)", (rebuilt.top / "README.txt").read_text(), re.MULTILINE)
    subprocess.run(command, shell=True, cwd=folder, check=True)
    image = rebuilt.answers["image"].tobytes()
    written = subprocess.check_output([folder / "example", folder], input=image, cwd="/", env={})
    rebuilt.assert_answers(np.frombuffer(written, np.float32).reshape(4, 10))


def test_own_rules_give_what_they_gave(rebuilt):
    own = [label for label in rebuilt.targets if label.startswith("//own:")]
    assert len(own) == 3
    for label in own:
        kept = {key: rebuilt.targets[label][key] for key in ("dir", "files")}
        assert includes(rebuilt.outcome.targets[label], kept)
    assert includes(rebuilt.outcome.metrics("//own:counted"), {"setting": ["Linux", "words"]})


def test_an_own_command_uses_the_session(rebuilt):
    plugin = {"PYTHONPATH": str(rebuilt.workspace / "plugin")}
    rebuilt.workspace.build("//own:counted", env=plugin)
    assert json.loads(rebuilt.workspace.run("mine", "//own:counted", env=plugin).stdout) == {
        "described": ["count", "english", ["//own:words"], ""],
        "built": ["cached", "out/own/counted", ["counts.json"], ["command"]],
        "performed": ["counts.json"],
        "records": [{"and": 2, "cat": 2}],
        "elsewhere": "photos",
    }


@pytest.mark.parametrize("name", surface.LISTS)
def test_the_public_surface_has_not_shrunk(source, rebuilt, name):
    released = set((source / f"{name}.txt").read_text().splitlines())
    assert released
    assert sorted(released.difference(surface.LISTS[name](rebuilt.workspace))) == []
