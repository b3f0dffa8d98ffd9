"""Runs ONNX graphs on ONNX Runtime so that the results are what the graph means, on any host."""

import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnxruntime

from modelbuild.api import ActionError
from modelbuild.runtime.api import processor
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import MODEL, OnnxModel

INTEGER_OPERATORS = {"ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", "QGemm"}
INTEGER_OPERATORS |= {"DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QAttention"}

_FATAL_ONLY = 4
_MOST_ABREAST = 8
_NO_DOUBLES = "\nThe model takes float64, in which ONNX Runtime lacks many operators. Convert it to float32."


class Reference:
    """A model that is ready to run. With `values`, it returns those in place of its outputs.

    Threads change the order of sums. So a `repeatable` one gives each feed one thread, and runs several.
    A `folded` one computes what depends only on weights once, which is worth it for many small calls.
    """

    def __init__(
        self,
        model: OnnxModel,
        values: Sequence[str] | None = None,
        *,
        repeatable: bool = False,
        folded: bool = False,
    ) -> None:
        if values is not None:
            model = model.copy()
            del model.proto.graph.output[:]
            model.proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in values)
            walk.prune(model.proto.graph)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if folded:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        if any(node.op_type in INTEGER_OPERATORS for node in walk.all_nodes(model.proto.graph)):
            # Without VNNI, x86 sums of u8 x s8 saturate. The pass that avoids them is an extended one.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            options.add_session_config_entry("session.x64quantprecision", "1")
            model = _with_wide_products(model)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        cores = processor.cores()
        options.intra_op_num_threads = 1 if repeatable else cores
        self._abreast = min(cores, _MOST_ABREAST) if repeatable else 1
        self._session = open_session(model, options)
        self.output_names = [output.name for output in self._session.get_outputs()]

    def __call__(self, feed: Feed) -> Feed:
        with _explained("run"):
            return dict(zip(self.output_names, self._session.run(None, feed), strict=True))

    def each(self, feeds: Sequence[Feed]) -> Iterator[Feed]:
        """The results in order, of which only a few are held at a time."""
        with ThreadPoolExecutor(self._abreast) as pool:
            for start in range(0, len(feeds), self._abreast):
                yield from pool.map(self, feeds[start : start + self._abreast])

    def run(self, feeds: Sequence[Feed]) -> list[Feed]:
        return list(self.each(feeds))


def _with_wide_products(model: OnnxModel) -> OnnxModel:
    """That pass mends only stored weights, so a `MatMulInteger` by a computed operand is done in int32."""
    computed, names = walk.activations(model.proto.graph), walk.Names(model.proto.graph)

    def is_exposed(node: onnx.NodeProto) -> bool:
        return node.op_type == "MatMulInteger" and node.input[1] in computed

    if not any(map(is_exposed, model.proto.graph.node)):
        return model
    model, nodes = model.copy(), []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(onnx.helper.make_node(operator, inputs, [names.fresh(operator)], **attributes))
        return str(nodes[-1].output[0])

    def centred(codes: str, zero: str) -> str:
        wide = [add("Cast", name, to=onnx.TensorProto.INT32) for name in (codes, zero) if name]
        return add("Sub", *wide) if zero else wide[0]

    for node in model.proto.graph.node:
        if is_exposed(node):
            operands = list(map(centred, node.input[:2], [*node.input[2:], "", ""]))
            node = onnx.helper.make_node("MatMul", operands, node.output, node.name)
        nodes.append(node)
    walk.set_nodes(model.proto.graph, nodes)
    return model


def intermediates(model: OnnxModel, feed: Feed) -> Feed:
    """Every floating-point tensor that the graph computes from its inputs, in the graph's order."""
    graph = model.proto.graph
    varying = walk.activations(graph)
    values = Reference(model, [name for node in graph.node for name in node.output if name in varying])(feed)
    return {n: v for n, v in values.items() if isinstance(v, np.ndarray) and v.dtype.kind == "f" and v.size}


def latency_ms(model: OnnxModel, feed: Feed) -> float:
    """The median time of one inference on this machine, with all of ONNX Runtime's optimizations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = processor.cores()
    session = open_session(model, options)
    times: list[float] = []
    with _explained("run"):
        session.run(None, feed)
        while len(times) < 5 or (len(times) < 200 and sum(times) < 1):
            start = time.perf_counter()
            session.run(None, feed)
            times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def open_session(model: OnnxModel, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(model.folder)
    )
    is_double = any(
        value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for value in model.proto.graph.input
    )
    with _explained("load", _NO_DOUBLES * is_double):
        return onnxruntime.InferenceSession(
            model.folder / MODEL if model.unedited else model.proto.SerializeToString(),
            options,
            providers=["CPUExecutionProvider"],
            enable_fallback=False,
        )


@contextmanager
def _explained(verb: str, if_unimplemented: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        advice = if_unimplemented * ("NOT_IMPLEMENTED" in str(error))
        raise ActionError(f"ONNX Runtime cannot {verb} the model: {str(error).strip()}{advice}") from None
