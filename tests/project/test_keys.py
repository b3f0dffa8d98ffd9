"""Every attribute of every rule reaches the key of a step, and those of `check` only that of the check."""

import pytest

from modelbuild.api import Planning, Rule
from modelbuild.core.attributes import Place
from modelbuild_rules import catalog
from modelbuild_rules.bundle.rule import Bundle
from modelbuild_rules.checkpoint.rule import Checkpoint
from modelbuild_rules.command.rule import Command
from modelbuild_rules.dataset.rule import Dataset, Images
from modelbuild_rules.onnx.rule import ModelInput, Onnx
from modelbuild_rules.onnx_file.rule import OnnxFile
from modelbuild_rules.preprocess.rule import Preprocess
from modelbuild_rules.quantize.rule import Quantize
from modelbuild_rules.shared.checks.attributes import Check
from modelbuild_rules.tvm_library.rule import TvmLibrary
from modelbuild_rules.tvm_tune.rule import TvmTune
from modelbuild_rules.weights.rule import Weights

INPUT = {"name": "x", "shape": ["n"]}
EXPORT = {"model": "a.py:f", "weights": ":w", "inputs": [INPUT], "precision": "fp16"}
CODE = {"srcs": ["a.txt"], "env": ["A"]}
SCORED = {"check": {"metric": "a.py:f"}}
COMPILED = {"model": ":m", "device": "host"}
RECOMPILED = {"model": ":n", "device": "graviton3", "dims": {"n": 2}}
CHECKS = {
    "data": ":d",
    "atol": 0.0,
    "rtol": 0.1,
    "min_cosine": 0.9,
    "max_accuracy_drop": 0.1,
    "metric": "b.py:f",
    "max_bytes": 9,
    "max_latency_ms": 1.0,
}
LANGUAGE = {"max_perplexity_rise": 0.1, "max_divergence": 0.1, "min_top_agreement": 0.9}
INPUTS = {"name": "y", "shape": ["m"], "dtype": "int64", "range": [0.0, 1.0]}
IMAGES = {
    "input": "x",
    "size": [2, 2],
    "resize": 3,
    "channels": 1,
    "mean": [1.0],
    "std": [2.0],
    "layout": "hwc",
    "interpolation": "bicubic",
    "raw": True,
    "crop_offset": "floor",
    "letterbox": [2, 2],
}
# A rule, its attributes, and another value for each.
CASES = [
    (Checkpoint, {"path": "a"}, {"path": "b", "sha256": "0" * 64}),
    (Checkpoint, {"hub": "a/b"}, {"hub": "a/c", "revision": "v2", "subfolder": "a"}),
    (Weights, {"checkpoint": ":c", "parts": {"a": ":a"}}, {"parts": {"b": ":a"}}),
    (Weights, {"checkpoint": ":c"}, {"checkpoint": ":d", "select": "ema", "drop": ["a"], "dtype": "fp16"}),
    (Weights, {"checkpoint": ":c"}, {"rename": {"a": "b"}, "allow_infinite": ["a"]}),
    (Weights, {"checkpoint": ":c"}, {"adapter": ":a"}),
    (Weights, {"checkpoint": ":c", "adapter": ":a"}, {"adapter_config": {"lora_alpha": 2}}),
    (TvmTune, COMPILED, {**RECOMPILED, "trials": 3, "seconds": 3}),
    (TvmLibrary, COMPILED, {**RECOMPILED, "schedules": "s.json", "params": "separate", **SCORED}),
    (TvmLibrary, COMPILED | SCORED, {**CODE, "symbol": "a", "link": "static", "state": {"a": "b"}}),
    (TvmLibrary, {"model": ":m", "device": "cuda-sm80"}, {"gpu_code": "source"}),
    (Bundle, {"targets": [":a"]}, {"targets": [":a", ":b"], "standalone": True, "format": "wheel"}),
    (Bundle, {"targets": [":a"], "format": "wheel"}, {"version": "2.0"}),
    (Command, {"run": ["a"], "outs": ["a"]}, {"run": ["a", "b"], "outs": ["b"], **CODE}),
    (Dataset, {"path": "a"}, {"path": "b", "limit": 1, "images": {"channels": 3}}),
    (Dataset, {"loader": "a.py:f"}, {"loader": "a.py:g", "args": {"a": 1}, **CODE}),
    (OnnxFile, {"path": "a"}, {"path": "b", "dims": {"n": 1}, **SCORED}),
    (OnnxFile, {"path": "a", **SCORED}, {"fix": {"x": 1}, "seed": 0, **CODE}),
    (OnnxFile, {"hub": "a/b", "file": "a"}, {"hub": "a/c", "revision": "v2", "file": "b"}),
    (Onnx, EXPORT, {"model": "a.py:g", "args": {"a": 1}, "config": ":c", "weights": ":v", "outputs": ["y"]}),
    (
        Onnx,
        EXPORT,
        {"dims": {"n": 3}, "opset": 21, "precision": "fp32", "keep_fp32": ["a"], **SCORED, **CODE},
    ),
    *((Onnx, EXPORT, {"inputs": [INPUT | {name: value}]}) for name, value in INPUTS.items()),
    (Dataset, {"path": "a", "images": {"resize": 3}}, {"images": {"resize": 3, "crop": False}}),
    *((Dataset, {"path": "a", "images": {}}, {"images": {name: value}}) for name, value in IMAGES.items()),
    (Dataset, {"path": "a", "images": {"letterbox": [2, 2]}}, {"images": {"letterbox": [2, 2], "fill": 0}}),
    (Preprocess, {"model": ":m"}, {"model": ":n", "input": "x", "resize": 2, "crop": 2, "letterbox": 2}),
    (
        Preprocess,
        {"model": ":m"},
        {"crop_offset": "floor", "interpolation": "bicubic", "bgr": True, **SCORED},
    ),
    (Preprocess, {"model": ":m", "letterbox": 2, **SCORED}, {"fill": 0, "mean": [1.0], "std": [2.0], **CODE}),
    (Quantize, {"model": ":m", "calibration": ":c"}, {"model": ":n", "mode": "dynamic", "calibration": ":d"}),
    (Quantize, {"model": ":m", "calibration": ":c"}, {"method": "minmax", "per_channel": False, **SCORED}),
    (Quantize, {"model": ":m", **SCORED}, {"device": "graviton3", "exclude": ["a"], **CODE}),
    (Quantize, {"model": ":m", "mode": "weights"}, {"bits": 8, "group": 64}),
    *((Quantize, {"model": ":m", "mode": "weights"}, {"check": {k: v}}) for k, v in LANGUAGE.items()),
    (Onnx, {"model": "a.py:f", "weights": ":w", "config": ":c", "task": "generate"}, {"config": ":d"}),
]


