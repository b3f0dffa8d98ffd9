"""Adapters are merged as PEFT merges them, and never lost without a word."""

import copy
import json

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

from modelbuild.api import ActionError
from modelbuild.runtime import load
from modelbuild_rules.onnx.loading import load_weights
from modelbuild_rules.shared.checkpoints import tensor
from modelbuild_rules.weights import low_rank

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def bert():
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 6}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, **sizes))


def gpt2():
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=20, tie_word_embeddings=False, **sizes)
    return transformers.GPT2LMHeadModel(config)


def convolutions():
    return nn.Sequential(nn.Conv1d(3, 4, 3), nn.Conv2d(4, 4, (3, 2)), nn.Conv2d(4, 5, 1), nn.Conv3d(2, 3, 2))


def trained(factory, **settings):
    """The base model, and the PEFT model with every trainable tensor moved."""
    torch.manual_seed(0)
    base = factory()
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**{"r": 2, "lora_alpha": 5, **settings}))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    return base, model


def assert_merged(output, model):
    expected = copy.deepcopy(model).merge_and_unload().state_dict()
    torch.testing.assert_close(safetensors.torch.load(output), dict(expected), rtol=1e-5, atol=1e-6)


ATTENTION = {"target_modules": ["query", "dense"]}
VARIANTS = {
    "plain": (bert, ATTENTION),
    "rslora": (bert, {**ATTENTION, "use_rslora": True, "r": 3}),
    "patterns": (bert, {**ATTENTION, "rank_pattern": {"query": 4}, "alpha_pattern": {r"^bert.*1\..*y": 11}}),
    "dora": (bert, {"target_modules": ["dense", "word_embeddings"], "use_dora": True}),
    "embedding": (bert, {"target_modules": ["word_embeddings"]}),
    "biases": (bert, {**ATTENTION, "lora_bias": True, "bias": "all"}),
    "head": (bert, {**ATTENTION, "task_type": "SEQ_CLS", "bias": "lora_only"}),
    "tokens": (bert, {**ATTENTION, "trainable_token_indices": {"word_embeddings": [17, 3]}}),
    "transposed": (gpt2, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "both_orders": (gpt2, {"target_modules": ["c_proj", "lm_head"]}),
    "convolutions": (convolutions, {"target_modules": ["0", "1", "2", "3"]}),
    "dora_convolutions": (convolutions, {"target_modules": ["1", "2", "3"], "use_dora": True}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_adapter_is_merged_as_peft_does(variant, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor, "BLOCK", 7)
    monkeypatch.setattr(low_rank, "BLOCK", 7)
    factory, settings = VARIANTS[variant]
    base, model = trained(factory, **settings)
    model.save_pretrained(tmp_path / "lora")
    assert_merged(weights(base.state_dict(), tmp_path / "lora"), model)


@pytest.mark.parametrize("variant", ["dora", "head", "transposed"])
def test_the_state_dict_of_a_peft_model(variant, weights):
    factory, settings = VARIANTS[variant]
    _, model = trained(factory, **settings)
    config = {"lora_alpha": 5, "fan_in_fan_out": factory is gpt2}
    assert_merged(weights(model.state_dict(), adapter_config=config), model)


def test_the_base_may_lack_the_prefix_and_the_head(weights, tmp_path):
    base, model = trained(bert, **VARIANTS["head"][1])
    model.save_pretrained(tmp_path / "lora")
    assert_merged(weights(base.bert.state_dict(), tmp_path / "lora"), model)


def test_a_half_precision_base_keeps_the_update(weights, tmp_path):
    base, model = trained(lambda: bert().bfloat16().float(), target_modules=["query"])
    model.save_pretrained(tmp_path / "lora")
    merged = safetensors.torch.load(weights(base.bfloat16().state_dict(), tmp_path / "lora"))
    assert_merged(safetensors.torch.save({name: value.float() for name, value in merged.items()}), model)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peft_type": "IA3"}, "of type IA3"),
        ({"init_lora_weights": "pissa"}, "'pissa', which changes the base weights"),
        ({"alora_invocation_tokens": [1]}, "`alora_invocation_tokens`"),
        ({"lora_alpha": None}, "scale is unknown"),
        ({"lora_alpha": "8"}, "malformed"),
        ({"alpha_pattern": {"(": 1}}, "malformed"),
    ],
)
def test_what_cannot_be_merged_is_named(change, words, weights, tmp_path):
    base, model = trained(convolutions, target_modules=["0"])
    model.save_pretrained(tmp_path / "lora")
    config = tmp_path / "lora/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert words in weights.error(base.state_dict(), adapter=tmp_path / "lora")


def test_the_wrong_base_is_refused(weights, tmp_path):
    trained(convolutions, target_modules=["0"])[1].save_pretrained(tmp_path / "lora")
    assert "does not fit '0.weight'" in weights.error(
        {"0.weight": torch.ones(4, 3, 5)}, adapter=tmp_path / "lora"
    )
    assert "base model lacks" in weights.error({"1.weight": torch.ones(4, 3, 3)}, adapter=tmp_path / "lora")


def test_no_way_to_lose_an_adapter_is_silent(weights):
    base, model = trained(convolutions, target_modules=["0"])
    state = model.state_dict()
    with pytest.raises(ActionError, match=r"beside the base layers.*adapter_config"):
        load_weights(convolutions(), dict(state))
    with pytest.raises(ActionError, match=r"only a LoRA adapter.*`adapter`"):
        load_weights(convolutions(), peft.get_peft_model_state_dict(model))
    assert "what fine-tuning learned" in weights.error(state, drop=["*.lora_A", "*.lora_B"])
    assert weights(state, adapter_config={"lora_alpha": 0}) == weights(base.state_dict())

    model.add_adapter("other", peft.LoraConfig(target_modules=["1"]))
    state, config = model.state_dict(), {"lora_alpha": 5}
    assert "several adapters: default, other" in weights.error(state, adapter_config=config)
    assert_merged(weights(state, adapter_config=config, drop=["*.other"]), model)
    assert "what they learned is left out" in weights.warnings[-1]


def test_a_new_adapter_compiles_nothing(workspace):
    source = "from torch.nn import *\ndef net():\n    return Sequential(Linear(4, 6), ReLU(), Linear(6, 3))\n"
    workspace.write("net.py", source)
    workspace.write(
        "buildfile.toml",
        """
        [target]
        base = { rule = "checkpoint", path = "base.pt" }
        lora = { rule = "checkpoint", path = "lora" }
        weights = { rule = "weights", checkpoint = ":base", adapter = ":lora" }
        onnx.rule = "onnx"
        onnx.model = "net.py:net"
        onnx.weights = ":weights"
        onnx.inputs = [{ name = "x", shape = [2, 4] }]
        library = { rule = "tvm_library", model = ":onnx", device = "host", params = "separate" }
        """,
    )
    scope, x = {}, torch.randn(2, 4)
    exec(source, scope)
    for is_first, settings in (
        (True, {"target_modules": ["0"]}),
        (False, {"target_modules": ["0", "2"], "r": 3}),
    ):
        base, model = trained(scope["net"], **settings)
        torch.save(base.state_dict(), workspace / "base.pt")
        model.save_pretrained(workspace / "lora")
        outcome = workspace.build("//:library")
        assert ("//:library: compile\n" in outcome.stderr) == is_first
        torch.testing.assert_close(
            torch.tensor(load(workspace / "out/library")(x=x.numpy())["output"]), model(x)
        )
