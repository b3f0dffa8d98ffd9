"""Bad checkpoints are named as what they are, and none of them runs code."""

import gzip
import json
import pickle
import random
import struct
import zipfile

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from modelbuild.api import ActionError
from modelbuild_rules.shared.checkpoints import safetensors_file

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

STATE = {"fc.weight": torch.arange(600.0).reshape(20, 30), "fc.bias": torch.ones(20)}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 44\n"
SAVERS = {
    "zip": lambda path: torch.save(STATE, path),
    "legacy": lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False),
    "safetensors": lambda path: safetensors.torch.save_file(STATE, path),
}


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LFS, "git-LFS pointer"),
        (LFS.replace(b"\n", b"\r\n"), "git-LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html>Sign in</html>", "HTML"),
        (b"\xef\xbb\xbf<html><body>404</body></html>", "HTML"),
        (b"", "empty"),
        (b"Entry not found", "Entry not found"),
        (gzip.compress(b"x" * 99, mtime=0), "Unpack it"),
        (b"\x08\x0a\x12\x07pytorch", "onnx_file"),
    ],
)
def test_files_that_are_not_checkpoints(content, words, weights, path):
    path.write_bytes(content)
    message = weights.error(path)
    assert message.startswith("model.pt ") and words in message


@pytest.mark.parametrize("container", SAVERS)
def test_a_file_cut_anywhere_is_truncated(container, weights, path):
    SAVERS[container](path)
    whole = path.read_bytes()
    for length in [1, 3, 9, *range(15, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        assert "model.pt is truncated" in weights.error(path), length


@pytest.mark.parametrize("container", SAVERS)
def test_flipped_bytes_never_give_a_traceback(container, weights, path):
    SAVERS[container](path)
    whole, clean, chance, refused = path.read_bytes(), weights(path), random.Random(0), 0
    for _ in range(300):
        content = bytearray(whole)
        content[chance.choice([chance.randrange(500), -chance.randrange(1, 700)])] = chance.randrange(256)
        path.write_bytes(content)
        try:
            result = weights(path)
        except ActionError:
            refused += 1
        else:
            assert container != "zip" or result == clean, "only a zip archive has checksums"
    assert refused > 30


def test_a_flipped_value_fails_its_checksum(weights, path):
    torch.save(STATE, path)
    path.write_bytes(path.read_bytes().replace(struct.pack("<f", 599), struct.pack("<f", 598)))
    assert "'fc.weight' in model.pt is damaged" in weights.error(path)


@pytest.mark.parametrize("container", ["zip", "legacy", "pickle", "distributed"])
def test_no_code_runs(container, weights, path, tmp_path):
    marker = tmp_path / "marker"
    calls = [Call(open, str(marker), "w"), Call(exec, f"open({str(marker)!r}, 'w')")]
    if container == "distributed":
        metadata = dcp.save(STATE, checkpoint_id=path, no_dist=True)
        metadata.storage_meta = calls
        (path / ".metadata").write_bytes(pickle.dumps(metadata))
    elif container == "pickle":
        path.write_bytes(pickle.dumps({"model": STATE, "hooks": calls}))
    else:
        torch.save({"model": STATE, "hooks": calls}, path, _use_new_zipfile_serialization=container == "zip")
    assert weights(path) == weights(STATE)
    assert not marker.exists()
    pickle.loads(pickle.dumps(calls[1]))
    assert marker.exists(), "the planted call does run when it is unpickled in the usual way"


@pytest.mark.parametrize(
    ("offset", "shape", "strides", "words"),
    [
        (0, (5,), (1,), "reaches past"),
        (4, (1,), (1,), "reaches past"),
        (0, (2, 2), (1 << 62, 1), "reaches past"),
        (-1, (1,), (1,), "impossible"),
        (3, (2,), (-1,), "impossible"),
        (0, (1 << 70,), (0,), "impossible"),
        (0, (1 << 20, 1 << 20), (0, 0), "The limit"),
        (0, (2, 2), (1,), "damaged"),
    ],
)
def test_impossible_views(offset, shape, strides, words, weights):
    storage = torch.ones(4)._typed_storage()
    view = Call(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, False, {})
    assert words in weights.error({"fc.weight": view})


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [2], "data_offsets": [-8, 0]},
        {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
        {"dtype": "F32", "shape": [2], "data_offsets": None},
    ],
)
def test_impossible_safetensors_headers(entry, weights, path):
    header = json.dumps({"w": entry}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(8))
    assert "model.pt is damaged" in weights.error(path)


def test_sizes_that_would_exhaust_memory(weights, path):
    path.write_bytes(struct.pack("<Q", 1 << 60) + b'{"w":{}}')
    assert "claims a header" in weights.error(path)
    path.write_bytes(b"\x80\x02}r\xff\xff\xff\x7f.")
    assert "more objects than it holds" in weights.error(path)
    path.write_bytes(b"\x80\x04\x8e" + struct.pack("<Q", 1 << 50) + b"x.")
    assert "truncated" in weights.error(path)


