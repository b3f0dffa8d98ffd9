"""Decides what a path holds from its content, and hands it to the matching describer."""

import importlib
from pathlib import Path
from typing import Any, Literal

from modelbuild.api import ActionError, UsageError, suggest
from modelbuild.runtime.api import LIBRARY_FILES, MANIFEST_FILE, is_library
from modelbuild_rules.shared.checkpoints import layout
from modelbuild_rules.shared.checkpoints.mapped import map_path
from modelbuild_rules.shared.checkpoints.signatures import identify
from modelbuild_rules.shared.checkpoints.tensor import Unreadable

Kind = Literal["checkpoint", "onnx", "library"]


def describe(path: Path) -> dict[str, Any]:
    kind, path = classify(path)
    # Imported by name, so that a checkpoint is shown without the wait for ONNX.
    return {"kind": kind, **importlib.import_module(f"{__package__}.{kind}").describe(path)}


def classify(path: Path) -> tuple[Kind, Path]:
    """The kind, and the file or folder that its rule would take."""
    if path.is_dir():
        return _classify_folder(path)
    if not path.is_file():
        beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = f" {suggest(path.name, beside)}" if beside else ""
        raise UsageError(f"there is no file or folder {path}.{hint}")
    if path.name == MANIFEST_FILE or (path.name in LIBRARY_FILES and is_library(path.parent)):
        return "library", path
    if path.name == layout.DISTRIBUTED or path.name.endswith(layout.INDEX):
        return "checkpoint", path.parent
    try:
        signature = identify(map_path(path))
    except Unreadable as error:
        raise ActionError(f"{path} {error}") from None
    return "library" if signature == "elf" else "onnx" if signature == "onnx" else "checkpoint", path


def _classify_folder(folder: Path) -> tuple[Kind, Path]:
    if is_library(folder):
        return "library", folder / MANIFEST_FILE
    names = [entry.name for entry in folder.iterdir() if entry.is_file()]
    graphs = [name for name in names if name.endswith(".onnx")]
    if len(graphs) == 1 and not any(map(layout.is_weights, names)):
        return classify(folder / graphs[0])
    return "checkpoint", folder
