"""What `init` can learn about a model's files without running anything: from disk, or from the hub."""

import json
import os
import posixpath
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelbuild.api import ActionError, UsageError
from modelbuild_rules.shared.checkpoints import hub, layout
from modelbuild_rules.shared.checkpoints.reader import read_checkpoint
from modelbuild_rules.weights import keys, selection

_HUB_SOURCE = re.compile(
    rf"(?:https://huggingface\.co/)?(?P<id>{hub.HUB_ID.pattern})/?(?:@(?P<revision>.+))?", re.A
)
_FILE_NAME = re.compile(r".*\.(onnx|safetensors|bin|pt|pt2|pth|jit|ckpt|pkl|tar)")

Shapes = dict[str, list[int]]


class Files(ABC):
    """The folder or the repository in which a model lies. Names are slash-separated paths in it."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def path(self, name: str) -> Path: ...

    @abstractmethod
    def checkpoint(self, folder: str = "") -> dict[str, str]:
        """The attributes of a `checkpoint` target for the weights in a folder."""

    @abstractmethod
    def shapes(self, folder: str, select: str | None) -> Shapes: ...

    def json(self, name: str) -> Any:
        try:
            return json.loads(self.path(name).read_bytes()) if self.has(name) else None
        except ValueError as error:
            raise UsageError(f"{name} beside the model is not JSON: {error}") from None

    def table(self, *parts: str) -> dict[str, Any]:
        """Empty, if there is no such file."""
        return table if isinstance(table := self.json(posixpath.join(*parts)), dict) else {}


class Folder(Files):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def has(self, name: str) -> bool:
        return self.path(name).is_file()

    def path(self, name: str) -> Path:
        return self._folder / name

    def checkpoint(self, folder: str = "") -> dict[str, str]:
        return {"path": path_text(self.path(folder))}

    def shapes(self, folder: str, select: str | None) -> Shapes:
        return _shapes(self.path(folder), select)


class Repository(Files):
    """What is fetched stays in the cache of the hub's client, from where a build copies it."""

    def __init__(self, model: str, revision: str) -> None:
        try:
            self.model, self.commit = model, hub.resolve_commit(model, revision)
            self.snapshot = hub.Snapshot(model, self.commit, None)
        except ActionError as error:
            raise UsageError(f"there is no file or folder {model}, and {error}") from None

    def has(self, name: str) -> bool:
        return name in self.snapshot.names

    def path(self, name: str) -> Path:
        return self.snapshot.fetch(name)

    def checkpoint(self, folder: str = "") -> dict[str, str]:
        return {"hub": self.model, "revision": self.commit} | ({"subfolder": folder} if folder else {})

    def shapes(self, folder: str, select: str | None) -> Shapes:
        snapshot = hub.Snapshot(self.model, self.commit, None, folder) if folder else self.snapshot
        if (listed := snapshot.shapes()) is not None:
            return listed
        paths = [snapshot.fetch(name) for name in snapshot.weight_files()]
        return _shapes(paths[0] if len(paths) == 1 else paths[0].parent, select)


@dataclass(frozen=True)
class Saved:
    files: Files
    #: The attributes of the `checkpoint` target.
    checkpoint: dict[str, str]
    #: By plain tensor name.
    shapes: Shapes
    #: What `transformers` saved beside the weights, if it saved them.
    config: dict[str, Any] = field(default_factory=dict)
    preprocessor: dict[str, Any] = field(default_factory=dict)
    #: What timm saved, if it did.
    timm: dict[str, Any] = field(default_factory=dict)
    #: How the `onnx` target names `config`.
    config_source: str = ":checkpoint"


def hub_id(source: str) -> tuple[str, str] | None:
    """The id and revision, unless `source` exists or looks like a mistyped path."""
    found = _HUB_SOURCE.fullmatch(source)
    if not found or os.path.lexists(source) or _FILE_NAME.fullmatch(source):
        return None
    return found["id"], found["revision"] or "main"


def from_folder(files: Files, select: str | None, folder: str = "") -> Saved:
    return Saved(files, files.checkpoint(folder), files.shapes(folder, select), **_settings(files, folder))


def from_file(path: Path, select: str | None) -> Saved:
    files, config = Folder(path.parent), path_text(path.with_name(layout.CONFIG))
    checkpoint = {"path": path_text(path)}
    return Saved(files, checkpoint, _shapes(path, select), **_settings(files, ""), config_source=config)


def path_text(path: Path) -> str:
    """Relative within this folder, so that the workspace can move, and never like a label or a home."""
    here = Path.cwd()
    text = (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()
    return f"./{text}" if text.startswith((":", "~")) else text


def _shapes(path: Path, select: str | None) -> Shapes:
    tree = read_checkpoint(path).tree
    sets = selection.choices(tree)
    if select is None and len(sets) > 1:
        options = ", ".join(map(repr, sets))
        raise UsageError(f"{path} holds {len(sets)} sets of weights. Give --select with one of: {options}.")
    tensors = keys.unwrap(selection.select(tree, select)[1])
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def _settings(files: Files, folder: str) -> dict[str, Any]:
    """Other programs write a config.json too, so each library's is known by a key of its own."""
    config = files.table(folder, layout.CONFIG)
    if "model_type" in config:
        return {"config": config, "preprocessor": files.table(folder, layout.PREPROCESSOR)}
    return (
        {"timm": config}
        if "architecture" in config and config.keys() & {"pretrained_cfg", "input_size"}
        else {}
    )
