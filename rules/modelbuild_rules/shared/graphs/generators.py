"""What is particular to a generator's graph: its tokenizer's files, and its last position."""

from pathlib import Path

import onnx

from modelbuild.api import ActionError
from modelbuild.runtime.api import TOKENIZER_FILES
from modelbuild_compiler.feedback import KEY
from modelbuild_rules.shared.graphs.files import OnnxModel

#: A file is kept in the graph's metadata, so that it follows the graph through every rule.
_FILE = f"{KEY}.file."
_LAST_POSITION = "last_position/Slice"


def store_files(proto: onnx.ModelProto, folder: Path) -> None:
    for name in TOKENIZER_FILES:
        if (folder / name).is_file():
            try:
                proto.metadata_props.add(key=_FILE + name, value=(folder / name).read_text("utf-8-sig"))
            except UnicodeDecodeError as error:
                raise ActionError(f"{name} is not UTF-8: {error}") from None


def stored_files(proto: onnx.ModelProto) -> dict[str, str]:
    entries = {entry.key: entry.value for entry in proto.metadata_props}
    return {name: entries[_FILE + name] for name in TOKENIZER_FILES if _FILE + name in entries}


def at_every_position(model: OnnxModel) -> OnnxModel:
    """The model with the logits after each token, where it gives those after the last."""
    model = model.copy()
    for node in model.proto.graph.node:
        if node.name == _LAST_POSITION:
            node.op_type = "Identity"
            del node.input[1:]
    model.proto.graph.output[0].type.tensor_type.ClearField("shape")
    return model
