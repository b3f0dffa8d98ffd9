"""Properties of int8 and fp16 graphs, over seeded random architectures."""

import numpy as np
import onnx
import pytest
import torch

from modelbuild_rules.onnx.half import to_half, with_rounding
from modelbuild_rules.quantize.arithmetic import PORTABLE, Arithmetic
from modelbuild_rules.quantize.calibration import METHODS, observe
from modelbuild_rules.quantize.quantizer import Quantizer, Scheme
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.graphs.files import OnnxModel
from rules.support import Net, normal, perceptron, relative_error, stored

FEED = {"x": normal(16, 4, 6, 6)}


def random_net(seed):
    net, choose = Net(seed, x=["batch", 4, 6, 6]), np.random.default_rng(seed).choice
    values = [net.conv("stem", "x", 4, 4)]
    for index in range(6):
        name, source, other = f"n{index}", values[-1], str(choose(values))
        match choose(
            ["conv", "norm", "shared", "up", "Add", "Concat", "Relu", "Tanh", "Identity", "MaxPool"]
        ):
            case "conv":
                net.conv(name, source, 4, 4, size=int(choose([1, 3])), group=int(choose([1, 2, 4])))
            case "norm":
                net.norm(name, source, 4)
            case "shared":
                net.node("Conv", name, source, "stem.weight", "stem.bias", pads=[1] * 4)
            case "up":
                net.norm(
                    name, net.node("ConvTranspose", f"{name}t", source, net.weight(f"{name}w", 4, 4, 1, 1)), 4
                )
            case "Add":
                net.node("Add", name, source, other)
            case "Concat":
                net.conv(name, net.node("Concat", f"{name}c", source, other, axis=1), 8, 4)
            case "MaxPool":
                net.node("MaxPool", name, source, kernel_shape=[3, 3], pads=[1] * 4)
            case operator:
                net.node(str(operator), name, source)
        values.append(name)
    hidden = net.norm("hidden", net.linear("fc", net.node("Flatten", "flat", values[-1]), 144, 12), 12)
    return net.model(net.node("MatMul", "y", hidden, net.weight("matrix", 12, 5)), str(choose(values)))


def assert_close(model, original, error):
    onnx.checker.check_model(model.proto, full_check=True)
    assert (model.proto.graph.input, model.proto.graph.output) == (
        original.proto.graph.input,
        original.proto.graph.output,
    )
    actual = Reference(with_rounding(model))(FEED)
    for name, expected in Reference(original)(FEED).items():
        assert relative_error(actual[name], expected) < error


@pytest.mark.parametrize("seed", range(40))
def test_every_conversion_is_a_valid_graph_close_to_the_original(seed, tmp_path):
    original = OnnxModel(random_net(seed), tmp_path)
    arithmetic = [PORTABLE, Arithmetic("int8"), Arithmetic("int8", symmetric=True)][seed % 3]
    quantizer = Quantizer(original, arithmetic, [], lambda: [FEED], tmp_path)
    assert_close(quantizer.float_model, original, 1e-5)
    floats = tuple(layer.name for layer in quantizer.all_layers[seed % 4 :: 3])
    for scheme in (Scheme("mse", True), Scheme("minmax", False, floats), Scheme(None, seed % 2 == 0)):
        assert_close(quantizer.build(scheme), original, 0.1)
    half = original.copy()
    to_half(half, set(floats))
    assert_close(half, original, 5e-3)


def test_dead_channels_keep_their_bias(tmp_path):
    net = perceptron()
    net.weights["logits.weight"][:2] *= np.float32([[0], [1e-12]])
    original, feed = OnnxModel(net.model("logits"), tmp_path), {"x": normal(8, 32)}
    model = Quantizer(original, PORTABLE, [], lambda: [feed], tmp_path).build(Scheme("mse", True))
    np.testing.assert_allclose(
        Reference(model)(feed)["logits"][0, :2], net.weights["logits.bias"][:2], rtol=1e-4
    )


def test_a_weight_that_stands_out_keeps_all_eight_bits_in_a_portable_model(tmp_path):
    net = perceptron()
    net.weights["fc1.weight"][0, :3] = [0, 50, 0]
    quantizer = Quantizer(OnnxModel(net.model("logits"), tmp_path), PORTABLE, [], list, tmp_path)
    weights = stored(quantizer.build(Scheme(None, True)).proto.graph)["fc1.weight"].astype(int)
    assert weights[1, 0] == 127
    assert np.abs(weights[1:] + weights[:-1]).max() <= 128


def test_calibration_methods_treat_an_outlier_differently(tmp_path):
    values = normal(2_000_000)
    values[0] = 100
    net = Net(x=["n"])
    seen = observe(OnnxModel(net.model(net.node("Relu", "y", "x")), tmp_path), ["x"], [{"x": values}])["x"]
    highs = {method: seen.range(method)[1] for method in METHODS}
    assert 4 < highs["percentile"] < 5 < highs["mse"] < 100 <= highs["minmax"] < 101


@pytest.mark.parametrize("scheme", [Scheme("mse", True), Scheme(None, True), Scheme(None, False)])
def test_a_table_that_a_product_shares_stays_one_tensor(tmp_path, scheme):
    net, feed = Net(ids=["batch", 3]), {"ids": np.array([[0, 299, -7], [5, 5, 100]])}
    rows = net.node("Gather", "rows", net.weight("table", 300, 64), "ids")
    logits = net.node("MatMul", "logits", rows, net.node("Transpose", "columns", "table"))
    original = OnnxModel(net.model(logits, rows), tmp_path)
    model = Quantizer(original, PORTABLE, [], lambda: [feed], tmp_path).build(scheme)
    assert [array.dtype for array in stored(model.proto.graph).values() if array.size > 300] == ["int8"]
    for name, expected in Reference(original)(feed).items():
        assert relative_error(Reference(model)(feed)[name], expected) < 0.03


class Cells(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.lstm = torch.nn.GRU(8, 16, batch_first=True), torch.nn.LSTM(16, 16, batch_first=True)

    def forward(self, x):
        return self.lstm(self.gru(x)[0])[0]


def test_cells_as_pytorch_exports_them_with_a_dynamic_batch_are_layers(tmp_path):
    shapes = ({0: torch.export.Dim.AUTO},)
    program = torch.onnx.export(Cells().eval(), (torch.ones(2, 5, 8),), dynamic_shapes=shapes, optimize=False)
    quantizer = Quantizer(OnnxModel(program.model_proto, tmp_path), PORTABLE, [], list, tmp_path)
    assert [layer.operator for layer in quantizer.all_layers] == ["GRU", "LSTM"]
