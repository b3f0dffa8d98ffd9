"""An ONNX model's interface, operators and stored tensors. External data is not read."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from modelbuild.api import ActionError
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import tensors


def read_graph(path: Path) -> onnx.ModelProto:
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.output or not proto.opset_import:
        raise ActionError(f"{path} is a truncated or damaged ONNX model. Download or export it again.")
    return proto


def describe(path: Path) -> dict[str, Any]:
    proto = read_graph(path)
    graph = proto.graph
    operators = Counter(".".join(filter(None, [n.domain, n.op_type])) for n in walk.all_nodes(graph))
    files = {e.value for tensor in tensors(proto) for e in tensor.external_data if e.key == "location"}
    return {
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "opsets": {opset.domain or "ai.onnx": opset.version for opset in proto.opset_import},
        "bytes": path.stat().st_size,
        "external_data": sorted(files),
        "problems": [f"{name} is missing" for name in sorted(files) if not (path.parent / name).is_file()],
        "parameters": sum(math.prod(tensor.dims) for tensor in graph.initializer),
        "inputs": [_value(value) for value in walk.real_inputs(graph)],
        "outputs": [_value(value) for value in graph.output],
        "operators": [{"name": name, "count": count} for name, count in operators.most_common()],
        "tensors": [
            {"name": tensor.name, "dtype": _dtype(tensor.data_type), "shape": list(tensor.dims)}
            for tensor in graph.initializer
        ],
    }


def _value(value: onnx.ValueInfoProto) -> dict[str, Any]:
    """A dimension is a size, a name, or None where the model says neither."""
    tensor = value.type.tensor_type
    shape = [
        dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim
    ]
    return {
        "name": value.name,
        "dtype": _dtype(tensor.elem_type) if tensor.elem_type else value.type.WhichOneof("value"),
        "shape": shape if tensor.HasField("shape") else None,
    }


def _dtype(code: int) -> str:
    if code == onnx.TensorProto.STRING:
        return "string"
    known = code in onnx.helper.get_all_tensor_dtypes()
    return onnx.helper.tensor_dtype_to_np_dtype(code).name if known else f"type {code}"
