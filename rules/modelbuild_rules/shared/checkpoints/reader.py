"""Opens a checkpoint, whichever container it is in."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from modelbuild.api import ActionError
from modelbuild_rules.shared.checkpoints import distributed, layout, safetensors_file, torch_legacy
from modelbuild_rules.shared.checkpoints.mapped import map_path
from modelbuild_rules.shared.checkpoints.signatures import identify
from modelbuild_rules.shared.checkpoints.tensor import StoredTensor, Tree, Unreadable, damaged, truncated
from modelbuild_rules.shared.checkpoints.torch_archive import Archive


@dataclass(frozen=True)
class Contents:
    #: The file that was opened first.
    name: str
    #: The container, in words.
    format: str
    tree: Tree
    #: The other checkpoints in the same folder.
    passed_over: tuple[str, ...] = ()


def read_checkpoint(path: Path) -> Contents:
    """Reads the structure of a file or folder. Values stay on disk until a tensor is read."""
    if path.is_dir():
        names = layout.names_below(path)
        entry = layout.entry_file(names, lambda name: (path / name).read_bytes())
        return replace(read_checkpoint(path / entry), passed_over=tuple(layout.passed_over(names, entry)))
    if path.name == layout.DISTRIBUTED:
        contents = _read_distributed(path)
    elif path.name.endswith(layout.INDEX):
        contents = _read_sharded(path)
    else:
        contents = _read_file(path)
    if not contents.tree:
        raise ActionError(f"{contents.name} holds no PyTorch tensors. Save the model's state_dict() in it.")
    return contents


def stored_model_kind(path: Path) -> str | None:
    """`TorchScript` or `torch.export`, if the file holds a whole model. Nothing in it is run."""
    if path.is_dir():
        return None
    with _reading(path.name):
        data = map_path(path)
        kind = Archive(data).format if identify(data) == "zip" else None
    return None if kind == "torch.save" else kind


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    """Names the file at fault. A file can put any value in any field, so a wrong type is damage too."""
    try:
        yield
    except Unreadable as error:
        raise ActionError(f"{name} {error}") from None
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ActionError(
            f"{name} {damaged(f'a field is malformed ({type(error).__name__}: {error})')}"
        ) from None


def _read_file(path: Path) -> Contents:
    data = map_path(path)
    found: Tree | StoredTensor | None
    with _reading(path.name):
        match identify(data):
            case "safetensors":
                kind, found = "safetensors", safetensors_file.read(path)
            case "zip":
                archive = Archive(data)
                kind, found = archive.format, archive.tensors()
            case "pickle":
                kind, found = "pickle (torch.save's legacy format)", torch_legacy.tensors(data)
            case "onnx":
                raise Unreadable("is an ONNX model, not a checkpoint. Use the `onnx_file` rule for it.")
            case "elf":
                raise Unreadable("is a compiled library, not a checkpoint.")
        if isinstance(found, StoredTensor):
            raise Unreadable("holds one tensor without a name. Save the model's state_dict() in it.")
    return Contents(path.name, kind, found or Tree())


def _require(index: Path, shards: Iterable[str]) -> None:
    if missing := sorted(name for name in set(shards) if not (index.parent / name).is_file()):
        raise ActionError(
            f"missing shard: {index.name} lists {', '.join(missing[:10])}, which the folder lacks. "
            "Copy the whole checkpoint again, and name its folder as `path`."
        )


def _read_sharded(index: Path) -> Contents:
    content = index.read_bytes()
    if b"weight_map" not in content and not content.lstrip().startswith(b"{"):
        with _reading(index.name):
            identify(memoryview(content))
    homes = layout.weight_map(index.name, content)
    _require(index, homes.values())
    shards = {name: _read_file(index.parent / name).tree.flat() for name in sorted(set(homes.values()))}
    tree = Tree()
    tree.from_module = True
    for key, shard in homes.items():
        if key not in shards[shard]:
            raise ActionError(
                f"{index.name} puts '{key}' in {shard}, which does not hold it. "
                "The index and the shards come from different saves."
            )
        tree[key] = shards[shard][key]
    return Contents(index.name, f"{len(shards)} shards with an index", tree)


def _read_distributed(index: Path) -> Contents:
    @functools.cache
    def shard(name: str) -> memoryview:
        return map_path(index.parent / name)

    def chunk(name: str, offset: int, length: int) -> StoredTensor:
        with _reading(name):
            identify(shard(name))
            if offset + length > len(shard(name)):
                raise truncated(
                    f"{index.name} needs {offset + length:,} bytes, and it holds {len(shard(name)):,}"
                )
            tensor = Archive(shard(name)[offset : offset + length]).tensors()
            if not isinstance(tensor, StoredTensor):
                raise damaged(f"it has no tensor at byte {offset:,}")
            return tensor

    with _reading(index.name):
        data = map_path(index)
        identify(data)
        metadata = distributed.Metadata(data)
        _require(index, [layout.shard_name(index.name, name) for name in metadata.shards])
        return Contents("the distributed checkpoint", "torch.distributed.checkpoint", metadata.tensors(chunk))
