"""Lays a description out as indented lines and tables. What a file says never reaches the terminal raw."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

_ROWS = 30
_WIDTH = 200


def lines(facts: Mapping[str, Any], everything: bool, indent: str = "") -> Iterator[str]:
    """A fact that is empty is left out."""
    for key, value in facts.items():
        title = indent + _printable(key)
        if value in (None, "", [], (), {}):
            continue
        if isinstance(value, Mapping):
            yield f"{title}:"
            yield from lines(value, everything, f"{indent}  ")
        elif isinstance(value, list | tuple) and (isinstance(value[0], Mapping) or key == "problems"):
            yield f"{title} ({len(value):,}):"
            yield from (f"{indent}  {row}" for row in _table(value if everything else value[:_ROWS]))
            if len(value) > _ROWS and not everything:
                yield f"{indent}  and {len(value) - _ROWS:,} more; --all shows them"
        else:
            text = ", ".join(map(_cell, value)) if isinstance(value, list | tuple) else _cell(value)
            yield f"{title}: {text if everything or len(text) <= _WIDTH else f'{text[:_WIDTH]}…'}"


def _table(rows: Sequence[Any]) -> Iterator[str]:
    cells = [[_cell(item) for item in (row.values() if isinstance(row, Mapping) else [row])] for row in rows]
    widths = [min(_WIDTH, max(map(len, column))) for column in zip_longest(*cells, fillvalue="")]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip()


def _cell(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join('?' if item is None else _printable(str(item)) for item in value)}]"
    if type(value) is int:
        return f"{value:,}"
    return "?" if value is None else _printable(str(value))


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
