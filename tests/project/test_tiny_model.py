"""The shortest way through the built-in rules, for `make test-quick`."""

import numpy as np
from safetensors.numpy import save_file

BUILD_FILE = """
    [target.checkpoint]
    rule = "checkpoint"
    path = "model.safetensors"

    [target.weights]
    rule = "weights"
    checkpoint = ":checkpoint"

    [target.onnx]
    rule = "onnx"
    weights = ":weights"
    model = "torch.nn:Linear"
    args = { in_features = 4, out_features = 3 }
    inputs = [{ name = "x", shape = [1, 4] }]

    [target.library]
    rule = "tvm_library"
    model = ":onnx"
    device = "host"
"""


def test_a_checkpoint_becomes_a_library_that_computes_its_model(workspace):
    random = np.random.default_rng(0)
    weight, bias, x = (random.standard_normal(shape, np.float32) for shape in ((3, 4), 3, (1, 4)))
    save_file({"weight": weight, "bias": bias}, workspace / "model.safetensors")
    np.savez(workspace / "x.npz", x=x)
    workspace.write("buildfile.toml", BUILD_FILE)
    workspace.run("run", "//:library", "--input", "x.npz", "--output", "y.npz")
    (y,) = np.load(workspace / "y.npz").values()
    np.testing.assert_allclose(y, x @ weight.T + bias, atol=1e-5)
    assert not workspace.build("//...").built
