"""Imports a model as one Relax function, `main(inputs..., parameters...)`, in which every shape is known.

Nodes are taken one at a time. One that depends only on constants and shapes is evaluated on the spot, which
leaves no shape arithmetic for TVM's converters. An extent that varies is known as a formula of the ranged
dimensions. float16 is a way to store: it is widened wherever it appears.
"""

import warnings
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from tvm import IRModule, ir, relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, _get_convert_map, onnx_input

from modelbuild_compiler.dims import Dims, SizeRange
from modelbuild_compiler.errors import (
    SOURCE_FORM,
    USE_A_CUBIN,
    CompileError,
    DimensionError,
    UnsupportedOperators,
)
from modelbuild_compiler.frontend import control
from modelbuild_compiler.frontend.bounded import BOUNDED_PAIRS
from modelbuild_compiler.frontend.definitions import definition
from modelbuild_compiler.frontend.extents import settled
from modelbuild_compiler.frontend.folding import fold
from modelbuild_compiler.frontend.halves import HALF_WEIGHTS, half_weights
from modelbuild_compiler.frontend.interface import TensorSpec, declared_shape, dtype_of, stored_spec
from modelbuild_compiler.frontend.narrow import widened
from modelbuild_compiler.frontend.node import (
    CONVERTERS,
    RANGED_CONVERTERS,
    Node,
    Sizes,
    dtype,
    expression,
    is_ranged,
    shape,
)
from modelbuild_compiler.frontend.operators import (  # noqa: F401
    attention,
    composite,
    contributed,
    convolutions,
    counted,
    elementwise,
    folds,
    grouped,
    indexing,
    matrices,
    quantized,
    ranged,
    ranged_resize,
    recurrent,
    reductions,
    resampling,
    rounding,
    sampling,
    sequences,
    spectra,
)
from modelbuild_compiler.frontend.parameters import is_parameter
from modelbuild_compiler.frontend.primitives import Counts
from modelbuild_compiler.frontend.sizing import fold_sizes
from modelbuild_compiler.frontend.support import EXPANDED, node_name, unsupported_nodes
from modelbuild_compiler.sizes import Extent, symbol, upper, varies
from modelbuild_compiler.validity import KnownSizes, TooSmall, require

_NESTING = {"If": control.branch, "Loop": control.loop, "Scan": control.scan}


@dataclass(frozen=True)
class ImportedModel:
    module: IRModule
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    parameters: list[TensorSpec]
    constants: list[TensorSpec]
    #: Those of the inputs' dimensions that vary.
    dims: dict[str, SizeRange]
    #: The name of the node that each variable is a result of. The bindings before it are that node's too.
    nodes: Mapping[ir.Var, str]


def import_model(model: onnx.ModelProto, dims: Dims, as_source: bool = False) -> ImportedModel:
    """`model` is the `graph` of a `SplitModel`.

    `as_source` is for a CUDA library's source form, which takes only Relax's own operators, at fixed sizes.
    """
    if unsupported := unsupported_nodes(model):
        raise UnsupportedOperators(unsupported)
    if as_source and (unsupported := unsupported_nodes(model, as_source)):
        raise UnsupportedOperators(unsupported, as_source)
    # Each layer may need a little more than the last, and users are told what they all need.
    raised: dict[str, SizeRange] = {}
    first: TooSmall | None = None
    while True:
        try:
            imported = _import(model, {**dims, **raised}, as_source)
            break
        except TooSmall as error:
            first, given = first or error, dims[error.name]
            assert isinstance(given, SizeRange)
            raised[error.name] = replace(given, min=error.least, typical=max(error.least, given.typical))
    if first:
        needs = " and ".join(f"{name} a min of at least {sizes.min}" for name, sizes in raised.items())
        raise DimensionError(f"{first} In `dims`, give {needs}.")
    if as_source and imported.dims:
        raise DimensionError(
            f"{SOURCE_FORM} has fixed sizes, and {min(imported.dims)} has a range. {USE_A_CUBIN}"
        )
    return imported


def _spec(name: str, extents: Sequence[Extent], kind: str) -> TensorSpec:
    names = tuple(str(extent) if varies(extent) else None for extent in extents)
    return TensorSpec(name, tuple(map(upper, extents)), kind, names if any(names) else ())


