"""'My checkpoint won't load', through the command line, with the example's model."""

import argparse
import hashlib
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from harness import REPOSITORY, Workspace
from modelbuild.runtime import load

EXAMPLE = REPOSITORY / "examples/mnist"
SAVED = torch.load(EXAMPLE / "mnist.pt")
STATE = {key.removeprefix("_orig_mod."): value for key, value in SAVED.items()}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def prefixed(prefix, scale=1):
    return {prefix + key: value * scale for key, value in STATE.items()}


def targets(package, path, checkpoint=""):
    return f"""
        [target.{package}.checkpoint]
        rule = "checkpoint"
        path = "{path}"
        {checkpoint}

        [target.{package}.weights]
        rule = "weights"
        checkpoint = ":checkpoint"
    """


def save_shards(folder, state=STATE):
    folder.mkdir(exist_ok=True)
    homes = {key: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, key in enumerate(STATE)}
    for shard in set(homes.values()):
        safetensors.torch.save_file({k: v for k, v in state.items() if homes[k] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def test_a_training_checkpoint_becomes_a_library_that_reads_digits(workspace):
    shutil.copy(EXAMPLE / "net.py", workspace.root)
    training = {
        "state_dict": prefixed("module._orig_mod."),
        "state_dict_ema": prefixed("module.", scale=-1),
        "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": []},
        "args": argparse.Namespace(lr=0.1),
        "best": np.float64(0.97),
    }
    saved = workspace / '~my "last" é #1 ${x}.ckpt'
    torch.save(training, saved)
    shown = workspace.run("init", saved, "--model", "net.py:MnistNet", "--select", "state_dict").stdout
    assert "float32[batch, 1, 28, 28]" in shown and "other input sizes" not in shown
    assert str(workspace.root) not in (workspace / "buildfile.toml").read_text()

    workspace.build("//deploy/...")
    model, digits = load(workspace / "out/deploy/host"), np.load(EXAMPLE / "test.npz")
    answers = [model(image=image[None])["output"].argmax() for image in digits["image"]]
    assert (answers == digits["labels"]).mean() >= 0.95

    torch.save({"state_dict": STATE}, saved, _use_new_zipfile_serialization=False)
    assert workspace.build("//deploy/...").built == {"//model:checkpoint", "//model:weights"}


@pytest.fixture(scope="module")
def containers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("containers")
    workspace = Workspace(folder / "workspace", folder / "cache")
    shutil.copy(EXAMPLE / "mnist.pt", workspace / "compiled é.pt")
    safetensors.torch.save_file(STATE, workspace / "blob")
    # A hub snapshot is a folder of links to files without extensions.
    (workspace / "snapshot").mkdir()
    (workspace / "snapshot/model.safetensors").symlink_to("../blob")
    save_shards(workspace / "shards")
    dcp.save({"model": STATE}, checkpoint_id=workspace / "distributed", no_dist=True)
    paths = ["compiled é.pt", "blob", "snapshot", "shards", "distributed"]
    workspace.write("buildfile.toml", "".join(targets(f"p{n}", path) for n, path in enumerate(paths)))
    return workspace, workspace.build("//...")


def test_every_container_gives_the_same_file(containers):
    workspace, outcome = containers
    files = [target["files"] for label, target in outcome.targets.items() if label.endswith(":weights")]
    assert len(files) == 5 and all(entry == files[0] for entry in files)
    torch.testing.assert_close(
        safetensors.torch.load_file(workspace / "out/p0/weights/weights.safetensors"), STATE, rtol=0, atol=0
    )


def test_every_shard_is_hashed(containers):
    workspace, _ = containers
    index = (workspace / "shards/model.safetensors.index.json").read_bytes()
    save_shards(workspace / "shards", STATE | {"fc3.bias": torch.zeros(10)})
    assert (workspace / "shards/model.safetensors.index.json").read_bytes() == index
    assert workspace.build("//...").built == {"//p3:checkpoint", "//p3:weights"}
    assert not safetensors.torch.load_file(workspace / "out/p3/weights/weights.safetensors")["fc3.bias"].any()


def test_each_fault_is_named_and_leaves_no_output(workspace):
    whole = (EXAMPLE / "mnist.pt").read_bytes()
    workspace.write("pointer", "version https://git-lfs.github.com/spec/v1\n")
    workspace.write("page", "<!DOCTYPE html><title>403</title>")
    workspace.write("cut", whole[: len(whole) // 2])
    torch.save(STATE | SAVED, workspace / "twice")
    torch.save(STATE | {"fc3.bias": torch.full((10,), torch.nan)}, workspace / "diverged")
    torch.save({"model": STATE, "ema": STATE}, workspace / "averaged")
    save_shards(workspace / "holed")
    (workspace / "holed/model-00002-of-00002.safetensors").unlink()
    faults = {
        "pointer": "git-LFS pointer",
        "page": "HTML",
        "cut": "truncated",
        "twice": "keys collide",
        "diverged": "fc3.bias: 10 NaN",
        "averaged": 'select = "ema"',
        "holed": "missing shard",
    }
    workspace.write("buildfile.toml", "".join(targets(name, name) for name in faults))
    outcome = workspace.build("-k", "//...", code=1)
    assert "Traceback" not in outcome.stderr
    for name, words in faults.items():
        assert words in outcome.targets[f"//{name}:weights"]["error"]
        assert not (workspace / f"out/{name}/weights/weights.safetensors").exists()


def test_a_declared_digest_holds_the_file_to_it(workspace):
    torch.save(STATE, workspace / "a.pt")
    digest = hashlib.sha256((workspace / "a.pt").read_bytes()).hexdigest()
    workspace.write("buildfile.toml", targets("model", "a.pt", checkpoint=f'sha256 = "{digest.upper()}"'))
    workspace.build("//...")
    torch.save(prefixed("", scale=2), workspace / "a.pt")
    outcome = workspace.build("//...", code=1)
    assert digest in outcome.stderr and outcome.statuses["//model:weights"] == "skipped"
    assert not (workspace / "out/model/checkpoint/a.pt").exists()
