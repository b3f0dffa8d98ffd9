"""Imports a model as one Relax function, `main(inputs..., parameters...)`, in which every shape is fixed.

Nodes are taken one at a time. One that depends only on constants and shapes is evaluated on the spot, which
leaves no shape arithmetic for TVM's converters. float16 is a way to store: it is widened wherever it appears.
"""

import warnings
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper
from tvm import IRModule, ir, relax, tirx
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, _get_convert_map, onnx_input

from modelbuild_compiler.errors import CompileError, UnsupportedOperators
from modelbuild_compiler.frontend.folding import fold, onnx_type
from modelbuild_compiler.frontend.interface import TensorSpec, dtype_of, input_spec, stored_spec
from modelbuild_compiler.frontend.node import CONVERTERS, Node, dtype, shape
from modelbuild_compiler.frontend.operators import (  # noqa: F401
    composite,
    convolutions,
    elementwise,
    indexing,
    quantized,
    recurrent,
    reductions,
    resampling,
    sequences,
    spectra,
)
from modelbuild_compiler.frontend.parameters import is_parameter
from modelbuild_compiler.frontend.support import EXPANDED, node_name, unsupported_nodes


@dataclass(frozen=True)
class ImportedModel:
    module: IRModule
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    parameters: list[TensorSpec]
    constants: list[TensorSpec]


def import_model(model: onnx.ModelProto, dims: Mapping[str, int], for_gpu: bool = False) -> ImportedModel:
    """`model` is the `graph` of a `SplitModel`."""
    if unsupported := unsupported_nodes(model, for_gpu):
        raise UnsupportedOperators(unsupported)
    graph = (inliner.inline_local_functions(model) if model.functions else model).graph
    inputs = [input_spec(value, dims) for value in graph.input]
    parameters = [stored_spec(tensor) for tensor in graph.initializer if is_parameter(tensor)]
    constants = [stored_spec(tensor) for tensor in graph.initializer if not is_parameter(tensor)]
    # Names are the user's text, and would end up in generated code.
    variables = {
        spec.name: relax.Var(f"x{position}", relax.TensorType(spec.shape, spec.dtype))
        for position, spec in enumerate(inputs + parameters)
    }
    importer = _Importer(
        next((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), 1)
    )
    builder = importer.builder
    with builder.function("main", list(variables.values()), {"num_input": len(inputs)}):
        with builder.dataflow(), warnings.catch_warnings(action="ignore"):
            values = importer.run(
                graph, {name: importer.widen(variable) for name, variable in variables.items()}
            )
            results, outputs = [], []
            for declared, value in zip(graph.output, map(importer.expression, values), strict=True):
                wanted = dtype_of(declared.name, declared.type.tensor_type.elem_type)
                results.append(
                    builder.emit(value if dtype(value) == wanted else relax.op.astype(value, wanted))
                )
                outputs.append(TensorSpec(declared.name, shape(results[-1]), wanted))
            result = builder.emit_output(results[0] if len(results) == 1 else relax.Tuple(results))
        builder.emit_func_output(result)
    return ImportedModel(builder.get(), inputs, outputs, parameters, constants)


