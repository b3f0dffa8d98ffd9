"""Bundles: built through the command line, unpacked elsewhere, and run with no Python in reach."""

import hashlib
import json
import shlex
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import onnx
import pytest

from harness import Workspace
from modelbuild.runtime.api import ARM_LINUX
from modelbuild_rules.shared.toolchain import emulator, zig
from rules.libraries import classifier, classify, device_of, feed_of, require_emulator, weights_for

BUILD_FILE = """
[target.model]
rule = "onnx_file"
path = "model.onnx"

[target.deploy.arm]
rule = "tvm_library"
model = "//:model"
device = "raspberry-pi-5"
dims = { batch = 2 }

[target.deploy.server]
rule = "tvm_library"
model = "//:model"
device = "x86-64-v3"
dims = { batch = 2 }
params = "separate"

[target.notes]
rule = "command"
run = ["sh", "-c", "echo read me > '${out}/über notes.txt'"]
outs = ["über notes.txt"]

[target.release]
rule = "bundle"
targets = ["//deploy:server", "//deploy:arm", ":notes"]
"""
ARCHIVE, STATEMENT = "out/release/release.tar.gz", "out/release/release.intoto.json"
ON_A_PI_5 = [*(emulator.find(ARM_LINUX) or ["qemu-aarch64"]), "-cpu", "cortex-a76"]


def workspace_in(folder):
    space = Workspace(folder / "workspace", folder / "cache")
    space.write("buildfile.toml", BUILD_FILE)
    onnx.save(classifier(), space / "model.onnx")
    return space


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    space = workspace_in(tmp_path_factory.mktemp("bundle"))
    space.build("//:release", env={"SOURCE_DATE_EPOCH": "1700000000"})
    return space


@pytest.fixture
def unpacked(space, tmp_path):
    (tmp_path / "else where").mkdir()
    subprocess.run(["tar", "xzf", space / ARCHIVE, "-C", tmp_path / "else where"], check=True)
    return tmp_path / "else where/release"


def run(*command):
    return subprocess.run(command, cwd="/", env={}, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(("name", "prefix"), [("arm", ON_A_PI_5), ("server", [])])
def test_the_self_test_passes_and_the_example_computes_the_model(unpacked, tmp_path, name, prefix):
    require_emulator(prefix)
    folder = unpacked / "deploy" / name
    tested = run(*prefix, folder / "selftest")
    assert (tested.returncode, tested.stdout.splitlines()[-1]) == (0, "self-test passed")

    feed = feed_of(4)
    for input_name, array in feed.items():
        array.tofile(tmp_path / input_name)
    done = run(*prefix, folder / "example", *(tmp_path / name for name in (*feed, "scores", "best")))
    assert done.returncode == 0, done.stderr
    scores = np.fromfile(tmp_path / "scores", "float32").reshape(4, 5)
    np.testing.assert_allclose(scores, classify(feed, weights_for(0)), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model.so", "model.so is damaged"),
        ("params.safetensors", "params.safetensors is damaged"),
        ("golden/output0.bin", "not the golden ones"),
        ("golden/output1.bin", "not the golden ones"),
    ],
)
def test_the_self_test_can_fail(unpacked, file, message):
    path = unpacked / "deploy/server" / file
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 0x80]))
    tested = run(unpacked / "deploy/server/selftest")
    assert tested.returncode == 1
    assert message in tested.stderr


def test_an_older_processor_gets_a_message_and_no_crash(unpacked):
    require_emulator()
    tested = run(*ON_A_PI_5[:-1], "cortex-a72", unpacked / "deploy/arm/selftest")
    assert tested.returncode == 1
    assert "which this one lacks" in tested.stderr


def test_the_readmes_command_builds_a_program_that_uses_the_declared_names(unpacked):
    folder = unpacked / "deploy/server"
    (folder / "example.c").write_text(
        '#include <stdio.h>\n#include "model.h"\nint main(void) {\n'
        "  puts(model_inputs[MODEL_INPUT_INPUT_0].name);\n"
        "  puts(model_outputs[MODEL_OUTPUT_BEST].dtype);\n"
        '  puts(mb_open(&model_signature, "/nowhere") ? "opened" : mb_error());\n}\n'
    )
    (command,) = (line for line in (folder / "README.txt").read_text().splitlines() if " cc " in line)
    zig.cc(shlex.split(command)[1:], device_of("host"), folder)
    name, dtype, error = run(folder / "example").stdout.splitlines()
    assert (name, dtype) == ("input.0", "int64")
    assert error.startswith("/nowhere")