def _import(
    model: onnx.ModelProto, dims: Dims, as_source: bool, limits: Mapping[str, int] | None = None
) -> ImportedModel:
    """Which counts `dims` bounds by the names of outputs' axes is known only once the model is imported."""
    graph = (ranged_resize.inlined(model) if model.functions else model).graph
    named = {name: symbol(name, n, True) if isinstance(n, SizeRange) else n for name, n in dims.items()}
    shapes = [[named[n] if isinstance(n, str) else n for n in declared_shape(v, dims)] for v in graph.input]
    inputs = [
        _spec(value.name, extents, dtype_of(value.name, value.type.tensor_type.elem_type))
        for value, extents in zip(graph.input, shapes, strict=True)
    ]
    used = dict.fromkeys(name for spec in inputs for name in spec.dims if name)
    ranges = {name: sizes for name in used if isinstance(sizes := dims[name], SizeRange)}
    parameters = [stored_spec(tensor) for tensor in graph.initializer if is_parameter(tensor)]
    constants = [stored_spec(tensor) for tensor in graph.initializer if not is_parameter(tensor)]
    # Names are the user's text, and would end up in generated code.
    shapes += [list(spec.shape) for spec in parameters]
    variables = {
        spec.name: relax.Var(f"x{position}", relax.TensorType(shapes[position], spec.dtype))
        for position, spec in enumerate(inputs + parameters)
    }
    opset = next((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), 1)
    most = {name: n if isinstance(n, int) else n.max for name, n in dims.items()}
    importer = _Importer(opset, {**most, **(limits or {})}, as_source)
    builder = importer.builder
    halves = half_weights(graph)
    notes = {
        "num_input": len(inputs),
        HALF_WEIGHTS: [n for n, name in enumerate(variables) if name in halves],
        BOUNDED_PAIRS: any(entry.key == BOUNDED_PAIRS for entry in model.graph.metadata_props),
    }
    with builder.function("main", list(variables.values()), notes):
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
                outputs.append(_spec(declared.name, shape(results[-1]), wanted))
            result = builder.emit_output(results[0] if len(results) == 1 else relax.Tuple(results))
        builder.emit_func_output(result)
    names = _count_names(graph, results, importer.counts)
    if limits is None and (found := {count: most[name] for count, name in names.items() if name in most}):
        return _import(model, dims, as_source, found)
    importer.counts.require_bounds(names)
    return ImportedModel(builder.get(), inputs, outputs, parameters, constants, ranges, importer.nodes)


def _count_names(graph: onnx.GraphProto, results: Sequence[Any], counts: Counts) -> dict[str, str]:
    """For each count that is an axis of an output, that axis's name. Counts of one value share it."""
    named = {
        counts.origins[str(extent)][0]: dim.dim_param
        for declared, result in zip(graph.output, results, strict=True)
        for dim, extent in zip(declared.type.tensor_type.shape.dim, shape(result), strict=False)
        if dim.dim_param and str(extent) in counts.origins
    }
    return {
        count: named[origin] for count, (origin, _) in counts.origins.items() if origin and origin in named
    }


