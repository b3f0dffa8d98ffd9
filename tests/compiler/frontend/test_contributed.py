"""What ONNX Runtime's quantizer and optimizer write compiles, and its products stay in integers."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime import quantization

from compiler.graphs import Graph, build, platform
from modelbuild.runtime import load
from modelbuild_compiler.frontend.importer import import_model
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.ir.kernel import Contraction, Kernel
from modelbuild_compiler.lowering.module import lower
from modelbuild_compiler.target.processor import processor_of
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.devices.resolve import machine_for
from modelbuild_rules.shared.graphs.files import OnnxModel

MICROSOFT = "com.microsoft"


def declared(graph):
    """ONNX cannot infer the types that these operators give, so ONNX Runtime is asked."""
    model = graph.model()
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for value, array in zip(model.graph.output, session.run(None, graph.feed), strict=True):
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        value.type.CopyFrom(helper.make_tensor_type_proto(kind, array.shape))
    return model


class ContributedGraph(Graph):
    def model(self):
        nodes, self.nodes, cases, self.cases = self.nodes, [], self.cases, {}
        model = super().model()
        self.nodes, self.cases = nodes, cases
        model.graph.node.extend(nodes)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in cases)
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
        return model


def products(model):
    """The types of the weights of each matrix product and convolution."""
    module = import_model(split_model(model).graph, {}).module
    kernels = lower(module, processor_of(machine_for(platform("host")))).kernels
    return [k.inputs[1].dtype for k in kernels if isinstance(k, Kernel) and isinstance(k.core, Contraction)]


def compare(graph, model, folder):
    build(model, folder / "library")
    graph.compare(load(folder / "library")(**graph.feed), Reference(OnnxModel(model, folder))(graph.feed))


@pytest.mark.parametrize(("kind", "per_channel"), [("QUInt8", False), ("QInt8", True)])
def test_a_file_in_qoperator_form(tmp_path, kind, per_channel):
    graph = Graph(opset=17)
    x = graph.input(2, 16, 6, 6)
    y = graph.op("Conv", x, graph.weight(16, 16, 3, 3, scale=0.1), graph.weight(16), pads=[1] * 4)
    y = graph.op("LeakyRelu", graph.op("Add", y, x), alpha=0.1)
    gated = graph.op("Mul", y, graph.op("Sigmoid", y))
    y = graph.op("Where", graph.input(2, 16, 6, 6, dtype="bool"), gated, y)
    pools = (graph.op(name, y, kernel_shape=[2, 2], strides=[2, 2]) for name in ("AveragePool", "MaxPool"))
    y = graph.op("Flatten", graph.op("GlobalAveragePool", graph.op("Concat", *pools, axis=1)))
    y = graph.op("Gemm", y, graph.weight(24, 32, scale=0.2), graph.weight(24), transB=1)
    y = graph.op("MatMul", y, graph.weight(24, 8, scale=0.2))
    # A step of a byte is under 1% of the largest value.
    for result in (gated, y, graph.op("Softmax", y)):
        graph.check(result, relative=0.02)
    onnx.save(graph.model(), tmp_path / "float.onnx")
    feeds = iter([graph.feed])
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})
    quantization.quantize_static(
        *(tmp_path / "float.onnx", tmp_path / "int8.onnx", reader(), quantization.QuantFormat.QOperator),
        per_channel=per_channel,
        extra_options={"ForceQuantizeNoInputCheck": True},
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType[kind],
    )
    model = onnx.load(tmp_path / "int8.onnx")
    wanted = "Add AveragePool Concat GlobalAveragePool LeakyRelu Mul Sigmoid Softmax Where"
    written = {node.op_type for node in model.graph.node if node.domain == MICROSOFT}
    assert written == {"QGemm", *(f"QLinear{name}" for name in wanted.split())}
    assert len(found := products(model)) >= 3 and set(found) == {"int8"}
    compare(graph, model, tmp_path)


def test_what_the_optimizer_writes_for_transformers(tmp_path):
    graph = ContributedGraph(opset=17)

    def op(*arguments, **attributes):
        return graph.op(*arguments, domain=MICROSOFT, **attributes)

    def scale(*shape):
        return graph.parameter(graph.random.uniform(0.002, 0.004, shape).astype("float32"))

    def byte(*shape):
        return graph.weight(*shape, dtype="uint8")

    x, data = graph.input(2, 5, 16), graph.input(2, 5, 16, dtype="uint8")
    mask, lengths = graph.given(np.int32([[1] * 5, [1, 1, 1, 0, 0]])), graph.given(np.int32([4, 2]))
    projection = graph.weight(16, 48, scale=0.3), graph.weight(48)
    graph.check(op("Attention", x, *projection, mask, num_heads=2))
    graph.check(op("Attention", x, *projection, lengths, num_heads=4, unidirectional=1, scale=0.3))
    graph.check(op("Attention", x, *projection, mask, "", graph.input(1, 2, 5, 5), num_heads=2))
    graph.check(op("FusedMatMul", x, graph.input(5, 2, 3), alpha=0.5, transA=1, transBatchB=1))
    graph.check(op("QuickGelu", x))
    ids = [graph.given(graph.random.integers(0, n, (2, 5), "int32")) for n in (9, 2)]
    shapes = (9, 16), (7, 16), (2, 16), (16,), (16,)
    tables = [graph.weight(*shape) for shape in shapes]
    coded = [*(byte(*shape) for shape in shapes), mask, *(make() for make in [scale] * 5 + [byte] * 5)]
    for result in op("EmbedLayerNormalization", *ids, *tables, mask, outputs=2):
        graph.check(result)
    graph.check(op("QEmbedLayerNormalization", *ids, *coded, outputs=2)[0])
    floats = products(declared(graph))

    stored = byte(16, 48), graph.weight(48), scale(), scale()
    graph.check(op("QAttention", data, *stored, mask, byte(), byte(), num_heads=2))
    graph.check(
        op("MatMulIntegerToFloat", data, byte(16, 8), scale(), scale(8), byte(), byte(8), graph.weight(8))
    )
    graph.check(op("DynamicQuantizeMatMul", x, graph.weight(16, 8, dtype="int8"), scale(8)), relative=0.01)
    cell = (
        x,
        byte(1, 16, 32),
        byte(1, 8, 32),
        *[""] * 5,
        scale(1),
        byte(1),
        scale(1, 32),
        graph.parameter(np.full((1, 32), 128, "uint8")),
    )
    graph.check(op("DynamicQuantizeLSTM", *cell, hidden_size=8, outputs=3)[0], relative=0.05)
    model = declared(graph)
    assert "int8" not in floats and products(model).count("int8") >= 3
    compare(graph, model, tmp_path)
