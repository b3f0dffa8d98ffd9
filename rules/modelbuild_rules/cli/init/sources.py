"""What `init` can learn about a checkpoint without running anything: from disk, or from the hub."""

import json
import os
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelbuild.api import ActionError, UsageError
from modelbuild_rules.shared.checkpoints import hub, layout
from modelbuild_rules.shared.checkpoints.reader import read_checkpoint
from modelbuild_rules.weights import keys, selection

_PREPROCESSOR = "preprocessor_config.json"
_HUB_SOURCE = re.compile(
    rf"(?:https://huggingface\.co/)?(?P<id>{hub.HUB_ID.pattern})/?(?:@(?P<revision>.+))?", re.A
)
_FILE_NAME = re.compile(r".*\.(onnx|safetensors|bin|pt|pth|ckpt|pkl|tar)")


@dataclass(frozen=True)
class Saved:
    #: The attributes of the `checkpoint` target.
    checkpoint: dict[str, str]
    #: By plain tensor name. Empty where they are not known.
    shapes: dict[str, list[int]]
    #: What `transformers` saved beside the weights, if it saved them.
    config: dict[str, Any] = field(default_factory=dict)
    preprocessor: dict[str, Any] = field(default_factory=dict)
    #: How the `onnx` target names `config`.
    config_source: str = ":checkpoint"


def hub_id(source: str) -> tuple[str, str] | None:
    """The id and revision, unless `source` exists or looks like a mistyped path."""
    found = _HUB_SOURCE.fullmatch(source)
    if not found or os.path.lexists(source) or _FILE_NAME.fullmatch(source):
        return None
    return found["id"], found["revision"] or "main"


def from_hub(model: str, revision: str) -> Saved:
    with tempfile.TemporaryDirectory() as folder:
        try:
            commit = hub.resolve_commit(model, revision)
            snapshot = hub.Snapshot(model, commit, Path(folder))
        except ActionError as error:
            raise UsageError(f"there is no file or folder {model}, and {error}") from None
        shapes = snapshot.shapes() or {}
        for name in snapshot.names & {layout.CONFIG, _PREPROCESSOR}:
            snapshot.fetch(name)
        return Saved({"hub": model, "revision": commit}, shapes, *_settings(Path(folder)))


def from_disk(path: Path, select: str | None) -> Saved:
    tree = read_checkpoint(path).tree
    sets = selection.choices(tree)
    if select is None and len(sets) > 1:
        options = ", ".join(map(repr, sets))
        raise UsageError(f"{path} holds {len(sets)} sets of weights. Give --select with one of: {options}.")
    tensors = keys.unwrap(selection.select(tree, select)[1])
    return Saved(
        {"path": path_text(path)},
        {name: list(tensor.shape) for name, tensor in tensors.items()},
        *_settings(path if path.is_dir() else path.parent),
        config_source=":checkpoint" if path.is_dir() else path_text(path.with_name(layout.CONFIG)),
    )


def path_text(path: Path) -> str:
    """Relative within this folder, so that the workspace can move, and never like a label or a home."""
    here = Path.cwd()
    text = (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()
    return f"./{text}" if text.startswith((":", "~")) else text


def _settings(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Other programs write a config.json too; that of `transformers` has a `model_type`."""
    config = _table(folder / layout.CONFIG)
    return (config, _table(folder / _PREPROCESSOR)) if "model_type" in config else ({}, {})


def _table(path: Path) -> dict[str, Any]:
    try:
        table = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UsageError(f"{path.name} beside the checkpoint is not JSON: {error}") from None
    return table if isinstance(table, dict) else {}
