"""Reads a build file within its limits, and finds the line on which a key stands."""

import bisect
import os
from collections.abc import Sequence
from typing import Any

from modelbuild.core.errors import UsageError

MAX_BYTES = 16_000_000
MAX_NESTING = 32

Keys = Sequence[str | int]


class TomlFile:
    def __init__(self, path: str, name: str) -> None:
        """`name` is how messages call the file."""
        import tomli

        self.name = name
        self.check_size(path, name)
        with open(path, "rb") as file:
            data = file.read()
        try:
            self._text = data.decode("utf-8-sig")
            self.document = tomli.loads(self._text)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise UsageError(f"{name}:{line}: the file is not UTF-8; save it with that encoding") from None
        except tomli.TOMLDecodeError as error:
            text = self._text.split("\n")[error.lineno - 1].strip()
            raise UsageError(f"{name}:{error.lineno}: {error.msg}\n  {text[:200]!r}{_hint(text)}") from None
        except RecursionError:
            raise UsageError(f"{name}: nesting is deeper than the limit of {MAX_NESTING}") from None
        except ValueError as error:
            raise UsageError(f"{name}: {error}") from None
        self._check(self.document, ())

    @staticmethod
    def check_size(path: str, name: str) -> None:
        if os.path.getsize(path) > MAX_BYTES:
            limit = f"the limit of {MAX_BYTES // 10**6} MB"
            raise UsageError(f"{name}: the file is larger than {limit}; split it into packages")

    def _check(self, value: Any, keys: tuple[str | int, ...]) -> None:
        if len(keys) > MAX_NESTING:
            raise self.error(keys, f"nesting is deeper than the limit of {MAX_NESTING}")
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, dict | list):
                self._check(item, (*keys, key))
            elif not isinstance(item, str | int | float):
                raise self.error((*keys, key), f"'{key}' is a date or time; put it in quotes")

    def error(self, keys: Keys, message: str) -> UsageError:
        return UsageError(f"{self.where(keys)}: {message}")

    def where(self, keys: Keys) -> str:
        """`file:line` of the statement that defines `keys`, or as many of them as exist.

        TOML parsers keep no positions, so this bisects for the shortest prefix of the file that has the key.
        """
        import tomli

        lines = self._text.split("\n")
        wanted = _depth(self.document, keys)

        def defined_by(count: int) -> bool:
            # A prefix that ends inside a multi-line value counts as the whole statement.
            for end in range(count, min(count + 200, len(lines)) + 1):
                try:
                    return _depth(tomli.loads("\n".join(lines[:end]) + "\n"), keys) == wanted
                except tomli.TOMLDecodeError:
                    continue
            return False

        return f"{self.name}:{bisect.bisect_left(range(len(lines)), True, lo=1, key=defined_by)}"


def _depth(value: Any, keys: Keys) -> int:
    for depth, key in enumerate(keys):
        try:
            value = value[key]
        except (KeyError, IndexError, TypeError):
            return depth
    return len(keys)


def _hint(line: str) -> str:
    if any(quote in line for quote in "“”‘’"):
        return "\n  Replace the curly quotes with straight ones."
    if "\\" in line:
        return "\n  Write paths with forward slashes; text in 'single quotes' keeps its backslashes."
    if "\xa0" in line:
        return "\n  Replace the non-breaking space with a plain one."
    return "\n  Build files are TOML: text goes in quotes, each key stands once, and true is lower case."
