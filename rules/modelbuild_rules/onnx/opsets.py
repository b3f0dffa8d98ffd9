"""Delivers the opset that was asked for, or fails. The exporter itself would only warn."""

import onnx
import onnxscript.optimizer
import torch

from modelbuild.api import ActionError
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.upgrade import CONVERSION_ERRORS

OLDEST_EXPORTED = 18


def graph_of(program: torch.onnx.ONNXProgram, opset: int) -> onnx.ModelProto:
    if opset < OLDEST_EXPORTED:
        # Older operators take as attributes what newer ones take as inputs, so those must be constants.
        stored = set(program.model.graph.initializers.values())
        onnxscript.optimizer.fold_constants(
            program.model, should_fold=lambda node: False if stored.intersection(node.inputs) else None
        )
    return program.model_proto


def at_opset(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    exported = walk.opset(proto)
    if exported == opset:
        return proto
    for node in walk.all_nodes(proto.graph):
        # The converter would keep this, though it is the default and older operators do not know it.
        walk.keep(node.attribute, lambda a: a.name != "noop_with_empty_axes" or a.i != 0)
    try:
        converted = onnx.version_converter.convert_version(proto, opset)
        onnx.checker.check_model(converted)
    except (*CONVERSION_ERRORS, onnx.checker.ValidationError) as error:
        reason = str(error).partition(" failed: ")[2] or str(error)
        raise ActionError(
            f"opset {opset} was asked for, but this model cannot be converted to it. "
            f"Set opset = {exported}.\n  {reason.splitlines()[0]}"
        ) from None
    del converted.graph.value_info[:]
    return converted
