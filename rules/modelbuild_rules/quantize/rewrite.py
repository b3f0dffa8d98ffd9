"""Rewrites the layers of a folded graph in integers.

Scales and zero points are initializers, and no node depends on a value, so retraining changes no wiring.
Every float value keeps its name, so that the two graphs can be compared node by node.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modelbuild_rules.quantize.arithmetic import Arithmetic
from modelbuild_rules.quantize.folding import PRODUCTS, along, bias_of, source_name
from modelbuild_rules.quantize.layers import Layer, result_of
from modelbuild_rules.quantize.placement import Placement
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel

# Half of int32 is left for the sum of products.
_LARGEST_BIAS = 2**30
_TINY = float(np.finfo(np.float32).tiny)


class _Rewriter:
    """Builds the new graph node by node. Subclasses rewrite the products; the rest is the same for both."""

    def __init__(
        self, model: OnnxModel, layers: Sequence[Layer], arithmetic: Arithmetic, per_channel: bool
    ) -> None:
        self._model, self._arithmetic, self._per_channel = model, arithmetic, per_channel
        self._layers = {layer.result: layer for layer in layers}
        self._floats = {tensor.name: tensor for tensor in model.proto.graph.initializer}
        self._names = walk.Names(model.proto.graph)
        self._nodes: list[onnx.NodeProto] = []
        self._added: list[onnx.TensorProto] = []
        self._namesakes: dict[str, str] = {}
        self._weights: dict[tuple[Any, ...], tuple[str, str]] = {}

    def rewritten(self) -> OnnxModel:
        old = self._model.proto
        for original in old.graph.node:
            node = onnx.NodeProto()
            node.CopyFrom(original)
            layer = self._layers.get(result_of(node))
            if layer and layer.is_table:
                self._look_up(node, layer)
            elif layer and layer.recurrence:
                self._recur(node)
            else:
                self._rewrite(node, layer)
        graph = helper.make_graph(self._nodes, old.graph.name, old.graph.input, old.graph.output)
        walk.prune(graph)
        read = {*walk.readers(graph), *(output.name for output in graph.output)}
        proto = onnx.ModelProto(
            ir_version=old.ir_version,
            opset_import=old.opset_import,
            functions=old.functions,
            producer_name="modelbuild",
            metadata_props=old.metadata_props,
            graph=graph,
        )
        proto.graph.initializer.extend(t for t in (*self._floats.values(), *self._added) if t.name in read)
        walk.take_free_names(proto.graph, self._namesakes)
        return OnnxModel(proto, self._model.folder)

    def _rewrite(self, node: onnx.NodeProto, layer: Layer | None) -> None:
        raise NotImplementedError

    def _integers(self, layer: Layer) -> tuple[str, str, int]:
        """A product's stored weight and scale, and the weight's axis of output channels."""
        raise NotImplementedError

    def _tied_to(self, table: Layer) -> Layer | None:
        """A product that has an output channel for each row of the table."""
        for layer in self._layers.values():
            if layer.is_product and source_name(layer.weight) == source_name(table.weight):
                channels = np.moveaxis(self._array(layer.weight), layer.axis, 0)
                if np.array_equal(channels, self._array(table.weight)):
                    return layer
        return None

    def _look_up_tied(self, node: onnx.NodeProto, layer: Layer, product: Layer) -> None:
        """Reads the product's integers, so that the weight is stored once."""
        (table, scale, axis), stem = self._integers(product), layer.result
        if axis:
            table = self._emit("Transpose", [table], f"{stem}_table")
        rows = self._emit("Gather", [table, layer.source], f"{stem}_q", name=node.name)
        if self._per_channel:
            column = self._emit("Flatten", [scale], f"{stem}_scales", axis=1)
            scale = self._emit("Gather", [column, layer.source], f"{stem}_scale")
        rows = self._emit("Cast", [rows], f"{stem}_unscaled", to=onnx.TensorProto.FLOAT)
        self._nodes.append(helper.make_node("Mul", [rows, scale], [layer.result]))

    def _look_up(self, node: onnx.NodeProto, layer: Layer) -> None:
        if product := self._tied_to(layer):
            self._look_up_tied(node, layer, product)
            return
        key = (layer.weight, "table")
        if key not in self._weights:
            table = self._array(layer.weight)
            self._weights[key] = self._store_weight(layer.weight, table, _scale(np.abs(table).max()), 0)
        node.input[0], scale = self._weights[key]
        node.output[0] = self._names.fresh(f"{layer.result}_q")
        self._nodes.append(node)
        self._nodes.append(helper.make_node("DequantizeLinear", [node.output[0], scale], [layer.result]))

    def _recur(self, node: onnx.NodeProto) -> None:
        """Only the weights are rounded: an error in the state would be fed back at every step."""
        for position in (1, 2):
            name = node.input[position]
            if (key := (name, "recurrent")) not in self._weights:
                weight = self._array(name)
                peaks = np.abs(weight).max((0, 2) if self._per_channel else None)
                self._weights[key] = self._store_weight(name, weight, _scale(peaks), 1)
            along_gates = {"axis": 1} if self._per_channel else {}
            node.input[position] = self._emit(
                "DequantizeLinear", self._weights[key], f"{name}_dq", **along_gates
            )
        self._nodes.append(node)

    def _array(self, name: str) -> np.ndarray:
        return self._model.array(self._floats[name])

    def _store(self, owner: str, suffix: str, array: np.ndarray) -> str:
        wish = source_name(owner) + suffix
        name = self._names.fresh(wish)
        self._namesakes[name] = wish
        self._added.append(numpy_helper.from_array(array, name))
        return name

    def _weight_scale(self, weight: np.ndarray, axis: int) -> np.ndarray:
        # Each row is one output channel, in the order of summation: input channels innermost.
        rows = np.moveaxis(np.moveaxis(weight, axis, 0), 1, -1).reshape(weight.shape[axis], -1)
        peaks = np.abs(rows).max(1)
        if self._arithmetic.bounded_pairs:
            peaks = np.maximum(peaks, np.abs(rows[:, 1:] + rows[:, :-1]).max(1, initial=0))
        return _scale(peaks if self._per_channel else peaks.max())

    def _store_weight(self, name: str, weight: np.ndarray, scale: np.ndarray, axis: int) -> tuple[str, str]:
        integers = np.rint(weight / along(scale, axis, weight.ndim)).astype(np.int8)
        return self._store(name, "", integers), self._store(name, "_scale", scale)

    def _emit(self, operator: str, inputs: Sequence[str], wish: str, **attributes: Any) -> str:
        result = self._names.fresh(wish)
        self._nodes.append(helper.make_node(operator, inputs, [result], **attributes))
        return result


