"""Gets a foreign ONNX file, with the external data that only the file itself names."""

import posixpath
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError

from modelbuild.api import ActionError, Context, suggest
from modelbuild_rules.onnx_file.steps import DownloadArguments, ImportArguments
from modelbuild_rules.shared.checkpoints.hub import Snapshot
from modelbuild_rules.shared.graphs.files import OnnxModel, tensors


def download(context: Context) -> None:
    args = DownloadArguments.of(context)
    snapshot = Snapshot.of(context, args.hub)
    for name in hub_files(snapshot, args.hub, args.file):
        snapshot.deliver(name, context.out / name)


def hub_files(snapshot: Snapshot, model: str, file: str) -> list[str]:
    """The file, and then its external data."""
    if file not in snapshot.names:
        graphs = [name for name in snapshot.names if name.endswith(".onnx")]
        hint = suggest(file, graphs) if graphs else "It holds no ONNX file."
        raise ActionError(f"{model} lacks the file {file}. {hint}")
    proto = _parsed(snapshot.fetch(file), Path(file))
    places = {posixpath.join(posixpath.dirname(file), place) for place, _ in _external(proto, Path(file))}
    return [file, *sorted(places - {file})]


def read_original(context: Context) -> OnnxModel:
    """The file as it is, with private copies of its external data."""
    shown = Path(ImportArguments.of(context).path)
    is_downloaded = context.has_input("download")
    path = context.input("download") / shown if is_downloaded else context.input("path")
    if path.is_dir():
        raise ActionError(f"{shown} is a folder; `path` names the .onnx file in it")
    return with_external_data(_parsed(path, shown), path if is_downloaded else shown, shown, context.scratch)


def with_external_data(proto: onnx.ModelProto, path: Path, shown: Path, folder: Path) -> OnnxModel:
    """Copies it from beside `path` into `folder`. A runtime refuses the links that a cache is made of."""
    for location, end in _external(proto, shown):
        source, copy = path.parent / location, folder / location
        if not copy.is_file():
            if not source.is_file():
                raise ActionError(f"{shown} keeps tensors in {source}, which is missing")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
        if (size := copy.stat().st_size) < end:
            raise ActionError(f"{source} is cut short: it has {size:,} bytes, and {shown} needs {end:,}")
    return OnnxModel(proto, folder)


def _parsed(path: Path, shown: Path) -> onnx.ModelProto:
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise ActionError(f"{shown} is a git-LFS pointer, not the model. Run `git lfs pull`.")
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError:
        raise ActionError(f"{shown} is not an ONNX model, or is cut short") from None
    if not proto.graph.output or not proto.opset_import:
        raise ActionError(f"{shown} is not an ONNX model, or is cut short: it lacks outputs or an opset")
    return proto


def _external(proto: onnx.ModelProto, shown: Path) -> Iterator[tuple[PurePosixPath, int]]:
    """The file of each external tensor, and where in it the tensor ends."""
    for tensor in tensors(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            place = {entry.key: entry.value for entry in tensor.external_data}
            location = PurePosixPath(place.get("location", ""))
            if location.is_absolute() or ".." in location.parts:
                raise ActionError(f"{shown} keeps tensors in '{location}', which is outside its folder")
            yield location, int(place.get("offset", 0)) + int(place.get("length", 0))
