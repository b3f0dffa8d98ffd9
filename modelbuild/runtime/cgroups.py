"""Reads this process's CPU quota from Linux's control groups, of either version. Standard library only."""

import os
import re
from collections.abc import Iterator


def cpu_quota() -> float | None:
    """How many CPUs' worth of time it may use: the least that its group or one above allows, if any does."""
    return min(filter(None, map(_quota_of, _groups())), default=None)


def _groups() -> Iterator[str]:
    """The folders of its groups that can limit CPU time, and of those above them that are in sight."""
    # Version 2 has one hierarchy, which lists no controllers.
    paths = {}
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = path
    for line in _read("/proc/self/mountinfo").split("\n"):
        if " - cgroup" not in line:
            continue
        fields = line.split(" ")
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        if kind in paths and (kind == "cgroup2" or "cpu" in options):
            # A container is often shown only its own group, which is then the mount's root.
            root, top = map(_unescaped, fields[3:5])
            above, names = _names(root), _names(paths[kind])
            if names[: len(above)] == above and ".." not in (names := names[len(above) :]):
                yield from (os.path.join(top, *names[:depth]) for depth in range(len(names) + 1))


def _quota_of(group: str) -> float | None:
    """No limit is "max" in version 2, and -1 in version 1."""
    words = _read(f"{group}/cpu.max").split() or [
        _read(f"{group}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")
    ]
    return int(words[0]) / int(words[1]) if all(word.isdecimal() for word in words) else None


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name]


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read(path: str) -> str:
    """Other systems have none of these files, and a sandbox may hide them."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
