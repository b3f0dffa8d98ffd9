"""The user's folder of fetched and precompiled tools. All workspaces share it, and it may be deleted."""

import os
from pathlib import Path

from modelbuild.api import MachineError

ADVICE = "set XDG_CACHE_HOME to a folder that you can write to"


def tools_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "modelbuild-tools")


def is_writable() -> bool:
    nearest = next(path for path in (tools_folder(), *tools_folder().parents) if path.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def writable_tools_folder() -> Path:
    folder = tools_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MachineError(f"cannot create {folder} ({error.strerror}): {ADVICE}") from None
    return folder
