"""Labels (`//pkg:name`) and patterns (`//pkg/...`).

The engine passes labels as canonical strings; `Label` is where one is checked or taken apart.
"""

import re
import unicodedata
from typing import NamedTuple

_FORBIDDEN = re.compile(r"[/:\\${}*\x00-\x1f\x7f]")
MAX_NAME_BYTES = 200


class Label(NamedTuple):
    package: str
    name: str

    def __str__(self) -> str:
        return f"//{self.package}:{self.name}"

    @classmethod
    def parse(cls, text: str, package: str = "") -> "Label":
        """Reads `//pkg:name`, `//pkg` (short for `//pkg:pkg`), or `:name` within `package`."""
        text = unicodedata.normalize("NFC", text)
        if text.startswith(":"):
            name = text[1:]
        elif text.startswith("//"):
            package, colon, name = text[2:].partition(":")
            if not colon:
                name = package.rpartition("/")[2]
        else:
            guess = f"//{text.lstrip('/')}" if ":" in text else f":{text}"
            raise ValueError(
                f"'{text}' is not a label; write '//package:name' or ':name'. Did you mean '{guess}'?"
            )
        for segment in (*(package.split("/") if package else ()), name):
            check_name(segment, f"label '{text}'")
        return cls(package, name)


def check_name(segment: str, where: str) -> None:
    """Each part of a label names a folder under `out/`, so it must not lead anywhere else."""
    if not segment.strip(". ") or segment != segment.strip() or _FORBIDDEN.search(segment):
        raise ValueError(
            f"{where} has the invalid name {segment!r}: a name cannot be empty or only dots, "
            "start or end with a space, or hold any of / : \\ $ { } *"
        )
    if len(segment.encode(errors="replace")) > MAX_NAME_BYTES:
        raise ValueError(f"{where} has a name longer than {MAX_NAME_BYTES} bytes")


def pattern_package(text: str) -> str | None:
    """The package of a `//pkg/...` pattern, or None if `text` is not one."""
    if text == "//...":
        return ""
    if text.startswith("//") and text.endswith("/..."):
        return Label.parse(f"{text[:-4]}:all").package
    return None


def canonical(text: str, package: str) -> str:
    """A label or pattern from the command line, where `:name` and `...` are read within `package`."""
    if text == "...":
        text = f"//{package}/..." if package else "//..."
    return (
        unicodedata.normalize("NFC", text)
        if pattern_package(text) is not None
        else str(Label.parse(text, package))
    )


def output_folder(label: str) -> str:
    """Where a canonical label's outputs appear, from the workspace root."""
    return "out/" + label[2:].replace(":", "/").lstrip("/")
