"""What a build of //:embedded does, as one script with no cache: the same exporter, compiler and checks."""

import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from resnet import resnet18

from modelbuild.runtime import load
from modelbuild.runtime.api import Device
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_rules.shared.devices import probes
from modelbuild_rules.tvm_library.compiling import Recipe, resolve_device

onnxruntime.disable_telemetry_events()
folder = Path("plain")
folder.mkdir(exist_ok=True)
path, random = folder / "model.onnx", np.random.default_rng(0)


def images(count: int) -> np.ndarray:
    return random.standard_normal((count, 3, 224, 224), np.float32)


def compare(actual: np.ndarray, expected: np.ndarray) -> None:
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


state = torch.load("resnet.pt")
assert all(tensor.isfinite().all() for tensor in state.values())
model = resnet18().eval()
model.load_state_dict(state)
program = torch.onnx.export(
    model,
    (torch.from_numpy(images(2)),),
    input_names=["image"],
    output_names=["logits"],
    dynamic_shapes=({0: "batch"},),
    opset_version=20,
    optimize=False,
    verbose=False,
)
onnx.save(program.model_proto, path)

options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
reference = onnxruntime.InferenceSession(path, options)
with torch.no_grad():
    for batch in map(images, (2, 3, 1)):
        compare(reference.run(None, {"image": batch})[0], model(torch.from_numpy(batch)).numpy())

parts = split_model(path)
host = resolve_device(Device("host"), {"cpu": probes.host()})
Recipe(host, {"batch": 1}).build(parts.graph, parts.values, folder)
library = load(folder)
for batch in map(images, (1, 1, 1)):
    compare(library(image=batch)["logits"], reference.run(None, {"image": batch})[0])

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
optimized, library = onnxruntime.InferenceSession(path, options), load(folder, threads=1)
for run in (lambda: optimized.run(None, {"image": batch}), lambda: library(image=batch)) * 2:
    start = time.thread_time()
    run()
    print(time.thread_time() - start)
