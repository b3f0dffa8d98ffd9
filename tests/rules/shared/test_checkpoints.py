"""The same tensors give the same bytes in every container, and they are the tensors that torch reads."""

import argparse
import collections
import copy
import json
import os
import pickle
import resource
import sys
import types
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from modelbuild_rules.shared.checkpoints import tensor as tensors

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning"
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3))
        self.submodule = nn.Linear(3, 2)
        self.register_buffer("mask", torch.tensor([True, False]))
        self.plain_attribute = torch.ones(2)

    def forward(self, x):
        return self.submodule(self.body(x).mean((2, 3))) * self.mask + self.plain_attribute


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net().eval()


def optimizer_of(net):
    optimizer = torch.optim.Adam(net.parameters(), lr=0)
    net(torch.ones(1, 2, 3, 3)).sum().backward()
    optimizer.step()
    return optimizer


def prefixed(net, prefix):
    return {prefix + key: value for key, value in net.state_dict().items()}


def assert_same(content, expected):
    found = safetensors.torch.load(content)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        torch.testing.assert_close(found[name], tensor.detach(), rtol=0, atol=0, msg=name)


def wrapped_inside(net):
    net.body[0] = checkpoint_wrapper(net.body[0])
    net.submodule = torch.compile(net.submodule, backend="eager")
    return net


def views_of_one_storage(net):
    floats = {key: value for key, value in net.state_dict().items() if value.is_floating_point()}
    parts = torch.cat([value.flatten() for value in floats.values()]).split(
        [v.numel() for v in floats.values()]
    )
    return net.state_dict() | {
        key: part.view_as(floats[key]) for key, part in zip(floats, parts, strict=True)
    }


OBJECTS = {
    "plain dict in reverse": lambda net: dict(reversed(net.state_dict().items())),
    "parameters": lambda net: net.state_dict(keep_vars=True),
    "channels last": lambda net: net.to(memory_format=torch.channels_last).state_dict(),
    "views of one storage": views_of_one_storage,
    "compiled": lambda net: torch.compile(net, backend="eager").state_dict(),
    "parallel": lambda net: nn.DataParallel(net).state_dict(),
    "compiled in parallel": lambda net: prefixed(net, "module._orig_mod."),
    "parallel in compiled": lambda net: prefixed(net, "_orig_mod.module."),
    "wrapped inside": lambda net: wrapped_inside(net).state_dict(),
    "whole module": lambda net: net,
    "whole wrapped module": lambda net: nn.DataParallel(torch.compile(wrapped_inside(net), backend="eager")),
    "whole objects in a dict": lambda net: {"model": net, "optimizer": optimizer_of(net), "epoch": 3},
    "tuple": lambda net: (net.state_dict(), optimizer_of(net).state_dict(), 3),
    "defaultdict": lambda net: collections.defaultdict(list, {"net": net.state_dict()}),
    "beside scalars": lambda net: {
        **net.state_dict(),
        "epoch": 3,
        "optimizer": optimizer_of(net).state_dict(),
    },
    "training": lambda net: {
        "model": net.state_dict(),
        "adam": optimizer_of(net).state_dict(),
        "criterion": nn.CrossEntropyLoss(torch.ones(2)).state_dict(),
        "loss": torch.tensor(float("nan")),
        "val.acc": torch.tensor(0.5),
        "history": [torch.tensor(1.0)],
        "rng_state": torch.get_rng_state(),
        "numpy_state": np.random.RandomState(0).get_state(),
        "best": np.float64(0.9),
    },
    "lightning": lambda net: {
        "state_dict": net.state_dict(),
        "optimizer_states": [optimizer_of(net).state_dict()],
        "callbacks": {"ModelCheckpoint{'monitor': 'val.loss'}": {"best_model_score": torch.tensor(0.1)}},
        "hyper_parameters": {"backbone": nn.Linear(1, 1)},
        "datamodule_hyper_parameters": {"weight": torch.ones(2)},
    },
    "timm": lambda net: {
        "arch": "x",
        "state_dict": prefixed(net, "module."),
        "args": argparse.Namespace(lr=1),
    },
    "mmengine": lambda net: {
        "meta": {"epoch": 1},
        "state_dict": net.state_dict(),
        "message_hub": {"log_scalars": {"train/d0.loss": torch.ones(3)}},
        "param_schedulers": [{"last_step": 1}],
    },
}


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("name", OBJECTS)
def test_saved_objects(name, zipped, net, weights, tmp_path):
    expected = weights(net.state_dict())
    torch.save(OBJECTS[name](net), tmp_path / "x.ckpt", _use_new_zipfile_serialization=zipped)
    assert weights(tmp_path / "x.ckpt") == expected


