"""Folders in which two checkpoints compete."""

import json

import pytest
import safetensors.torch
import torch
import transformers


def save(folder, name, value):
    """Weights that are all `value`, in one file or behind an index."""
    file = name.removesuffix(".index.json")
    if file != name:
        file = file.replace(".", "-00001-of-00001.", 1)
        (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": {"weight": file}}))
    write = safetensors.torch.save_file if file.endswith(".safetensors") else torch.save
    write({"weight": torch.full((2,), float(value))}, folder / file)


class Holder(transformers.PreTrainedModel):
    config_class = transformers.PretrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.weight = torch.nn.Parameter(torch.zeros(2))
        self.post_init()


@pytest.mark.parametrize(
    ("names", "config"),
    [
        (["model.safetensors.index.json", "model.safetensors"], {}),
        (["pytorch_model.bin.index.json", "model.safetensors"], {}),
        (["pytorch_model.bin.index.json", "pytorch_model.bin"], {}),
        (["pytorch_model.bin", "model.safetensors.index.json"], {}),
        (["model.safetensors", "ema.safetensors"], {"transformers_weights": "ema.safetensors"}),
    ],
)
def test_the_weights_are_those_that_transformers_loads(weights, tmp_path, names, config):
    (folder := tmp_path / "saved").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    for value, name in enumerate(names):
        save(folder, name, value)
    read = safetensors.torch.load(weights(folder))["weight"]
    assert read.tolist() == Holder.from_pretrained(folder).weight.tolist() == [1, 1]
    (warning,) = weights.warnings
    assert f"{names[1]} is read" in warning and f"not {names[0]}." in warning


@pytest.mark.parametrize(
    "names", [["unet.safetensors", "unet.safetensors.index.json"], [".metadata", "model.safetensors"]]
)
def test_rivals_that_no_one_loader_decides_between_are_refused(weights, tmp_path, names):
    (folder := tmp_path / "saved").mkdir()
    for name in names:
        (folder / name).touch()
    assert all(phrase in weights.error(folder) for phrase in ("several checkpoints", *names))
