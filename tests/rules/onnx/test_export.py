"""The `onnx` rule: loading weights, declared names, fp16, and the comparison with PyTorch."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers

from modelbuild.runtime import load
from rules.onnx import torch_models
from rules.support import Project, normal, relative_error, stored

IMAGE = [{"name": "x", "shape": ["batch", 1, 8, 8]}]


def seeded(factory, seed=0):
    torch.manual_seed(seed)
    return factory().eval()


def add_weights(project, name, state):
    torch.save(state, project / f"{name}.pt")
    checkpoint = project.add(f"{name}_checkpoint", "checkpoint", path=f"{name}.pt")
    return project.add(f"{name}_weights", "weights", checkpoint=checkpoint)


def add_export(project, name, model="Small", state=None, inputs=IMAGE, **attributes):
    weights = ":small_weights" if state is None else add_weights(project, name, state)
    return project.add(name, "onnx", model=f"net.py:{model}", weights=weights, inputs=inputs, **attributes)


def small_project(folder):
    project = Project(folder)
    project.write("net.py", Path(torch_models.__file__).read_bytes())
    add_export(project, "small", state=seeded(torch_models.Small).state_dict())
    return project


def bert():
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    return transformers.BertModel(config)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = small_project(tmp_path_factory.mktemp("export"))
    small = seeded(torch_models.Small).state_dict()

    add_export(
        project, "module", "Holder", {f"module.{k}": v for k, v in small.items()}, args={"name": "module"}
    )
    add_export(project, "prefixed", state={f"student.{key}": value for key, value in small.items()})
    unfit = {**small, "extra.weight": torch.ones(1), "head.weight": torch.ones(3, 5)}
    del unfit["norm.bias"]
    add_export(project, "unfit", state=unfit)
    ids, table = (
        [{"name": "ids", "shape": [2, 5], "dtype": "int64"}],
        seeded(torch_models.Tied).embed.weight.data,
    )
    add_export(project, "tied", "Tied", {"head.weight": table}, ids)
    add_export(project, "untied", "Tied", {"head.weight": table, "embed.weight": table + 1}, ids)

    pair = seeded(torch_models.Pair).state_dict()
    for name, names in {
        "dotted": ["input.1", "input.0"],
        "named": ["right", "left"],
        "lacking": ["left"],
    }.items():
        inputs = [{"name": each, "shape": ["batch", 4]} for each in names]
        add_export(
            project, name, "Pair", pair, inputs, outputs=["out.1", "out.0"] if name == "dotted" else None
        )
    project.add("dotted_library", "tvm_library", model=":dotted", device="host", dims={"batch": 2})

    add_export(project, "misexported", "Misexported")
    add_export(project, "faint", args={"gain": 1e-21}, opset=17)
    add_export(project, "branching", "Branching")
    add_export(
        project,
        "sized",
        "BranchOnSize",
        inputs=[{"name": "x", "shape": [1, 1, "height", 8]}],
        dims={"height": 20},
    )
    add_export(project, "parity", "BranchOnParity", inputs=[{"name": "x", "shape": [1, 1, "height", 8]}])
    add_export(project, "squeezing", "Squeezing")
    add_export(project, "dropping", "AlwaysDropping")
    add_export(project, "nan", "NotANumber")
    add_export(project, "old", opset=9)
    data = project.add_dataset("positive", x=np.abs(normal(5, 1, 8, 8)) + 0.1)
    add_export(project, "on_data", "NotANumber", check={"data": data})

    padded = [{"name": "x", "shape": [2, 6, 8]}, {"name": "padding_mask", "shape": [2, 6], "dtype": "bool"}]
    add_export(project, "encoder", "Encoder", seeded(torch_models.Encoder).state_dict(), padded)

    loud = {key: value * 1000 for key, value in seeded(torch_models.chain).state_dict().items()}
    add_export(project, "overflow", "chain", loud, [{"name": "x", "shape": [2, 4]}], precision="fp16")
    project.add("kept", **project.targets["overflow"], keep_fp32=["1", "2"])
    project.add("kept_nothing", **project.targets["overflow"], keep_fp32=["3"])

    seeded(bert).save_pretrained(project / "bert")
    config = project.add("bert_checkpoint", "checkpoint", path="bert")
    project.add(
        "bert",
        "onnx",
        model="transformers:AutoModel",
        config=config,
        weights=project.add("bert_weights", "weights", checkpoint=config),
        inputs=[
            {"name": n, "shape": ["batch", "tokens"], "dtype": "int64"}
            for n in ("attention_mask", "input_ids")
        ],
    )
    project.add("bert_int8", "quantize", model=":bert")
    project.add("bert_half", **{**project.targets["bert"], "precision": "fp16"})
    return project.make()


def expected(factory, *arrays, **named):
    with torch.no_grad():
        return seeded(factory)(*map(torch.tensor, arrays), **{k: torch.tensor(v) for k, v in named.items()})


def test_the_export_is_in_eval_mode_at_any_batch(built):
    x = normal(7, 1, 8, 8)
    np.testing.assert_allclose(
        built.infer("small", x=x)["output"], expected(torch_models.Small, x), atol=1e-5
    )


def test_the_initializers_are_the_state_dict_and_nothing_else(built):
    state = seeded(torch_models.Small).state_dict()
    del state["norm.num_batches_tracked"]
    np.testing.assert_equal(stored(built.graph("small")), {k: v.numpy() for k, v in state.items()})


def test_module_is_restored_for_a_model_that_needs_it(built):
    assert built.metrics("module")["prefix_added"] == "module."
    assert "module.conv.weight" in stored(built.graph("module"))


def test_one_uniform_prefix_is_reconciled_and_reported(built):
    assert built.metrics("prefixed")["prefix_removed"] == "student."
    assert "the prefix 'student.' is removed" in built.outcome.stderr
    assert built.output("prefixed").read_bytes() == built.output("small").read_bytes()


def test_a_tied_weight_that_is_stored_once_is_restored_and_samples_fit_its_table(built):
    assert built.metrics("tied")["tied_restored"] == ["embed.weight"]
    ids = np.arange(10).reshape(2, 5)
    assert (
        relative_error(built.infer("tied", ids=ids)["output"], expected(torch_models.Tied, ids).numpy())
        < 1e-5
    )


def test_declared_names_and_order_hold_through_onnx_and_the_library(built):
    graph, library = built.graph("dotted"), load(built.output("dotted_library", ""))
    assert [value.name for value in graph.input] == library.input_names == ["input.1", "input.0"]
    assert [value.name for value in graph.output] == ["out.1", "out.0"]
    feed = {"input.1": normal(2, 4, seed=1), "input.0": normal(2, 4, seed=2)}
    difference, rest = expected(torch_models.Pair, *feed.values())
    for outputs in (built.infer("dotted", **feed), library(**feed)):
        np.testing.assert_allclose(outputs["out.1"], difference, atol=1e-5)
        np.testing.assert_allclose(outputs["out.0"], rest["total"], atol=1e-5)


def test_inputs_named_as_parameters_bind_by_name(built):
    assert [value.name for value in built.graph("named").input] == ["right", "left"]
    feed = {"left": normal(3, 4, seed=1), "right": normal(3, 4, seed=2)}
    outputs = built.infer("named", **feed)
    assert list(outputs) == ["output_0", "output_1.total"]
    np.testing.assert_allclose(outputs["output_0"], expected(torch_models.Pair, **feed)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        (
            "unfit",
            ["1 missing", "norm.bias", "1 unexpected", "extra.weight", "[3, 5] in the weights, [3, 4]"],
        ),
        ("untied", ["ties 'head.weight' to 'embed.weight'"]),
        ("lacking", ["also needs 'right'"]),
        ("misexported", ["does not match PyTorch", "first part at node 'Sigmoid'"]),
        ("branching", ["cannot export", "net.py:", "x.sum() > 0"]),
        ("sized", ["does not match PyTorch", "depend on a size"]),
        ("parity", ["does not match PyTorch", "x [1, 1, 65, 8]", "depend on a size"]),
        ("dropping", ["other results each time", "training=self.training"]),
        ("nan", ["PyTorch itself gives NaN", "check.data"]),
        ("kept_nothing", ["keep_fp32: '3' matches no node"]),
        ("old", ["opset 9 was asked for"]),
        ("overflow", ["first part at node '1/Gemm'", "infinite in float16"]),
    ],
)
def test_a_fault_fails_the_build_and_is_named(built, name, phrases):
    for phrase in phrases:
        assert phrase in built.error(name)


def test_an_honest_model_with_faint_outputs_passes(built):
    assert built.metrics("faint")["max_abs_error"] < 1e-25
    assert built.metrics("faint")["opset"] == onnx.load(built.output("faint")).opset_import[0].version == 17


def test_a_bare_squeeze_keeps_a_batch_of_one(built):
    x = normal(1, 1, 8, 8)
    reference = expected(torch_models.Squeezing, x)[None]
    np.testing.assert_allclose(built.infer("squeezing", x=x)["output"], reference, atol=1e-5)


def test_a_transformer_encoder_with_padding_passes_and_leaves_no_cast_like(built):
    assert "CastLike" not in {node.op_type for node in built.graph("encoder").node}


def test_a_model_that_random_inputs_do_not_suit_is_checked_on_data(built):
    assert built.metrics("on_data")["samples"] == 5


@pytest.mark.parametrize(("name", "error"), [("bert", 1e-5), ("bert_half", 5e-3), ("bert_int8", 0.05)])
def test_a_transformers_class_is_built_from_its_config(built, name, error):
    feed = {
        "input_ids": np.arange(14).reshape(2, 7),
        "attention_mask": np.int64([[1] * 7, [1] * 4 + [0] * 3]),
    }
    outputs, reference = built.infer(name, **feed), expected(bert, **feed)
    assert list(outputs) == ["last_hidden_state", "pooler_output"]
    assert all(relative_error(outputs[key], reference[key].numpy()) < error for key in outputs)


def test_keep_fp32_cures_an_overflow(built):
    weights = stored(built.graph("kept"))
    assert [weights[f"{index}.weight"].dtype for index in range(3)] == [np.float16, np.float32, np.float32]


def test_bytes_are_the_same_elsewhere_and_retraining_changes_only_values(built, tmp_path):
    other = small_project(tmp_path / "another place")
    add_export(other, "retrained", state=seeded(torch_models.Small, seed=1).state_dict())
    other.make(env={"PYTHONHASHSEED": "7", "OMP_NUM_THREADS": "1"})
    assert other.output("small").read_bytes() == built.output("small").read_bytes()

    before, after = other.graph("small"), other.graph("retrained")
    assert before != after
    for tensor in (*before.initializer, *after.initializer):
        tensor.ClearField("raw_data")
    assert before == after


def test_a_comment_stops_at_onnx_and_a_tolerance_does_not_export_again(built, tmp_path):
    copy = small_project(tmp_path)
    copy.cache = built.cache
    copy.add("int8", "quantize", model=":small")
    copy.targets["small"]["check"] = {"min_cosine": 0.9}
    assert not copy.make().ran("small", "export")
    assert copy.ran("small", "check")
    assert copy.outcome.built >= {"//:small", "//:int8"}
    copy.edit("net.py", "class Small", "# A remark.\nclass Small")
    assert copy.make().outcome.built == {"//:small"}