def on_cuda(net, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
        torch.save(net.state_dict(), path)
    assert b"cuda:1" in path.read_bytes()


def with_absent_class(net, path):
    module = types.ModuleType("not_installed")
    module.Config = type("Config", (dict,), {"__module__": module.__name__})
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        torch.save({"model": net.state_dict(), "config": module.Config(lr=1)}, path)


def without_checksums(net, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(net.state_dict(), path)
    finally:
        torch.serialization.set_crc32_options(True)


def recompressed(net, path):
    torch.save(net.state_dict(), path.with_name("stored"))
    with (
        zipfile.ZipFile(path.with_name("stored")) as old,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))


def sharded(save, stem, suffix):
    def write(net, path):
        path.mkdir()
        homes = {key: f"{stem}-0000{n % 2 + 1}-of-00002{suffix}" for n, key in enumerate(net.state_dict())}
        for shard in set(homes.values()):
            # A tensor that the index does not list, or lists in the other shard, must not count.
            stale = {key: torch.zeros(1) for key in [*homes, "unlisted"]}
            save(stale | {k: v for k, v in net.state_dict().items() if homes[k] == shard}, path / shard)
        (path / f"{stem}{suffix}.index.json").write_text(json.dumps({"weight_map": homes}))

    return write


def trainer_folder(net, path):
    path.mkdir()
    torch.save(net.state_dict(), path / "best.pth")
    for name in ("optimizer.pt", "training_args.bin", "rng_state_0.pth", "._best.pth"):
        torch.save({"x.y": torch.zeros(1)}, path / name)


FILES = {
    "protocol 5": lambda net, path: torch.save(net, path, pickle_protocol=5),
    "cuda": on_cuda,
    "absent class": with_absent_class,
    "no checksums": without_checksums,
    "recompressed": recompressed,
    "pickle": lambda net, path: path.write_bytes(pickle.dumps(net.state_dict())),
    "pickle, protocol 2": lambda net, path: path.write_bytes(pickle.dumps(net.state_dict(), 2)),
    "safetensors": lambda net, path: safetensors.torch.save_file(net.state_dict(), path, {"format": "pt"}),
    "sharded safetensors": sharded(safetensors.torch.save_file, "model", ".safetensors"),
    "sharded pickles": sharded(torch.save, "pytorch_model", ".bin"),
    "trainer's folder": trainer_folder,
    "scripted": lambda net, path: torch.jit.script(net).save(path),
    "traced": lambda net, path: torch.jit.trace(net, torch.ones(1, 2, 3, 3)).save(path),
    "distributed": lambda net, path: dcp.save(net.state_dict(), checkpoint_id=path, no_dist=True),
    "distributed training": lambda net, path: dcp.save(
        {"app": {"model": net.state_dict(), "optim": optimizer_of(net).state_dict()}, "step": 3},
        checkpoint_id=path,
        no_dist=True,
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_files_and_folders(name, net, weights, tmp_path):
    FILES[name](net, tmp_path / "saved")
    assert_same(weights(tmp_path / "saved"), net.state_dict())
    assert weights(tmp_path / "saved") == weights(net.state_dict())


def test_more_shards_than_a_process_may_open_by_default(weights, tmp_path):
    state = {f"layer{n}.weight": torch.full((1,), n) for n in range(300)}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path / "saved", False, False), no_dist=True)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Earlier tests may have left files open in this process.
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 100, limits[1]))
    try:
        assert_same(weights(tmp_path / "saved"), state)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


class Chunked(dcp.DefaultSavePlanner):
    """Writes a matrix as the quarters that four ranks would hold."""

    def create_local_plan(self):
        plan = super().create_local_plan()
        (whole,) = plan.items
        plan.items.clear()
        for row, rows in ((0, 2), (2, 3)):
            for column, columns in ((0, 4), (4, 3)):
                chunk = dcp.ChunkStorageMetadata(torch.Size([row, column]), torch.Size([rows, columns]))
                data = copy.copy(whole.tensor_data)
                object.__setattr__(data, "chunk", chunk)
                index = dcp.metadata.MetadataIndex(whole.index.fqn, chunk.offsets)
                plan.items.append(dcp.WriteItem(index, dcp.planner.WriteItemType.SHARD, tensor_data=data))
        return plan

    def resolve_data(self, item):
        (row, column), (rows, columns) = item.tensor_data.chunk.offsets, item.tensor_data.chunk.sizes
        return self.state_dict[item.index.fqn][row : row + rows, column : column + columns].clone()


