"""A two-layer model whose weights and last layer can be changed, and a workspace that tunes it."""

import numpy as np
import onnx
from onnx import numpy_helper

BUILD_FILE = """
[workspace]

[target.model]
rule = "onnx_file"
path = "model.onnx"

[target.tune]
rule = "tvm_tune"
model = ":model"
device = "host"
dims = { batch = 32 }
trials = 4

[target.library]
rule = "tvm_library"
model = ":model"
device = "host"
dims = { batch = 32 }
schedules = ":tune"
"""


def parsed(text, shapes, seed=0):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {text}')
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        model.graph.initializer.append(
            numpy_helper.from_array(random.standard_normal(shape, np.float32) / 8, name)
        )
    return model


def two_layers(seed=0, classes=128):
    text = f"""net (float[batch, 128] x) => (float[batch, {classes}] y) {{
        hidden = MatMul(x, first)
        active = Relu(hidden)
        y = MatMul(active, second)
    }}"""
    return parsed(text, {"first": (128, 160), "second": (160, classes)}, seed)


def lay_out(workspace, **model):
    workspace.write("buildfile.toml", BUILD_FILE)
    workspace.write("model.onnx", two_layers(**model).SerializeToString())
    return workspace
