"""`modelbuild init` writes a build file that builds, or says what it needs and writes nothing."""

import tomllib
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from torch import nn

from harness import REPOSITORY
from modelbuild.api import ActionError, UsageError
from modelbuild_rules.cli.init import module, toml

EXAMPLE = REPOSITORY / "examples/mnist"


def written(workspace):
    return tomllib.loads((workspace / "buildfile.toml").read_text())["target"]


def test_an_onnx_file_with_dynamic_dimensions(workspace):
    ids = helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, [None, "length"])
    result = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None, "length", 2])
    table = numpy_helper.from_array(np.arange(10, dtype=np.float32).reshape(5, 2), "table")
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "ids"], ["y"])], "g", [ids], [result], [table]
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)]), workspace / "m.onnx")
    workspace.run("init", "m.onnx", "--dim", "length=7", "--device", "raspberry-pi-5", "--device", "host")
    libraries = written(workspace)["deploy"]
    assert list(libraries) == ["raspberry-pi-5", "host"]
    assert libraries["host"]["dims"] == {"ids_0": 1, "length": 7}
    assert "//deploy:host" in workspace.build("-n", "//deploy/...").targets
    workspace.build("//model:onnx")


def test_nothing_is_overwritten(workspace):
    workspace.write("buildfile.toml", "mine, and not even TOML")
    assert "never overwrites" in workspace.run("init", EXAMPLE / "mnist.pt", code=2).stderr
    assert (workspace / "buildfile.toml").read_text() == "mine, and not even TOML"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["one.pt"], "Add --model"),
        (["two.pt", "--model", "net.py:Net"], "--select with one of: 'model', 'ema'"),
        (["none.pt"], "there is no file or folder none.pt"),
        (["one.pt", "--model", "net.py"], "expected FILE.py:NAME"),
        (["one.pt", "--device", "raspberry-pi5"], "Did you mean 'raspberry-pi-5'"),
        (["one.pt", "--input", "x=1,0"], "expected a positive size"),
        (["one.pt", "--task", "generate"], "takes the folder or the hub id of a `transformers` model"),
        (["lora"], "only an adapter. Run init on acme/base."),
    ],
)
def test_what_is_lacking_is_named(arguments, words, workspace):
    state = {"fc.weight": torch.ones(1)}
    torch.save(state, workspace / "one.pt")
    torch.save({"model": state, "ema": state}, workspace / "two.pt")
    workspace.write("lora/adapter_config.json", '{"base_model_name_or_path": "acme/base"}')
    workspace.write("lora/adapter_model.bin", (workspace / "one.pt").read_bytes())
    assert words in workspace.run("init", *arguments, code=2).stderr
    assert not (workspace / "buildfile.toml").exists()


texts = st.text(st.characters(codec="utf-8") | st.sampled_from("\"'\\\n\r\x7f\0#]}"), min_size=1)
scalars = texts | st.integers(-(2**63), 2**63 - 1) | st.booleans() | st.floats(allow_nan=False)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(texts, st.dictionaries(texts, scalars | st.lists(scalars), min_size=1))
def test_any_text_stays_text(path, args):
    attributes = {"path": path, "args": args}
    document = tomllib.loads(toml.render({("model", "onnx"): attributes}).decode())
    assert document == {"workspace": {}, "target": {"model": {"onnx": attributes}}}


def probe(factory, reference="net.py:Net", **given):
    metrics = {}
    empty = {name: {} for name in ("args", "config", "preprocessor", "shapes", "dims")}
    args = {"model": reference, "inputs": [], **empty, **given}
    module.probe(SimpleNamespace(args=args, load=lambda _: factory, metric=metrics.__setitem__))
    return metrics


class Reshaping(nn.Module):
    """Runs on 224x224 too, where it mixes up the batch."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(32 * 32, 2)
        self.conv = nn.Conv2d(3, 1, 1)

    def forward(self, x):
        return self.head(self.conv(x).view(-1, 32 * 32))


@pytest.mark.parametrize(
    ("factory", "shape", "is_guess"),
    [
        (lambda: nn.Linear(5, 2), ["batch", 5], False),
        (Reshaping, ["batch", 3, 32, 32], False),
        (lambda: nn.DataParallel(Reshaping()), ["batch", 3, 32, 32], False),
        (lambda: nn.Conv2d(2, 1, 3), ["batch", 2, 224, 224], True),
        (lambda: nn.Embedding(5, 2), ["batch", "sequence"], False),
    ],
)
def test_a_lone_input_is_found(factory, shape, is_guess):
    found = probe(factory)
    assert [spec["shape"] for spec in found["inputs"]] == [shape]
    assert any("other input sizes" in note for note in found["notes"]) == is_guess


def test_a_model_that_needs_more_says_which_option():
    with pytest.raises(ActionError, match=r"(?s)--arg.*in_features"):
        probe(nn.Linear)
    sizes = {"in1_features": 2, "in2_features": 3, "out_features": 1}
    with pytest.raises(UsageError, match=r"several inputs: input1, input2.*--input"):
        probe(nn.Bilinear, args=sizes)
    inputs = [{"name": "a", "shape": ["n", 2]}, {"name": "b", "shape": ["n", "width"]}]
    with pytest.raises(ActionError, match="--dim"):
        probe(nn.Bilinear, args=sizes, inputs=inputs)
    found = probe(nn.Bilinear, args=sizes, inputs=inputs, dims={"width": 3})
    assert (found["dims"], found["sample_dims"]) == ({"n": 1, "width": 3}, {"width": 3})


@pytest.mark.parametrize("name", ["pipeline", "Trainer", "TheirOwnModel"])
def test_a_config_names_only_a_model_class(name):
    with pytest.raises(UsageError, match=f"no model class {name}"):
        probe(None, f"transformers:{name}", config={"model_type": "bert"})


def test_ranges_come_from_the_configuration_and_end_where_the_model_does():
    import transformers

    tiny = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    # RoBERTa keeps two of its positions for padding.
    text = transformers.RobertaModel(transformers.RobertaConfig(max_position_embeddings=66, **tiny))
    assert probe(text)["dims"] == {"batch": 1, "sequence": {"max": 64, "typical": 32}}
    assert probe(text, dims={"sequence": 9})["dims"] == {"batch": 1, "sequence": 9}

    layers = {"conv_dim": [4, 4], "conv_kernel": [10, 4], "conv_stride": [5, 4]}
    config = transformers.Wav2Vec2Config(num_conv_pos_embedding_groups=1, **tiny, **layers)
    found = probe(transformers.Wav2Vec2Model(config), preprocessor={"sampling_rate": 100})
    assert found["dims"]["samples"] == {"min": 25, "max": 3000, "typical": 400}
