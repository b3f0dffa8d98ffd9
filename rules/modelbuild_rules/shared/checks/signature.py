"""A model's inputs, and what is known about the sizes and values that are valid for them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from modelbuild.api import ActionError
from modelbuild_compiler.dims import Dims
from modelbuild_compiler.feedback import Feedback
from modelbuild_rules.shared.checks.selections import Selection, selections_of
from modelbuild_rules.shared.graphs import walk

#: The metadata entry in which a rule leaves what it knows for the checks of later stages.
_HINTS = "modelbuild.samples"

# Operators that move values without changing them.
_CARRIERS = {"Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze"}
_CARRIERS |= {"Tile", "Transpose", "Unsqueeze"}


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype
    #: A string is a dynamic dimension.
    shape: tuple[int | str, ...]
    #: Valid values lie between these two, both included.
    range: tuple[float, float] | None = None

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[InputSpec, ...]
    #: For each dynamic dimension, the sizes at which seeded samples try it.
    sizes: Mapping[str, tuple[int, ...]]
    #: The sizes that a library takes, for the dimensions that it has a range for.
    ranges: Mapping[str, range] = field(default_factory=dict)
    #: The outputs that are compared as sets of rows.
    selections: Mapping[str, Selection] = field(default_factory=dict)
    #: The inputs that the model says are state. A dataset may leave them out.
    state: frozenset[str] = frozenset()

    def bind(self, dims: Dims) -> "Signature":
        """The signature of a library with these `dims`. Seeded samples have the typical size of a range."""
        fixed = {name: dim for name, dim in dims.items() if isinstance(dim, int)}
        ranged = {name: dim for name, dim in dims.items() if name in self.sizes and not isinstance(dim, int)}
        inputs = tuple(
            replace(spec, shape=tuple(fixed.get(d, d) if isinstance(d, str) else d for d in spec.shape))
            for spec in self.inputs
        )
        sizes = {name: sizes for name, sizes in self.sizes.items() if name not in fixed}
        sizes |= {name: (dim.typical,) for name, dim in ranged.items()}
        ranges = {name: allowed for name, allowed in self.ranges.items() if name not in fixed}
        ranges |= {name: dim.sizes for name, dim in sorted(ranged.items())}
        return replace(self, inputs=inputs, sizes=sizes, ranges=ranges)

    def sizes_in(self, feed: Mapping[str, np.ndarray]) -> dict[str, int]:
        """The size that a feed gives to each dynamic dimension."""
        pairs = (pair for spec in self.inputs for pair in zip(spec.shape, feed[spec.name].shape, strict=True))
        return {dim: size for dim, size in pairs if isinstance(dim, str)}

    def misfit(self, feed: Mapping[str, np.ndarray]) -> str | None:
        """Describes a size that is outside its range, or on which two inputs disagree."""
        seen: dict[str, tuple[int, str]] = {}
        for spec in self.inputs:
            for dim, size in zip(spec.shape, feed[spec.name].shape, strict=True):
                if not isinstance(dim, str) or (allowed := self.ranges.get(dim)) is None:
                    continue
                if size not in allowed:
                    return f"{dim} = {size}, but the library takes {describe_range(allowed)}"
                if (first := seen.setdefault(dim, (size, spec.name)))[0] != size:
                    return f"{dim} = {first[0]} in '{first[1]}', but {size} in '{spec.name}'"
        return None


def describe_range(allowed: range) -> str:
    return f"{allowed[0]} to {allowed[-1]}" + f" in multiples of {allowed.step}" * (allowed.step > 1)


def default_sizes(inputs: tuple[InputSpec, ...]) -> dict[str, tuple[int, ...]]:
    """Small batches, short token sequences, and images that survive five halvings."""
    sizes: dict[str, tuple[int, ...]] = {}
    for spec in sorted(inputs, key=lambda spec: spec.dtype.kind == "f"):
        for axis, dim in enumerate(spec.shape):
            if isinstance(dim, str):
                extent = (64, 96) if spec.dtype.kind == "f" and len(spec.shape) < 5 else (16, 24)
                sizes.setdefault(dim, (2, 3, 1) if axis == 0 else extent)
    return sizes


def signature_of(proto: onnx.ModelProto) -> Signature:
    hints = json.loads(next((entry.value for entry in proto.metadata_props if entry.key == _HINTS), "{}"))
    ranges = _index_ranges(proto.graph) | {name: tuple(r) for name, r in hints.get("ranges", {}).items()}
    inputs = tuple(input_spec(value, ranges.get(value.name)) for value in walk.real_inputs(proto.graph))
    hinted = hints.get("sizes", {})
    sizes = {dim: tuple(hinted.get(dim, usual)) for dim, usual in default_sizes(inputs).items()}
    return Signature(
        inputs, sizes, selections=selections_of(proto), state=frozenset(Feedback.of(proto).state)
    )


def leave_hints(proto: onnx.ModelProto, signature: Signature) -> None:
    """Records the sizes and ranges that `signature_of` could not work out from the graph."""
    usual = default_sizes(signature.inputs)
    sizes = {dim: sizes for dim, sizes in signature.sizes.items() if sizes != usual[dim]}
    ranges = {spec.name: spec.range for spec in signature.inputs if spec.range}
    walk.keep(proto.metadata_props, lambda entry: entry.key != _HINTS)
    if sizes or ranges:
        text = json.dumps({"version": 1, "sizes": sizes, "ranges": ranges}, sort_keys=True)
        proto.metadata_props.add(key=_HINTS, value=text)


def input_spec(value: onnx.ValueInfoProto, valid: tuple[float, float] | None = None) -> InputSpec:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape") or tensor.elem_type == onnx.TensorProto.STRING:
        raise ActionError(f"input '{value.name}' is not a numeric tensor of known rank")
    shape = tuple(
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or f"{value.name}_{axis}"
        for axis, dim in enumerate(tensor.shape.dim)
    )
    return InputSpec(value.name, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape, valid)


def _index_ranges(graph: onnx.GraphProto) -> dict[str, tuple[float, float]]:
    """For each input that indexes stored tables, as token ids do, the rows that all of them have."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    origins = {value.name: {value.name} for value in walk.real_inputs(graph)}
    rows: dict[str, int] = {}
    for node in graph.node:
        if node.op_type == "Constant" and (value := walk.attribute(node, "value")):
            shapes[node.output[0]] = value.dims
        elif node.op_type in ("Cast", "DequantizeLinear", "Identity") and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        elif node.op_type == "Gather" and node.input[0] in shapes:
            size = shapes[node.input[0]][walk.attribute(node, "axis", 0)]
            for name in origins.get(node.input[1], ()):
                rows[name] = min(size, rows.get(name, size))
        elif node.op_type in _CARRIERS or node.op_type == "Gather":
            carried = node.input if node.op_type == "Concat" else node.input[:1]
            sources = {origin for name in carried for origin in origins.get(name, ())}
            origins.update(dict.fromkeys(node.output, sources))
    return {name: (0, size - 1) for name, size in rows.items()}
