"""Calling the user's Python: seeded generators, and errors that show the user's frames only."""

import os
import random
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import modelbuild
import modelbuild_rules
from modelbuild.api import ActionError, MachineError, UsageError

_NOT_THE_USERS = (
    "<",
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *(f"{Path(package.__path__[0])}{os.sep}" for package in (modelbuild, modelbuild_rules)),
)


def seed_generators() -> None:
    """What the code draws at random must be the same in every build."""
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@contextmanager
def users_code(what: str) -> Iterator[None]:
    try:
        yield
    except (ActionError, MachineError, UsageError):
        raise
    except (Exception, SystemExit) as error:
        raise ActionError(f"{what}:\n{users_traceback(error)}") from None


def users_traceback(error: BaseException, max_lines: int = 12) -> str:
    """The user's frames, then the exception. Libraries' exceptions can run to pages, hence `max_lines`."""
    lines = []
    for frame in traceback.extract_tb(error.__traceback__):
        if not frame.filename.startswith(_NOT_THE_USERS):
            lines += [
                f"  {os.path.relpath(frame.filename)}:{frame.lineno}, in {frame.name}",
                f"    {frame.line}",
            ]
    summary = f"{type(error).__name__}: {error}".strip().splitlines()
    return "\n".join([*lines[-2 * max_lines :], *(f"  {line}" for line in summary[:max_lines])])