def test_graphs_that_never_end(weights):
    loop = {"model": STATE}
    loop["self"] = loop
    assert weights(loop) == weights(STATE)
    wide = deep = STATE
    for _ in range(40):
        wide, deep = [wide, wide], [[[deep]]]
    assert "more than 1,000,000 tensors" in weights.error(wide)
    assert "more than 100 deep" in weights.error(deep)


def test_a_zip_archive_of_something_else(weights, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("run/best.pt", "")
    assert "run/best.pt" in weights.error(path)


def test_frozen_torchscript(weights, path):
    torch.jit.freeze(torch.jit.script(torch.nn.Linear(2, 2).eval())).save(path)
    assert "frozen" in weights.error(path)


@pytest.mark.parametrize(
    ("tensor", "words"),
    [(torch.ones(2, device="meta"), "meta device"), (torch.eye(2).to_sparse(), "sparse tensor")],
    ids=["meta", "sparse"],
)
def test_an_unreadable_tensor_matters_only_if_it_is_kept(tensor, words, weights):
    message = weights.error(STATE | {"odd": tensor})
    assert "'odd'" in message and words in message
    assert weights(STATE | {"odd": tensor}, drop=["odd"]) == weights(STATE)


@pytest.fixture
def shards(tmp_path):
    folder = tmp_path / "shards"
    folder.mkdir()
    homes = {key: f"model-0000{number}-of-00002.safetensors" for number, key in enumerate(STATE, 1)}
    for key, name in homes.items():
        safetensors.torch.save_file({key: STATE[key]}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def test_faults_in_a_sharded_folder(shards, weights):
    first, second, index = sorted(shards.iterdir())
    second.write_bytes(first.read_bytes())
    assert f"'fc.bias' in {second.name}, which does not hold it" in weights.error(shards)
    second.write_bytes(LFS)
    assert f"{second.name} is a git-LFS pointer" in weights.error(shards)
    second.unlink()
    assert f"missing shard: {index.name} lists {second.name}" in weights.error(shards)
    index.write_text('{"weight_map": ')
    assert f"{index.name} is damaged" in weights.error(shards)
    index.write_bytes(LFS)
    assert f"{index.name} is a git-LFS pointer" in weights.error(shards)
    index.unlink()
    assert "whose index (*.index.json) is missing" in weights.error(shards)


@pytest.mark.parametrize("name", ["../model.pt", "a/../../model.pt", "{path}", "", 7])
def test_a_shard_outside_the_folder(name, shards, weights, path):
    torch.save(STATE, path)
    homes = dict.fromkeys(STATE, str(path) if name == "{path}" else name)
    (shards / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert "outside the checkpoint's folder" in weights.error(shards)


def test_faults_in_a_distributed_folder(weights, path):
    metadata = dcp.save(STATE, checkpoint_id=path, no_dist=True)
    shard, index = path / "__0_0.distcp", path / ".metadata"
    shard.write_bytes(shard.read_bytes()[:-10])
    assert "__0_0.distcp is truncated" in weights.error(path)
    metadata.state_dict_metadata["fc.weight"].size = torch.Size([1 << 40, 30])
    metadata.state_dict_metadata.pop("fc.bias")
    shard.write_bytes(shard.read_bytes() + bytes(10))
    index.write_bytes(pickle.dumps(metadata))
    assert "is damaged" in weights.error(path)
    shard.rename(path / "other.distcp")
    assert "missing shard" in weights.error(path)
    next(iter(metadata.storage_data.values())).relative_path = "../x.distcp"
    index.write_bytes(pickle.dumps(metadata))
    assert "outside the checkpoint's folder" in weights.error(path)
    index.unlink()
    assert ".metadata file is missing" in weights.error(path)


def test_a_folder_of_several_checkpoints(weights, path):
    path.mkdir()
    for name in ("best.pt", "last.pt"):
        torch.save(STATE, path / name)
    assert "several checkpoints: best.pt, last.pt" in weights.error(path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_non_finite_weights(dtype, weights):
    mask = {"attention.mask": torch.tensor([0, -torch.inf], dtype=dtype)}
    diverged = {"fc.bias": torch.tensor([torch.nan, torch.inf, 1], dtype=dtype)}
    message = weights.error(STATE | mask | diverged)
    assert (
        "non-finite" in message and "fc.bias: 1 NaN and 1 infinite" in message and "attention.mask" in message
    )
    assert "attention.mask" in safetensors.torch.load(
        weights(mask, allow_infinite=["*.mask"], dtype="float16")
    )
    assert "1 NaN" in weights.error(diverged, allow_infinite=["fc"])


def test_overflow_in_a_narrower_type(weights):
    assert "'w' holds 70000, which overflows float16" in weights.error(
        {"w": torch.tensor([7e4])}, dtype="float16"
    )


def test_the_comparison_with_the_source_can_fail(weights, monkeypatch):
    write = safetensors_file.write

    def write_one_wrong_bit(tensors, output):
        write(tensors, output)
        content = bytearray(output.read_bytes())
        content[-4] ^= 1
        output.write_bytes(content)

    monkeypatch.setattr(safetensors_file, "write", write_one_wrong_bit)
    assert "'fc.weight' in weights.safetensors differs from the checkpoint" in weights.error(STATE)
