"""Quantization-aware training: the export keeps the learned scales, and its products are integer ones."""

import numpy as np
import pytest
import torch

from modelbuild.runtime import load
from rules.support import Project, normal, relative_error, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.ao.quantization|reduce_range)")

SOURCE = """
import torch
import torch.ao.quantization as Q
from torch import nn

def net(backend, version=1):
    layers = nn.Sequential(
        Q.QuantStub(), nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 1), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5), Q.DeQuantStub(),
    )
    Q.fuse_modules_qat(layers, ["1", "2", "3"], inplace=True)
    layers.qconfig = Q.get_default_qat_qconfig(backend, version)
    return Q.prepare_qat(layers)
"""
# Scales for each tensor; and for each channel, with activations of 7 bits, in the older kind of quantizer.
KINDS = {"qnnpack": {"backend": "qnnpack"}, "x86": {"backend": "x86", "version": 0}}


def trained(kind):
    scope = {}
    exec(SOURCE, scope)
    torch.manual_seed(0)
    net = scope["net"](**KINDS[kind])
    for _ in range(4):
        net(torch.randn(8, 2, 8, 8))
    return net.eval()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("qat"))
    project.write("net.py", SOURCE)
    for kind, args in KINDS.items():
        torch.save(trained(kind).state_dict(), project / f"{kind}.pt")
        checkpoint = project.add(f"{kind}_checkpoint", "checkpoint", path=f"{kind}.pt")
        weights = project.add(f"{kind}_weights", "weights", checkpoint=checkpoint)
        inputs = [{"name": "x", "shape": ["batch", 2, 8, 8]}]
        model = project.add(kind, "onnx", model="net.py:net", args=args, weights=weights, inputs=inputs)
        project.add(f"{kind}_library", "tvm_library", model=model, device="host", dims={"batch": 4})
    return project.make()


@pytest.mark.parametrize("kind", KINDS)
def test_the_library_rounds_and_saturates_as_training_did(built, kind):
    x, net = normal(4, 2, 8, 8) * 3, trained(kind).apply(torch.ao.quantization.disable_observer)
    expected = net(torch.tensor(x)).detach().numpy()
    actual = load(built.output(f"{kind}_library", ""))(x=x)["output"]
    assert np.mean(np.isclose(actual, expected, atol=1e-6)) >= 0.9
    assert relative_error(actual, expected) < 0.02
    scale = stored(built.graph(kind))["5.weight_fake_quant.q_scale"]
    np.testing.assert_array_equal(scale.ravel(), net[5].weight_fake_quant.scale)


@pytest.mark.parametrize("kind", KINDS)
def test_every_product_is_lowered_to_integers(built, kind):
    from modelbuild_compiler.frontend.importer import import_model
    from modelbuild_compiler.frontend.parameters import split_model
    from modelbuild_compiler.ir.kernel import Contraction
    from modelbuild_compiler.lowering.module import lower
    from modelbuild_compiler.target.processor import PORTABLE

    assert (built.metrics(kind)["int8_layers"], built.metrics(kind)["float_layers"]) == (3, [])
    parts = split_model(built.output(kind))
    assert {array.dtype.name for array in parts.values.values() if array.ndim > 1} == {"int8"}
    kernels = lower(import_model(parts.graph, {"batch": 4}).module, PORTABLE).kernels
    products = [kernel for kernel in kernels if isinstance(kernel.core, Contraction)]
    assert [np.dtype(kernel.inputs[0].dtype).kind in "iu" for kernel in products] == [True] * 3
