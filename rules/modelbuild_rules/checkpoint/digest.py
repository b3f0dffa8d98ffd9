"""Checks a checkpoint against its declared `sha256`."""

import hashlib
from pathlib import Path

from modelbuild.api import ActionError, Context
from modelbuild_rules.checkpoint.steps import VerifyArguments
from modelbuild_rules.shared.checkpoints.adapters import ADAPTER_CONFIG
from modelbuild_rules.shared.checkpoints.layout import CONFIG, names_below


def verify(context: Context) -> None:
    _require(context.input("path"), VerifyArguments.of(context).sha256)


def verify_download(context: Context) -> None:
    """The hub shows each file's digest, so for weights in one file that is the digest to declare."""
    folder = context.input("path")
    weights = [name for name in names_below(folder) if name not in (CONFIG, ADAPTER_CONFIG)]
    _require(folder / weights[0] if len(weights) == 1 else folder, VerifyArguments.of(context).sha256)


def sha256(path: Path) -> str:
    """A folder's digest is that of the lines that `sha256sum` prints for its files, sorted by name."""
    if path.is_dir():
        lines = "".join(f"{sha256(path / name)}  {name}\n" for name in names_below(path))
        return hashlib.sha256(lines.encode(errors="surrogateescape")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _require(path: Path, expected: str | None) -> None:
    if expected and (found := sha256(path)) != expected:
        raise ActionError(
            f"the checkpoint does not match `sha256`.\n  declared: {expected}\n  found:    {found}\n"
            "If it was replaced on purpose, update `sha256`; otherwise fetch it again."
        )
