"""Calling the user's Python: seeded generators, and errors that show the user's frames only."""

import os
import random
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import modelbuild
import modelbuild_rules
from modelbuild.api import ActionError, MachineError, UsageError

_PACKAGES = tuple(sysconfig.get_path(name) + os.sep for name in ("purelib", "platlib"))
_NOT_THE_USERS = (
    "<",
    sysconfig.get_path("stdlib") + os.sep,
    *_PACKAGES,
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


def log_trace(error: BaseException) -> None:
    """For the log alone, with all that was printed before it."""
    sys.stdout.flush()
    traceback.print_exception(error)
    print("end of trace", file=sys.stderr)


def users_traceback(error: BaseException, max_lines: int = 12) -> str:
    """The user's frames, then the exception. Libraries' exceptions can run to pages, hence `max_lines`."""
    frames = shown_frames(traceback.extract_tb(error.__traceback__), max_lines)
    summary = f"{type(error).__name__}: {error}".strip().splitlines()
    return "\n".join([*frames, *notes_of(error), *(f"  {line}" for line in summary[:max_lines])])


def shown_frames(frames: Sequence[traceback.FrameSummary], most: int = 12) -> list[str]:
    """The user's innermost frames. For a model from a package, such as `transformers`, its last one."""
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    return [
        f"  {_shown_path(frame.filename)}:{frame.lineno}, in {frame.name}\n    {frame.line}"
        for frame in own[-most:]
        or [each for each in frames if is_model_code(each) and each.name == "forward"][-1:]
    ]


def is_model_code(frame: traceback.FrameSummary) -> bool:
    if frame.filename.startswith(_PACKAGES):
        return not _shown_path(frame.filename).startswith(("torch/", "modelbuild"))
    return not frame.filename.startswith(_NOT_THE_USERS)


def notes_of(error: BaseException) -> list[str]:
    return [textwrap.indent(note, "  ") for note in getattr(error, "__notes__", ())]


def _shown_path(file: str) -> str:
    return os.path.relpath(file, next(filter(file.startswith, _PACKAGES), os.curdir))
