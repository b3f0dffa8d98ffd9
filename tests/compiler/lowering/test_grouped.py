"""Weights of 4 and 8 bits in groups, in each stored form, against ONNX Runtime."""

import re

import pytest
from onnx import TensorProto, helper

from compiler.ranged import RangedGraph

KINDS = {"int4": (-8, 7), "uint4": (0, 15), "int8": (-128, 127), "uint8": (0, 255)}


class Grouped(RangedGraph):
    def codes(self, kind, shape):
        dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, kind.upper()))
        return self.parameter(self.random.integers(*KINDS[kind], shape, endpoint=True).astype(dtype))

    def blocked(self, kind, shape, axis, group, zeros=False, half=False):
        groups = [-(-n // group) if a == axis else n for a, n in enumerate(shape)]
        scales = self.weight(*groups, dtype="float16" if half else "float32")
        scales = self.op("Cast", scales, to=TensorProto.FLOAT) if half else scales
        operands = [self.codes(kind, shape), scales, *([self.codes(kind, groups)] if zeros else [])]
        return self.op("DequantizeLinear", *operands, axis=axis, block_size=group)

    def whole_numbers(self, depth):
        """Data that 8 bits hold exactly, so that a product is judged to the rounding of floats."""

        def draw(shape):
            values = self.random.integers(-127, 128, shape).astype("float32")
            values[..., ::8] = self.random.choice([-127, 127], values[..., ::8].shape)
            return values * 2.0 ** self.random.integers(-3, 3, (*shape[:-1], 1)).astype("float32")

        return self.input(1, "rows", depth, draw=draw)

    def model(self):
        model = super().model()
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        for node in model.graph.node:
            node.domain = "com.microsoft" * (node.op_type == "MatMulNBits")
        for output in model.graph.output:
            output.type.tensor_type.elem_type = TensorProto.FLOAT
        return model


def some_forms():
    graph = Grouped(opset=21, rows=(1, 70, 8))
    graph.check(
        graph.op("MatMul", graph.whole_numbers(64), graph.blocked("int4", (64, 37), 0, 32, half=True))
    )
    tied = graph.blocked("int8", (45, 40), 1, 16, zeros=True)
    graph.check(graph.op("Relu", graph.op("MatMul", graph.whole_numbers(40), graph.op("Transpose", tied))))
    indices = graph.input(1, "rows", draw=lambda shape: graph.random.integers(-45, 45, shape))
    graph.check(graph.op("Gather", tied, indices))
    return graph, indices


def test_every_form_stays_packed_and_is_exact(tmp_path):
    graph, indices = some_forms()
    graph.check(graph.op("Gather", graph.blocked("int4", (45, 33), 1, 16), indices))
    data = graph.whole_numbers(128)
    graph.check(graph.op("MatMul", data, graph.blocked("uint4", (128, 5), 0, 128, zeros=True)))
    graph.check(graph.op("MatMul", data, graph.blocked("int8", (128, 64), 0, 8)))
    for bits, zeros in (4, True), (8, False):
        operands = [graph.codes("uint8", (9, 4, 4 * bits)), graph.weight(36)]
        operands += [graph.codes("uint8", (18,)), "", graph.weight(9)] * zeros
        graph.check(graph.op("MatMulNBits", data, *operands, K=128, N=9, bits=bits, block_size=32))
    assert graph.verify(tmp_path, separate=True, draws=3)[1] == []


@pytest.mark.parametrize("device", ["x86-64-v3", "graviton3", "android-arm64", "armv7-linux", "wasm"])
def test_each_processor_s_instructions(tmp_path, device):
    some_forms()[0].verify(tmp_path, device, draws=1)


def test_arm_takes_the_data_by_element():
    graph = some_forms()[0]
    products = re.findall(r"\tsdot\t.*", graph.assembly("raspberry-pi-5", graph.dims))
    assert len(products) >= 64 and all(line.endswith("]") for line in products)


def test_weights_that_cannot_stay_packed_are_reported(tmp_path):
    graph = Grouped(opset=21, rows=(1, 2, 2))
    graph.check(graph.op("MatMul", graph.input("rows", 16), graph.blocked("int4", (16, 64), 1, 32)))
    (warning,) = graph.verify(tmp_path, draws=0)[1]
    assert "4,096 bytes of float32" in warning
