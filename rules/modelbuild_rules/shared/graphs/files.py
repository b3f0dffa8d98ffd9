"""An ONNX model on disk: `model.onnx`, and `model.onnx.data` beside it when the tensors do not fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from modelbuild_rules.shared.graphs.walk import subgraphs

MODEL = "model.onnx"
DATA = "model.onnx.data"

#: Protobuf cannot serialize 2 GiB; the rest is left for the graph itself.
INLINE_LIMIT = 2_000_000_000
# Shape inference reads small tensors, and only from the graph.
_ALWAYS_INLINE = 1024
_PAGE = 4096


@dataclass(frozen=True)
class OnnxModel:
    """A graph whose external tensors, if it has any, stay unread in `folder`."""

    proto: onnx.ModelProto
    folder: Path
    #: Whether the file in `folder` is this graph and stays so, which spares serializing it for a runtime.
    unedited: bool = False

    @classmethod
    def read(cls, folder: Path, *, unedited: bool = False) -> "OnnxModel":
        """The model among the outputs of an `onnx`, `onnx_file` or `quantize` target."""
        return cls(onnx.load(folder / MODEL, load_external_data=False), folder, unedited)

    def copy(self) -> "OnnxModel":
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return OnnxModel(proto, self.folder)

    def array(self, tensor: onnx.TensorProto) -> np.ndarray:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            # Reading an external tensor leaves its bytes in the message, so read into a copy.
            tensor = onnx.TensorProto.FromString(tensor.SerializeToString())
        return numpy_helper.to_array(tensor, str(self.folder))

    def size(self) -> int:
        """The bytes that `write` would take; for a file set, apart from the padding between tensors."""
        outside = (t for t in tensors(self.proto) if t.data_location == onnx.TensorProto.EXTERNAL)
        return int(self.proto.ByteSize()) + sum(map(_byte_count, outside))

    def loadable(self, folder: Path) -> "OnnxModel":
        """This model or, if edits made it too large to serialize, a copy in `folder`, which is replaced."""
        held = (t for t in tensors(self.proto) if t.data_location != onnx.TensorProto.EXTERNAL)
        if sum(map(_byte_count, held)) <= INLINE_LIMIT:
            return self
        folder.mkdir(exist_ok=True)
        (folder / DATA).unlink(missing_ok=True)
        self.write(folder)
        return OnnxModel.read(folder)

    def spilled(self, folder: Path) -> "OnnxModel":
        """The model with its large tensors in a new `folder`, and so cheap to copy. This one is used up."""
        folder.mkdir()
        self.write(folder, inline_limit=0)
        return OnnxModel.read(folder)

    def write(self, folder: Path, inline_limit: int | None = None) -> None:
        """Writes the same bytes however the tensors were stored. The graph is not usable afterwards."""
        stored = list(tensors(self.proto))
        sizes = [_byte_count(tensor) for tensor in stored]
        is_file_set = sum(sizes) > (INLINE_LIMIT if inline_limit is None else inline_limit)
        for tensor, size in zip(stored, sizes, strict=True):
            if tensor.data_location == onnx.TensorProto.EXTERNAL or is_file_set:
                inline = numpy_helper.from_array(self.array(tensor), tensor.name)
                if is_file_set and size > _ALWAYS_INLINE and inline.HasField("raw_data"):
                    inline = _append(inline, folder / DATA)
                tensor.CopyFrom(inline)
        (folder / MODEL).write_bytes(self.proto.SerializeToString(deterministic=True))


def tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every stored tensor: initializers and attributes, at any depth."""

    def within(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
        yield from getattr(graph, "initializer", ())
        for node in graph.node:
            for attribute in node.attribute:
                yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
            for inner in subgraphs(node):
                yield from within(inner)

    yield from within(proto.graph)
    for function in proto.functions:
        yield from within(function)


def size_on_disk(folder: Path) -> int:
    return sum((folder / name).stat().st_size for name in (MODEL, DATA) if (folder / name).exists())


def _byte_count(tensor: onnx.TensorProto) -> int:
    return int(np.prod(tensor.dims)) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _append(tensor: onnx.TensorProto, path: Path) -> onnx.TensorProto:
    """Moves the bytes to the end of `path`, at a page boundary so that runtimes can map them."""
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _PAGE))
        place = {"location": path.name, "offset": file.tell(), "length": file.write(tensor.raw_data)}
    return onnx.TensorProto(
        name=tensor.name,
        dims=tensor.dims,
        data_type=tensor.data_type,
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in place.items()],
    )