class DynamicRewriter(_Rewriter):
    """Matrix products quantize their input as they run."""

    def __init__(
        self, model: OnnxModel, layers: Sequence[Layer], arithmetic: Arithmetic, per_channel: bool
    ) -> None:
        super().__init__(model, layers, arithmetic, per_channel)
        self._sources: dict[str, list[str]] = {}

    def _rewrite(self, node: onnx.NodeProto, layer: Layer | None) -> None:
        if not layer:
            self._nodes.append(node)
            return
        if layer.source not in self._sources:
            results = [self._names.fresh(f"{layer.source}_{part}") for part in ("q", "scale", "zero_point")]
            self._nodes.append(helper.make_node("DynamicQuantizeLinear", [layer.source], results))
            self._sources[layer.source] = results
        source, source_scale, zero_point = self._sources[layer.source]
        weight, weight_scale, _ = self._integers(layer)
        stem = layer.result
        sums = self._emit("MatMulInteger", [source, weight, zero_point], f"{stem}_sums", name=node.name)
        sums = self._emit("Cast", [sums], f"{stem}_unscaled", to=onnx.TensorProto.FLOAT)
        scale = self._emit("Mul", [source_scale, weight_scale], f"{stem}_step")
        product = self._emit("Mul", [sums, scale], f"{stem}_product")
        if bias := bias_of(node):
            self._emit("Add", [product, bias], stem)
        self._nodes[-1].output[0] = layer.result

    def _integers(self, layer: Layer) -> tuple[str, str, int]:
        if (key := (layer.weight, layer.axis)) not in self._weights:
            matrix = np.moveaxis(self._array(layer.weight), layer.axis, 1)
            self._weights[key] = self._store_weight(layer.weight, matrix, self._weight_scale(matrix, 1), 1)
        return *self._weights[key], 1


