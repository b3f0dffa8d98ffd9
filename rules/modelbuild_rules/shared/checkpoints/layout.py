"""Decides which files of a folder or a hub repository are the checkpoint."""

import json
import posixpath
import re
from collections.abc import Callable, Collection
from pathlib import Path

from modelbuild.api import ActionError
from modelbuild_rules.shared.checkpoints.adapters import ADAPTER_FILES

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"
#: What `transformers` saves beside a model, to prepare its inputs and to generate with it.
COMPANIONS = {PREPROCESSOR, "generation_config.json", "chat_template.jinja"}
COMPANIONS |= {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"}
DISTRIBUTED = ".metadata"
INDEX = ".index.json"

_WEIGHTS = re.compile(r"[^.].*\.(safetensors|bin|pt|pth|ckpt|pkl|pth\.tar)")
_TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state|random_states)([_.].*)")
_SHARD = re.compile(r".*-\d+-of-\d+\.\w+")
#: What `transformers` writes, in the order in which its loader looks.
_TRANSFORMERS = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", INDEX)]
_OTHER_INDEX = re.compile(r"(?!tf_model|flax_model)[^.].*\.index\.json")


def names_below(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def is_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name)) and not _TRAINING_STATE.fullmatch(name)


def entry_file(names: Collection[str], read: Callable[[str], bytes]) -> str:
    """The file to start from: an index or the weights themselves. `names` are slash-separated paths.

    Among files that `transformers` wrote, it is the one that `transformers` loads. Other rivals are refused.
    """
    top = sorted(name for name in names if "/" not in name)
    if DISTRIBUTED not in top and any(name.endswith(".distcp") for name in top):
        raise ActionError(
            f"the distributed checkpoint's {DISTRIBUTED} file is missing. "
            "Name the whole folder; a copy made with * leaves that file out."
        )
    preferred = [name for name in _TRANSFORMERS if name in top]
    indexes = [name for name in top if _OTHER_INDEX.fullmatch(name)]
    if CONFIG in top and (named := _named_weights(read(CONFIG))) in names:
        preferred.insert(0, named)
    if DISTRIBUTED in top:
        found = [DISTRIBUTED, *(preferred or indexes)]
    elif preferred:
        found = preferred[:1]
    elif indexes:
        found = indexes + [name for name in top if name + INDEX in indexes]
    else:
        found = [name for name in top if is_weights(name)]
        found = [ADAPTER_FILES[0]] if set(found) == set(ADAPTER_FILES) else found
        found = found or (top if len(names) == 1 else [])
    if shards := [name for name in found if _SHARD.fullmatch(name) and "1-of-00001." not in name]:
        raise ActionError(
            f"{shards[0]} is one shard of a checkpoint whose index (*{INDEX}) is missing. "
            "Name the folder that holds the index and every shard."
        )
    if len(found) > 1:
        raise ActionError(
            f"there are several checkpoints: {_some(found)}. "
            "Name the file that you want as `path`, or move the others out of the folder."
        )
    if not found:
        raise ActionError(
            f"there is no checkpoint at the top level, among: {_some(sorted(names)) or 'no files'}."
        )
    return found[0]


def passed_over(names: Collection[str], entry: str) -> list[str]:
    """The other checkpoints at the top of a folder, given the one that `transformers` would load."""
    shards = {name for name in names if _SHARD.fullmatch(name)}
    others = sorted(name for name in names if "/" not in name and name != entry and name not in shards)
    # An index may give its shards any names, so only those that no shard has count beside it.
    is_rival = _TRANSFORMERS.__contains__ if entry.endswith(INDEX) or entry == DISTRIBUTED else is_weights
    return [name for name in others if is_rival(name) or _OTHER_INDEX.fullmatch(name)]


def _named_weights(config: bytes) -> str:
    """A configuration may name the file to load. One that is damaged is for its reader to report."""
    try:
        return str(json.loads(config)["transformers_weights"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return ""


def weight_map(index: str, content: bytes) -> dict[str, str]:
    """The shard that holds each tensor."""
    try:
        shards = dict(json.loads(content)["weight_map"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ActionError(f"{index} is damaged: it is not JSON with a 'weight_map' table.") from None
    return {key: shard_name(index, shard) for key, shard in shards.items()}


def shard_name(index: str, name: object) -> str:
    """A file outside the folder would be read without being hashed."""
    plain = posixpath.normpath(name) if isinstance(name, str) else ""
    if plain.split("/")[0] in ("", ".", "..") or "\0" in plain:
        raise ActionError(f"{index} names the shard {name!r}, which is outside the checkpoint's folder.")
    return plain


def _some(names: list[str]) -> str:
    return ", ".join(names[:10]) + (", …" if len(names) > 10 else "")