class _Importer:
    """A value is a NumPy array if it is known, `Sizes` if it is a formula, or else a Relax expression."""

    def __init__(self, opset: int, limits: Mapping[str, int], as_source: bool) -> None:
        self.builder = relax.BlockBuilder()
        self.counts = Counts(self.builder, limits)
        self._opset, self._as_source = opset, as_source
        self._known = KnownSizes()
        self.nodes: dict[ir.Var, str] = {}
        self._tvm_converters = _get_convert_map()
        self._attributes = ONNXGraphImporter({}, {})._parse_attr

    def run(self, graph: onnx.GraphProto, outer: MutableMapping[str, Any]) -> list[Any]:
        stored = {
            t.name: self.widen(numpy_helper.to_array(t)) for t in graph.initializer if not is_parameter(t)
        }
        values = ChainMap(stored, outer)
        for node in graph.node:
            try:
                inputs = [values[name] if name else None for name in node.input]
                attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
                given = Node(self.builder, self._opset, node, inputs, attributes, self.counts, self._inline)
                results = self._convert(given, values)
                if self._as_source and self.counts.origins:
                    raise CompileError(f"{SOURCE_FORM} has no sizes that depend on values. {USE_A_CUBIN}")
                if any(node.output[len(results) :]):
                    raise CompileError(f"only its first {len(results)} outputs are supported")
                values.update((n, self.widen(r)) for n, r in zip(node.output, results, strict=False) if n)
                for value in filter(lambda each: isinstance(each, ir.Var), map(values.get, node.output)):
                    self.nodes.setdefault(value, node.name or node.output[0])
                counted.follow_mask(given, values.get(node.output[0]))
            except DimensionError as error:
                error.args = (f"cannot compile {node_name(node)} ({node.op_type}): {error}",)
                raise
            except Exception as error:
                # TVM's converters refuse what they lack with every kind of exception.
                reason = (str(error).strip().splitlines() or [type(error).__name__])[-1]
                raise CompileError(f"cannot compile {node_name(node)} ({node.op_type}): {reason}") from error
        return [values[output.name] for output in graph.output]

    def widen(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.astype("float32") if value.dtype == "float16" else widened(value)
        if isinstance(value, Sizes):
            return value
        if isinstance(value, ir.GenericConst):
            return self.widen(value.value.numpy())
        value = self.builder.normalize(value)
        if not isinstance(value.ty, relax.TensorType):
            return value
        if not isinstance(value.ty.shape, relax.ShapeExpr):
            raise CompileError("the shape of its result depends on the values of an input, and must be fixed")
        for extent in filter(varies, shape(value)):
            require(extent, f"an axis of its result has {extent} elements, which is less than none")
            self.counts.require(extent)
        if 0 in shape(value) and not varies(*shape(value)):
            return self.widen(np.empty(shape(value), dtype(value)))
        value = relax.op.astype(value, "float32") if dtype(value) == "float16" else value
        return settled(self.builder, value, self._known)

    def expression(self, value: Any) -> Any:
        return self.widen(expression(value)) if isinstance(value, Sizes) else expression(value)

    def _convert(self, given: Node, scope: MutableMapping[str, Any]) -> Sequence[Any]:
        node, inputs = given.proto, given.inputs
        if count := counted.known_sum(given):
            return [count]
        if node.op_type in _NESTING:
            return self._nested(given, scope)
        varying = any(map(is_ranged, inputs))
        if varying and (known := fold_sizes(node, inputs, self._opset)) is not None:
            return known
        if (known := fold(node, inputs, self._opset)) is not None:
            return known
        if not self._as_source and (fused := attention.fused(given)) is not None:
            return [fused]
        if node.op_type in EXPANDED and node.domain != "com.microsoft":
            return self._inline(*definition(node, inputs, self._opset), inputs)
        result = None
        for table in (RANGED_CONVERTERS if varying else {}, CONVERTERS):
            if result is None and node.op_type in table:
                result = table[node.op_type](given)
        if result is None:
            attributes = self._attributes(node.attribute)
            attributes["tvm_custom"] = {"name": node.name, "num_outputs": len(node.output)}
            convert = self._tvm_converters[node.op_type].get_converter(self._opset)
            result = convert(self.builder, onnx_input(map(self.expression, inputs)), attributes, [{}, {}])
        if isinstance(result, list | np.ndarray | Sizes):
            return result if isinstance(result, list) else [result]
        result = self.builder.normalize(result)
        if not isinstance(result.ty, ir.TupleType):
            return [result]
        if not isinstance(result, ir.Tuple):
            bound = self.builder.emit(result)
            result = relax.Tuple(
                [self.builder.emit(relax.TupleGetItem(bound, n)) for n in range(len(bound.ty.fields))]
            )
        return [result] if "Sequence" in node.op_type else list(result.fields)

    def _inline(self, graph: onnx.GraphProto, opset: int, inputs: Sequence[Any]) -> list[Any]:
        """Runs nodes that are not the model's own, and so have an opset of their own."""
        values = (None if value is None else self.widen(value) for value in inputs)
        given = dict(zip_longest((value.name for value in graph.input), values))
        outer = self._opset, self.nodes
        self._opset, self.nodes = opset, {}
        try:
            return self.run(graph, given)
        finally:
            self._opset, self.nodes = outer

    def _nested(self, node: Node, scope: MutableMapping[str, Any]) -> list[Any]:
        def run(graph: onnx.GraphProto, inputs: Sequence[Any]) -> list[Any]:
            given = dict(zip((value.name for value in graph.input), inputs, strict=True))
            return self.run(graph, ChainMap(given, scope))

        if node.proto.op_type == "If" and self._as_source and not isinstance(node.inputs[0], np.ndarray):
            # Both branches are computed, and one is selected.
            pairs = zip(*(run(node.get(name), []) for name in ("then_branch", "else_branch")), strict=True)
            return [relax.op.where(relax.op.reshape(node[0], ()), *map(node.value, pair)) for pair in pairs]
        return _NESTING[node.proto.op_type](node, run)