def keyed(rule, attributes):
    steps = rule.model_validate(attributes).steps(Planning("t", Place("", ""), {}, {}, {}))
    return {step.name: (step.args, step.inputs, step.env, step.user_code, step.machine) for step in steps}


@pytest.mark.parametrize(("rule", "attributes", "changes"), CASES)
def test_each_attribute_changes_a_key(rule, attributes, changes):
    for name, value in changes.items():
        assert keyed(rule, attributes | {name: value}) != keyed(rule, attributes), name


def test_no_attribute_is_left_out_above():
    rules = [each for each in vars(catalog).values() if isinstance(each, type) and issubclass(each, Rule)]
    assert len(rules) == 11
    for rule in rules:
        tried = {name for each, _, changes in CASES if each is rule for name in changes}
        # `task` cannot be changed alone, and chooses other steps.
        names = {field.alias or name for name, field in rule.model_fields.items()}
        assert tried == names - {"timeout", "task"}
    for table, tried in (
        (Check, CHECKS | LANGUAGE),
        (ModelInput, INPUTS),
        (Images, IMAGES | {"crop": False, "fill": 0}),
    ):
        assert tried.keys() == table.model_fields.keys()


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize(
    ("rule", "attributes"),
    [
        (Onnx, EXPORT),
        (OnnxFile, {"path": "a"}),
        (Preprocess, {"model": ":m"}),
        (Quantize, {"model": ":m"}),
        (Quantize, {"model": ":m", "mode": "auto"}),
    ],
)
def test_check_is_in_the_key_of_the_check_and_of_a_search_alone(rule, attributes, name):
    before = keyed(rule, attributes | SCORED)
    after = keyed(rule, attributes | {"check": SCORED["check"] | {name: CHECKS[name]}})
    steers = "mode" in attributes and name != "max_latency_ms"
    assert {step for step in before if before[step] != after[step]} == {"check", *["quantize"] * steers}
