"""Results that are known at once: those of constants and shapes, and those that have no elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator
from tvm import relax

from modelbuild_compiler.frontend.narrow import narrow_result
from modelbuild_compiler.frontend.node import Sizes, dtype, shape
from modelbuild_compiler.sizes import varies

#: ONNX's evaluator is slow at these, or wrong for some of their uses, so even constants go to converters.
_UNEVALUATED = """
AveragePool Conv ConvInteger ConvTranspose GRU GridSample LRN LSTM Loop LpPool MaxPool RNN Resize
NonMaxSuppression Scan Slice TopK
"""
_NEVER_EVALUATED = frozenset(_UNEVALUATED.split())
#: It takes these, or their constants, through float32.
_NOT_IN_FLOAT64 = frozenset({"Erf", "Gelu", "GroupNormalization", "HardSwish", "RMSNormalization"})
#: What decides a shape has no more elements than this.
_LONGEST_SHAPE = 64


def fold(node: onnx.NodeProto, inputs: Sequence[Any], opset: int) -> list[np.ndarray] | None:
    """The node's results, if they do not depend on the model's inputs or parameters."""
    if node.domain not in ("", "ai.onnx") or "Sequence" in node.op_type or "Optional" in node.op_type:
        return None
    if any(isinstance(value, Sizes) for value in inputs) or (narrow_result(node) and node.op_type != "Cast"):
        return None
    inputs = list(inputs)
    if node.op_type in ("EyeLike", "Shape", "Size"):
        if varies(*shape(inputs[0])):
            return None
        inputs[0] = np.broadcast_to(np.zeros((), dtype(inputs[0])), shape(inputs[0]))
    elif node.op_type == "CastLike":
        inputs[1] = np.zeros((), dtype(inputs[1]))
    # One tensor may be two inputs, of which only one has a stand-in.
    named = {f"x{n}": value for n, value in enumerate(inputs) if value is not None}
    names = [f"x{n}" if value is not None else "" for n, value in enumerate(inputs)]
    alone = onnx.NodeProto(op_type=node.op_type, input=names, output=node.output, attribute=node.attribute)
    if not all(isinstance(v, np.ndarray) or isinstance(v.ty, relax.TensorType) for v in named.values()):
        return None
    if (empty := _empty_results(alone, named, opset)) is not None:
        return empty
    wide = any(dtype(value) == "float64" for value in named.values())
    if node.op_type in _NEVER_EVALUATED or (wide and node.op_type in _NOT_IN_FLOAT64):
        return None
    return _evaluate(alone, named, opset) if all(isinstance(v, np.ndarray) for v in named.values()) else None


def onnx_type(value: Any) -> onnx.TypeProto:
    extents = [str(extent) if varies(extent) else extent for extent in shape(value)]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype(value))), extents)


def _evaluate(node: onnx.NodeProto, inputs: dict[str, np.ndarray], opset: int) -> list[np.ndarray] | None:
    declared = [helper.make_value_info(name, onnx_type(value)) for name, value in inputs.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([node], "node", declared, outputs)
    try:
        with np.errstate(all="ignore"):
            results = iter(ReferenceEvaluator(graph, opsets={"": opset}).run(None, inputs))
    except Exception:
        # It refuses what it lacks with every kind of exception. The converter may have it, or says why not.
        return None
    # NumPy widens the integers that it sums.
    kind = inputs["x0"].dtype if node.op_type.startswith(("Reduce", "Cum")) else None
    return [np.array(next(results), kind) if name else np.empty(0) for name in node.output]


def _empty_results(node: onnx.NodeProto, inputs: dict[str, Any], opset: int) -> list[np.ndarray] | None:
    """The results, if ONNX infers that none has an element. TVM and the evaluator refuse many such."""
    small = {n: v for n, v in inputs.items() if isinstance(v, np.ndarray) and v.size <= _LONGEST_SHAPE}
    try:
        inferred = shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset),
            node,
            {name: onnx_type(value) for name, value in inputs.items()},
            {name: numpy_helper.from_array(value) for name, value in small.items()},
            opset_imports=[helper.make_opsetid("", opset)],
        )
    except (shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
        # The node may still be one that its converter takes. If it is not, that says why.
        return None
    results = []
    for name in node.output:
        kind = inferred.get(name, onnx.TypeProto()).tensor_type
        sizes = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in kind.shape.dim]
        if name and min(sizes, default=1) != 0:
            return None
        results.append(
            np.empty(sizes, helper.tensor_dtype_to_np_dtype(kind.elem_type)) if name else np.empty(0)
        )
    return results
