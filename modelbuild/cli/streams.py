"""Makes standard output and error able to print any text, whatever the locale's encoding."""

import codecs
import sys

#: The marks in modelbuild's own text. Those of trees and tables keep their width.
_IN_ASCII = {"├": "|", "│": "|", "└": "`", "─": "-", "µ": "u", "…": "...", "→": "->", "±": "+/-", "²": "^2"}


def accept_any_text() -> None:
    codecs.register_error("modelbuild", _spelled_out)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="modelbuild")  # type: ignore[union-attr]


def _spelled_out(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    refused = error.object[error.start : error.end]
    return "".join(_IN_ASCII.get(mark) or ascii(mark)[1:-1] for mark in refused), error.end