@pytest.mark.parametrize("block", [3, 16, 1000])
def test_distributed_chunks_are_put_together(block, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "BLOCK", block)
    state = {"fc.weight": torch.arange(35.0).reshape(5, 7)}
    writer = dcp.FileSystemWriter(tmp_path / "saved", single_file_per_rank=False)
    dcp.save(state, storage_writer=writer, planner=Chunked(), no_dist=True)
    assert len(list((tmp_path / "saved").glob("*.distcp"))) == 4
    assert_same(weights(tmp_path / "saved"), state)


@pytest.mark.parametrize("seed", range(20))
def test_any_view_in_any_block_size(seed, weights, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(tensors, "BLOCK", int(random.integers(1, 40)))
    storage = torch.arange(200.0)
    state = {}
    for number in range(8):
        rank = random.integers(0, 5)
        shape, strides = random.integers(0, 5, rank).tolist(), random.integers(0, 12, rank).tolist()
        state[f"t.{number}"] = storage.as_strided(shape, strides, int(random.integers(0, 20)))
    assert_same(weights(state), state)


def test_every_type_is_kept(weights, tmp_path):
    state = {f"t.{name}": torch.arange(3).to(getattr(torch, name)) for name in tensors.DTYPES_BY_NAME}
    safetensors.torch.save_file(state, tmp_path / "x.safetensors")
    assert_same(weights(state), state)
    assert weights(state) == weights(tmp_path / "x.safetensors")


def test_lazy_negation_and_conjugation(weights):
    value = torch.tensor([1 + 2j]).conj()
    assert_same(
        weights({"a": value, "b": torch.tensor([1 + 2j]).conj().imag}),
        {"a": torch.tensor([1 - 2j]), "b": torch.tensor([-2.0])},
    )


@pytest.mark.parametrize("source", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("target", ["float32", "float16", "bfloat16"])
def test_dtype_rounds_as_torch_does(source, target, weights):
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0)).to(source)
    steps = torch.tensor(70_000)
    assert_same(
        weights({"w": values, "n": steps}, dtype=target), {"w": values.to(getattr(torch, target)), "n": steps}
    )


def test_tied_weights_keep_both_names(weights, tmp_path):
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4))
    model[1].weight = model[0].weight
    safetensors.torch.save_model(model, tmp_path / "x.safetensors")
    assert_same(weights(model), model.state_dict())
    assert weights(tmp_path / "x.safetensors") == weights(model)


def test_a_whole_module_omits_buffers_that_are_not_persistent(net, weights):
    net.register_buffer("cache", torch.ones(2), persistent=False)
    assert_same(weights(net), net.state_dict())


@pytest.mark.parametrize("save", ["state_dict", "module", "script"])
@pytest.mark.parametrize("config", ["default", "per_channel", "float16"])
def test_dynamic_quantization_is_undone_with_a_warning(config, save, weights, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, 20), nn.LayerNorm(20), nn.Linear(20, 2, bias=False))
    quantized = quantization.quantize_dynamic(
        model, {nn.Linear: getattr(quantization, f"{config}_dynamic_qconfig")}
    )
    if save == "script":
        torch.jit.script(quantized).save(tmp_path / "x.pt")
    else:
        torch.save(quantized.state_dict() if save == "state_dict" else quantized, tmp_path / "x.pt")
    restored = {f"{n}.weight": quantized[n].weight().dequantize() for n in (0, 2)}
    assert_same(weights(tmp_path / "x.pt"), model.state_dict() | restored)
    assert "dequantized" in weights.warnings[0]


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(3, 4),
        lambda: nn.LSTM(4, 4, 2),
        lambda: nn.LSTM(3, 4, bidirectional=True),
        lambda: nn.GRU(4, 4, 2, bidirectional=True),
        lambda: nn.GRU(3, 4, 4),
        lambda: nn.GRUCell(3, 4),
        lambda: nn.Embedding(5, 4),
    ],
)
def test_other_dynamically_quantized_layers_load_into_the_float_model(layer, weights):
    torch.manual_seed(0)
    model = nn.Sequential(layer())
    embedding = isinstance(model[0], nn.Embedding)
    config = (
        quantization.float_qparams_weight_only_qconfig if embedding else quantization.default_dynamic_qconfig
    )
    quantized = quantization.quantize_dynamic(model, {"0": config})
    found = safetensors.torch.load(weights(quantized.state_dict()))
    torch.testing.assert_close(found, dict(model.state_dict()), rtol=0, atol=0.02)
