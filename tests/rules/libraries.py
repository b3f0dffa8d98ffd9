"""Tiny ONNX models, and libraries built from them without the engine."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from harness import require
from modelbuild.runtime.api import ARM_LINUX
from modelbuild_rules.shared.devices import probes
from modelbuild_rules.shared.devices.table import BUILT_IN
from modelbuild_rules.shared.toolchain import emulator
from modelbuild_rules.tvm_library.compiling import Recipe, resolve_device, split_model, write_parameters

FLOAT = onnx.TensorProto.FLOAT


def require_emulator(needed=True):
    require(not needed or emulator.find(ARM_LINUX), "qemu-user and the arm64 cross libraries")


def model_of(nodes, inputs, outputs, weights):
    """`inputs` and `outputs` are lists of (name, type, shape)."""
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info(*value) for value in inputs],
        [helper.make_tensor_value_info(*value) for value in outputs],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])


def weights_for(seed):
    random = np.random.default_rng(seed)
    shapes = {"fc.weight": (8, 5), "fc.bias": (5,)}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def classifier(seed=0, names=("input.1", "input.0", "scores", "best")):
    """Two inputs that are not in alphabetical order, a float output and an integer one."""
    first, second, scores, best = names
    nodes = [
        helper.make_node("Sub", [first, second], ["difference"], name="subtract"),
        helper.make_node("MatMul", ["difference", "fc.weight"], ["product"], name="multiply"),
        helper.make_node("Sigmoid", ["product"], ["squashed"], name="squash"),
        helper.make_node("Add", ["squashed", "fc.bias"], [scores], name="shift"),
        helper.make_node("ArgMax", [scores], [best], name="choose", axis=1, keepdims=0),
    ]
    inputs = [(first, FLOAT, ["batch", 8]), (second, FLOAT, ["batch", 8])]
    outputs = [(scores, FLOAT, ["batch", 5]), (best, onnx.TensorProto.INT64, ["batch"])]
    return model_of(nodes, inputs, outputs, weights_for(seed))


def classify(feed, weights):
    """What `classifier` computes."""
    product = (feed["input.1"] - feed["input.0"]) @ weights["fc.weight"]
    return 1 / (1 + np.exp(-product)) + weights["fc.bias"]


def feed_of(count, seed=0):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal((count, 8), np.float32) for name in ("input.1", "input.0")}


def device_of(name, **changes):
    return resolve_device(replace(BUILT_IN[name], **changes), {"cpu": probes.host()})


def build(model, folder, device="host", *, separate=False, batch=2):
    folder.mkdir(parents=True, exist_ok=True)
    parts = split_model(model)
    dims = {"batch": batch} if batch else {}
    Recipe(device_of(device), dims).build(parts.graph, None if separate else parts.values, folder)
    if separate:
        write_parameters(parts.values, folder)
    return folder
