"""Checks a checkpoint against its declared `sha256`."""

import hashlib
from pathlib import Path

from modelbuild.api import ActionError, Context
from modelbuild_rules.checkpoint.steps import VerifyArguments
from modelbuild_rules.shared.checkpoints.adapters import ADAPTER_CONFIG
from modelbuild_rules.shared.checkpoints.layout import COMPANIONS, CONFIG, names_below
from modelbuild_rules.shared.sha256 import sha256_of


def verify(context: Context) -> None:
    if expected := VerifyArguments.of(context).sha256:
        _require(sha256(context.input("path")), expected)


def verify_download(context: Context) -> None:
    """The hub shows each file's digest, so for weights in one file that is the digest to declare."""
    folder = context.input("path")
    names = [name for name in names_below(folder) if name not in COMPANIONS]
    weights = [name for name in names if name not in (CONFIG, ADAPTER_CONFIG)]
    if expected := VerifyArguments.of(context).sha256:
        _require(sha256(folder / weights[0]) if len(weights) == 1 else _listed(folder, names), expected)


def sha256(path: Path) -> str:
    return _listed(path, names_below(path)) if path.is_dir() else sha256_of(path)


def _listed(folder: Path, names: list[str]) -> str:
    """The digest of the lines that `sha256sum` prints for these files."""
    lines = "".join(f"{sha256(folder / name)}  {name}\n" for name in names)
    return hashlib.sha256(lines.encode(errors="surrogateescape")).hexdigest()


def _require(found: str, expected: str) -> None:
    if found != expected:
        raise ActionError(
            f"the checkpoint does not match `sha256`.\n  declared: {expected}\n  found:    {found}\n"
            "If it was replaced on purpose, update `sha256`; otherwise fetch it again."
        )