def test_the_archive_is_sorted_anonymous_and_fully_checksummed(space, unpacked):
    with tarfile.open(space / ARCHIVE) as archive:
        members = archive.getmembers()
    names = [member.name for member in members]
    assert names == sorted(names, key=lambda name: name.split("/"))
    assert {(m.uid, m.gid, m.uname, m.gname, m.mtime) for m in members} == {(0, 0, "", "", 1700000000)}
    assert {m.mode for m in members} == {0o644, 0o755}
    assert {"release/notes/über notes.txt", "release/deploy/arm/licenses/tvm/LICENSE"} <= set(names)
    checked = subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=unpacked, capture_output=True, check=True)
    assert len(checked.stdout.splitlines()) == sum(member.isfile() for member in members) - 1


def test_the_statement_names_the_archive_its_sources_tools_and_checks(space):
    text = (space / STATEMENT).read_text()
    statement = json.loads(text)
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    assert statement["predicateType"] == "https://slsa.dev/provenance/v1"
    digest = hashlib.sha256((space / ARCHIVE).read_bytes()).hexdigest()
    assert statement["subject"] == [{"name": "release.tar.gz", "digest": {"sha256": digest}}]
    used = {item["name"]: item for item in statement["predicate"]["buildDefinition"]["resolvedDependencies"]}
    assert used["model.onnx"]["digest"]
    assert used["apache-tvm"]["uri"] == "pkg:pypi/apache-tvm@0.27.0.post1"
    results = {
        item["name"]: item["annotations"] for item in statement["predicate"]["runDetails"]["byproducts"]
    }
    assert results["//deploy:server"]["checks"]["verified"] == "native"
    assert str(space.root.parent) not in text


def test_another_path_cache_zone_locale_and_umask_give_the_same_bytes(space, tmp_path):
    other = workspace_in(tmp_path / "än other")
    environment = {"SOURCE_DATE_EPOCH": "1700000000", "TZ": "Asia/Kathmandu", "LC_ALL": "C"}
    other.build("-j", "1", "//:release", env=environment, umask=0o077)
    for name in (ARCHIVE, STATEMENT):
        assert (other / name).read_bytes() == (space / name).read_bytes()


def test_a_wrong_epoch_is_refused(space, tmp_path):
    copy = Workspace(shutil.copytree(space.root, tmp_path / "copy"), space.cache)
    assert "whole seconds" in copy.build("//:release", env={"SOURCE_DATE_EPOCH": "today"}, code=2).stderr


OTHER_FORMS = """
[target.deploy.static]
rule = "tvm_library"
model = "//:model"
device = "x86-64-v3"
dims = { batch = 2 }
params = "separate"
link = "static"
symbol = "tiny"

[target.other]
linked = { rule = "bundle", targets = ["//deploy:static"] }
My-Model = { rule = "bundle", targets = ["//deploy:server", "//:notes"], format = "wheel", version = "2rc1" }
mixed = { rule = "bundle", targets = ["//deploy:server", "//deploy:arm"], format = "wheel" }
archive = { rule = "bundle", targets = ["//deploy:static"], format = "wheel" }
empty = { rule = "bundle", targets = ["//:notes"], format = "wheel" }
"""


@pytest.fixture(scope="module")
def others(space, tmp_path_factory):
    others = space.copy(tmp_path_factory.mktemp("others") / "workspace", space.cache)
    others.write("buildfile.toml", BUILD_FILE + OTHER_FORMS)
    others.first = others.build("-k", "//other/...", code=1)
    return others


def test_a_static_library_tests_itself(others, tmp_path):
    subprocess.run(["tar", "xzf", others / "out/other/linked/linked.tar.gz", "-C", tmp_path], check=True)
    folder = tmp_path / "linked/deploy/static"
    assert {"libmodel.a", "tiny.h"} <= {path.name for path in folder.iterdir()}
    assert run(folder / "selftest").stdout.endswith("self-test passed\n")


def test_a_wheel_is_named_after_its_target_and_holds_parameters_and_other_files(others, tmp_path):
    wheel = others / "out/other/My-Model/my_model-2rc1-py3-none-manylinux_2_28_x86_64.whl"
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "-t", tmp_path, wheel], check=True)
    script = "import my_model; print(my_model.MODELS, my_model.load().param_names)"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == "('deploy/server',) ['fc.bias', 'fc.weight']\n"
    assert (tmp_path / "my_model/notes/über notes.txt").read_text() == "read me\n"


@pytest.mark.parametrize(
    ("name", "message"),
    [("mixed", "one platform"), ("archive", 'link = "shared"'), ("empty", "needs a tvm_library")],
)
def test_what_a_wheel_cannot_hold_is_refused(others, name, message):
    assert message in others.first.targets[f"//other:{name}"]["error"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("2rc1", "v2 final", "expected a version"), ("My-Model", "json", "Rename the target")],
)
def test_a_wheel_needs_a_valid_name_and_version(others, tmp_path, old, new, message):
    copy = others.copy(tmp_path / "copy")
    copy.edit("buildfile.toml", old, new)
    assert message in copy.run("build", "-n", "//other/...", code=2).stderr
