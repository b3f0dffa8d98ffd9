"""Users' names in generated C: only as escaped literals, and in identifiers reduced to letters and digits.

Importing this module does not import TVM.
"""

import re
from collections.abc import Sequence


def literal(text: str | bytes) -> str:
    """A C string. `?` is escaped too, because it starts a trigraph."""
    data = text.encode() if isinstance(text, str) else text
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in data) + '"'


def identifiers(prefix: str, names: Sequence[str]) -> list[str]:
    """A distinct upper-case identifier for each name."""
    chosen: list[str] = []
    for name in names:
        identifier = f"{prefix}_{re.sub('[^A-Za-z0-9]', '_', name).upper()}"
        while identifier in chosen:
            identifier += f"_{len(chosen)}"
        chosen.append(identifier)
    return chosen