class StaticRewriter(_Rewriter):
    """Pairs of QuantizeLinear and DequantizeLinear mark where integer kernels begin and end."""

    def __init__(
        self,
        model: OnnxModel,
        layers: Sequence[Layer],
        arithmetic: Arithmetic,
        per_channel: bool,
        placement: Placement,
        ranges: Mapping[str, tuple[float, float]],
    ) -> None:
        super().__init__(model, layers, arithmetic, per_channel)
        self._placement = placement
        self._grids = {name: _grid(*ranges[name], arithmetic) for name in placement.ranges.values()}
        self._grid_names: dict[str, list[str]] = {}
        self._rounded: dict[str, str] = {}
        self._dequantized: dict[tuple[str, int], tuple[str, np.ndarray]] = {}

    def _rewrite(self, node: onnx.NodeProto, layer: Layer | None) -> None:
        if layer:
            node.input[0] = self._activation(layer.source)
            node.input[1], scale = self._weight(layer)
            if layer.bias:
                step = np.asarray(self._step(layer) * scale, np.float32)
                bias = np.rint(self._array(layer.bias).astype(np.float64) / step).astype(np.int32)
                stored = [self._store(layer.bias, "", bias), self._store(layer.bias, "_scale", step)]
                node.input[2] = self._emit("DequantizeLinear", stored, f"{layer.bias}_dq", **_axis(step, 0))
        elif node.op_type not in PRODUCTS:
            node.input[:] = [self._activation(n) if n in self._placement.shared else n for n in node.input]
        self._nodes.append(node)

    def _step(self, layer: Layer) -> np.ndarray:
        return self._grids[self._placement.ranges[layer.source]][0]

    def _activation(self, name: str) -> str:
        if (owner := self._placement.ranges[name]) not in self._grid_names:
            scale, zero = self._grids[owner]
            self._grid_names[owner] = [
                self._store(owner, "_scale", scale),
                self._store(owner, "_zero_point", zero),
            ]
        if name not in self._rounded:
            grid = self._grid_names[owner]
            integers = self._emit("QuantizeLinear", [name, *grid], f"{name}_q")
            self._rounded[name] = self._emit("DequantizeLinear", [integers, *grid], f"{name}_dq")
        return self._rounded[name]

    def _weight(self, layer: Layer) -> tuple[str, np.ndarray]:
        if (key := (layer.weight, layer.axis)) not in self._dequantized:
            weight = self._array(layer.weight)
            scale = self._weight_scale(weight, layer.axis)
            # The bias of a channel whose weights are next to nothing must still fit in int32.
            for user in self._layers.values():
                if (user.weight, user.axis) == key and user.bias:
                    least = np.maximum(np.abs(self._array(user.bias)) / _LARGEST_BIAS, _TINY) / self._step(
                        user
                    )
                    scale = np.asarray(np.maximum(scale, least if scale.ndim else least.max()), np.float32)
            stored = self._weights[key] = self._store_weight(layer.weight, weight, scale, layer.axis)
            # ONNX Runtime computes a Gemm in float unless the zero point is spelled out.
            inputs = [*stored, self._store(layer.weight, "_zero_point", np.zeros(scale.shape, np.int8))]
            result = self._emit("DequantizeLinear", inputs, f"{layer.weight}_dq", **_axis(scale, layer.axis))
            self._dequantized[key] = result, scale
        return self._dequantized[key]

    def _integers(self, layer: Layer) -> tuple[str, str, int]:
        self._weight(layer)
        return *self._weights[layer.weight, layer.axis], layer.axis


def _axis(scale: np.ndarray, axis: int) -> dict[str, Any]:
    return {"axis": axis} if scale.ndim else {}


def _scale(peaks: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(peaks / 127, _TINY), np.float32)


def _grid(low: float, high: float, arithmetic: Arithmetic) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the zero point of an activation."""
    span = max(-low, high) / 127 if arithmetic.symmetric else (high - low) / 255
    scale = max(span, _TINY) if span else 1.0
    zero = 0 if arithmetic.symmetric else np.iinfo(arithmetic.activations).min + min(round(-low / scale), 255)
    return np.array(scale, np.float32), np.array(zero, arithmetic.activations)
