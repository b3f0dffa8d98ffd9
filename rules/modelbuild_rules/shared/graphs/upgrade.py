"""Brings a graph of any age to one form: a recent opset, no local functions, and only real inputs."""

import onnx
import onnx.inliner

from modelbuild.api import ActionError
from modelbuild_rules.shared.graphs import walk

CONVERSION_ERRORS = (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError)

# Opset 13 brought per-channel quantization, and today's meaning of Softmax.
_OLDEST_KEPT = 13
_UPGRADED = 17
_UNBATCHED_SCAN = 9
# The first version whose initializers need not be inputs.
_OLDEST_IR = 4


def modernize(proto: onnx.ModelProto) -> onnx.ModelProto:
    """May change `proto`, and may return another."""
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto, convert_version=True)
    if 0 < (opset := walk.opset(proto)) < _OLDEST_KEPT:
        if opset < _UNBATCHED_SCAN and any(node.op_type == "Scan" for node in walk.all_nodes(proto.graph)):
            raise ActionError(
                f"the Scan of opset {opset} has a batch axis, which converting it would drop.\n"
                f"Export the model again with opset {_OLDEST_KEPT} or later."
            )
        try:
            proto = onnx.version_converter.convert_version(proto, _UPGRADED)
        except CONVERSION_ERRORS as error:
            raise ActionError(
                f"the model's opset {opset} cannot be converted to {_UPGRADED}: {error}\n"
                f"Export it again with opset {_OLDEST_KEPT} or later."
            ) from None
    real = {value.name for value in walk.real_inputs(proto.graph)}
    walk.keep(proto.graph.input, lambda value: value.name in real)
    proto.ir_version = max(proto.ir_version, _OLDEST_IR, _needed_ir(proto))
    fit_ir_version(proto)
    return proto


def fit_ir_version(proto: onnx.ModelProto) -> None:
    """New releases of `onnx` stamp files with a version that runtimes refuse, though nothing needs it."""
    proto.ir_version = min(proto.ir_version, max(_needed_ir(proto), 10))


def _needed_ir(proto: onnx.ModelProto) -> int:
    return onnx.helper.find_min_ir_version_for(list(proto.opset_import), ignore_unknown=True)