class _Importer:
    """A value is a NumPy array while it is known, and otherwise a Relax expression."""

    def __init__(self, opset: int) -> None:
        self.builder = relax.BlockBuilder()
        self._opset = opset
        self._tvm_converters = _get_convert_map()
        self._attributes = ONNXGraphImporter({}, {})._parse_attr

    def run(self, graph: onnx.GraphProto, outer: MutableMapping[str, Any]) -> list[Any]:
        stored = {
            t.name: self.widen(numpy_helper.to_array(t)) for t in graph.initializer if not is_parameter(t)
        }
        values = ChainMap(stored, outer)
        for node in graph.node:
            try:
                results = self._convert(node, [values[name] if name else None for name in node.input], values)
                if any(node.output[len(results) :]):
                    raise CompileError(f"only its first {len(results)} outputs are supported")
                values.update((n, self.widen(r)) for n, r in zip(node.output, results, strict=False) if n)
            except Exception as error:
                # TVM's converters refuse what they lack with every kind of exception.
                reason = (str(error).strip().splitlines() or [type(error).__name__])[-1]
                raise CompileError(f"cannot compile {node_name(node)} ({node.op_type}): {reason}") from error
        return [values[output.name] for output in graph.output]

    def widen(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.astype("float32") if value.dtype == "float16" else value
        if isinstance(value, ir.GenericConst):
            return self.widen(value.value.numpy())
        value = self.builder.normalize(value)
        if not isinstance(value.ty, relax.TensorType):
            return value
        if value.ty.shape is None or not all(isinstance(n, tirx.IntImm) for n in value.ty.shape.values):
            raise CompileError("the shape of its result depends on the values of an input, and must be fixed")
        if 0 in shape(value):
            return self.widen(np.empty(shape(value), dtype(value)))
        value = relax.op.astype(value, "float32") if dtype(value) == "float16" else value
        return value if isinstance(value, ir.Var) else self.builder.emit(value)

    def expression(self, value: Any) -> Any:
        return relax.const(value, value.dtype.name) if isinstance(value, np.ndarray) else value

    def _convert(
        self, node: onnx.NodeProto, inputs: list[Any], scope: MutableMapping[str, Any]
    ) -> Sequence[Any]:
        if node.op_type == "If":
            return self._branch(node, inputs[0], scope)
        if (known := fold(node, inputs, self._opset)) is not None:
            return known
        if node.op_type in EXPANDED and not node.domain:
            return self._expand(node, inputs)
        result = None
        if node.op_type in CONVERTERS:
            attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
            result = CONVERTERS[node.op_type](Node(self.builder, self._opset, node, inputs, attributes))
        if result is None:
            attributes = self._attributes(node.attribute)
            attributes["tvm_custom"] = {"name": node.name, "num_outputs": len(node.output)}
            convert = self._tvm_converters[node.op_type].get_converter(self._opset)
            result = convert(self.builder, onnx_input(map(self.expression, inputs)), attributes, [{}, {}])
        if isinstance(result, list):
            return result
        result = self.builder.normalize(result)
        if not isinstance(result.ty, ir.TupleType):
            return [result]
        if not isinstance(result, ir.Tuple):
            bound = self.builder.emit(result)
            result = relax.Tuple(
                [self.builder.emit(relax.TupleGetItem(bound, n)) for n in range(len(bound.ty.fields))]
            )
        return [result] if "Sequence" in node.op_type else list(result.fields)

    def _expand(self, node: onnx.NodeProto, inputs: list[Any]) -> list[Any]:
        """Runs the nodes by which the ONNX specification defines an operator."""
        schema: Any = onnx.defs.get_schema(node.op_type, self._opset)
        if schema.has_context_dependent_function:
            kinds = [onnx.TypeProto() if value is None else onnx_type(value) for value in inputs]
            texts = node.SerializeToString(), [kind.SerializeToString() for kind in kinds]
            function = onnx.FunctionProto.FromString(schema.get_context_dependent_function(*texts))
        else:
            function = schema.function_body
        given = {name: entry.default_value for name, entry in schema.attributes.items()}
        given |= {entry.name: entry for entry in node.attribute}
        # An output that the node leaves out is not computed, so the first stands in for it.
        names = [
            name if used else function.output[0]
            for name, used in zip(function.output, node.output, strict=False)
        ]
        results = [onnx.ValueInfoProto(name=name) for name in names]
        graph = onnx.GraphProto(node=function.node, output=results)
        for entry in (entry for inner in graph.node for entry in inner.attribute if entry.ref_attr_name):
            name = entry.name
            entry.CopyFrom(given[entry.ref_attr_name])
            entry.name = name
        return self.run(graph, dict(zip_longest(function.input, inputs)))

    def _branch(self, node: onnx.NodeProto, condition: Any, scope: MutableMapping[str, Any]) -> list[Any]:
        """A condition that is not known runs both branches, and selects."""
        branches = {entry.name: entry.g for entry in node.attribute}
        if isinstance(condition, np.ndarray):
            return self.run(branches["then_branch" if condition.item() else "else_branch"], scope)
        pairs = list(
            zip(*(self.run(branches[name], scope) for name in ("then_branch", "else_branch")), strict=True)
        )
        if any(shape(yes) != shape(no) for yes, no in pairs):
            raise CompileError("its branches give different shapes, and a library's shapes are fixed")
        return [
            relax.op.where(relax.op.reshape(condition, ()), *map(self.expression, pair)) for pair in pairs
        ]
