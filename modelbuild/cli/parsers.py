"""Finds commands and builds their parsers.

A command is a module with a docstring, `add_arguments(parser)` and `run(args, session)`.
"""

import argparse
import importlib
from types import ModuleType
from typing import NoReturn

from modelbuild.core.errors import UsageError, suggest
from modelbuild.inputs.workspace import REMOTE_MODES

_PACKAGE = "modelbuild.cli.commands"
#: Each is a module of that package. Other commands come from entry points, which are slow to list.
_BUILT_IN = (
    *("build", "cache", "clean", "completion", "doctor", "explain", "graph"),
    *("lock", "log", "query", "report", "reproduce", "schema"),
)
_ENTRY_POINTS = "modelbuild.commands"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")


def modules() -> dict[str, str]:
    """The module of every command, by name."""
    from importlib import metadata

    added = {entry.name: entry.module for entry in metadata.entry_points(group=_ENTRY_POINTS)}
    return dict(sorted({**added, **{name: f"{_PACKAGE}.{name}" for name in _BUILT_IN}}.items()))


def parser_for(name: str) -> tuple[ModuleType, argparse.ArgumentParser]:
    command = importlib.import_module(f"{_PACKAGE}.{name}" if name in _BUILT_IN else _added(name))
    parser = _Parser(prog=f"modelbuild {name}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    for each in (parser, *verbs_of(parser).values()):
        _add_settings(each)
    return command, parser


def verbs_of(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    return next((a.choices for a in parser._actions if isinstance(a, argparse._SubParsersAction)), {})


def _added(name: str) -> str:
    known = modules()
    if name in known:
        return known[name]
    if name.startswith(("//", ":")):
        raise UsageError(f"'{name}' is a label, not a command. Did you mean `modelbuild build {name}`?")
    hint = "Flags go after the command." if name.startswith("-") else suggest(name, known)
    raise UsageError(f"unknown command '{name}'. {hint}")


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 1024:
        raise argparse.ArgumentTypeError(f"expected a number from 1 to 1024, not '{text}'")
    return int(text)


def _add_settings(parser: argparse.ArgumentParser) -> None:
    # Without defaults, so that they work on either side of a verb.
    group = parser.add_argument_group("settings", argument_default=argparse.SUPPRESS)
    group.add_argument("-j", "--jobs", type=_positive, metavar="N", help="actions at once (default: cores)")
    group.add_argument("--cache-dir", metavar="DIR", help="the local cache")
    group.add_argument("--remote-cache", metavar="URL", help="a shared cache: a folder, a URL, or 'none'")
    group.add_argument("--remote-cache-mode", choices=REMOTE_MODES)
    group.add_argument("--executor", metavar="URL", help="a Dask scheduler, as tcp://HOST:PORT")
