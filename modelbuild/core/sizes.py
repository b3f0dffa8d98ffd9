"""Sizes and ages as people write them."""

import re

_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def _quantity(text: str, units: dict[str, int], example: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", text.strip().lower())
    if match and float(match[1]) == 0:
        return 0
    if not match or match[2] not in units:
        raise ValueError(f"'{text}' is not {example}")
    return float(match[1]) * units[match[2]]


def size(text: str) -> int:
    return int(_quantity(text, _BYTES, "a size such as '500 MB' or '20 GiB'"))


def age(text: str) -> float:
    return _quantity(text, _SECONDS, "an age such as '12h' or '30d'")


def show_size(count: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
