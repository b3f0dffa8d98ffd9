"""Every expected failure is one of three classes, each with its exit code. Anything else is a bug."""

import errno
from collections.abc import Iterable

OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Error(Exception):
    """A failure that is shown as a message, without a traceback."""

    exit_code = 1


class ActionError(Error):
    """An action could not do its work, or a check did not hold."""


class UsageError(Error):
    """The command line or a build file is wrong."""

    exit_code = 2


class MachineError(Error):
    """This machine lacks something. The message says how to get it."""

    exit_code = 3


class BadAttribute(UsageError):
    """An attribute (`"check.data"`) is wrong. The engine adds the target, file and line."""

    def __init__(self, attribute: str, message: str) -> None:
        super().__init__(message)
        self.attribute = attribute


def error_for(exit_code: int, message: str) -> Error:
    """Rebuilds an error that crossed a process boundary."""
    return {2: UsageError, 3: MachineError}.get(exit_code, ActionError)(message)


def machine_error(error: Error | OSError) -> Error:
    """What the operating system refuses, such as room on a disk, is the machine's fault and no bug."""
    if isinstance(error, Error):
        return error
    where = f": {error.filename2 or error.filename}" if error.filename else ""
    advice = (
        ". Free some space, for example with `modelbuild cache gc`." if error.errno in OUT_OF_ROOM else ""
    )
    return MachineError(f"{error.strerror or error}{where}{advice}")


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists the choices when none is near."""
    import difflib

    known = sorted(choices)
    if nearest := difflib.get_close_matches(wrong, known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    if not known:
        return "None is declared."
    return f"Choose from: {', '.join(known[:20])}{', …' if len(known) > 20 else ''}."
