"""What is installed, read from folder names: `importlib.metadata` is too slow for every build."""

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from functools import cached_property

from modelbuild.core import digests


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def search_path() -> list[str]:
    # Workers do not see the script's folder, which Python puts first.
    return sys.path[:] if sys.flags.safe_path else sys.path[1:]


def is_site(folder: str) -> bool:
    return folder.endswith(("site-packages", "dist-packages"))


class Installed:
    def __init__(self, folders: Sequence[str] | None = None) -> None:
        self._folders = search_path() if folders is None else folders
        self._listings: dict[str, list[str]] = {}
        for folder in self._folders:
            with contextlib.suppress(OSError):
                self._listings[folder] = sorted(os.listdir(folder))
        self._metadata: dict[str, str] = {}
        for folder, names in self._listings.items():
            for name in names:
                if name.endswith((".dist-info", ".egg-info")):
                    distribution = canonical(name.rpartition(".")[0].partition("-")[0])
                    self._metadata.setdefault(distribution, f"{folder}/{name}")

    def version(self, distribution: str) -> str | None:
        """A package installed from a folder or URL can change under one version, so its files count too."""
        path = self._metadata.get(canonical(distribution))
        if path is None:
            return None
        version = [*os.path.basename(path).rpartition(".")[0].split("-"), "unversioned"][1]
        if os.path.exists(f"{path}/direct_url.json"):
            with open(f"{path}/RECORD", "rb") as record:
                files = [
                    line for line in record if not re.search(rb"^\.\./|\.dist-info/|\.pyc,|\.pth,", line)
                ]
            return f"{version} ({digests.hex_of(b''.join(sorted(files)))[:8]})"
        return version

    def has_module(self, name: str) -> bool:
        return any(entry.partition(".")[0] == name for names in self._listings.values() for entry in names)

    def offers(self, modules: set[str]) -> dict[str, list[str]]:
        """For each module that a folder of the user's offers: all that do, in order, and "" for Python's."""
        offered: dict[str, list[str]] = {}
        for folder in self._folders:
            own = "" if is_site(folder) or folder.startswith(os.path.dirname(os.__file__)) else folder
            names = {entry.partition(".")[0] for entry in self._listings.get(folder, ())}
            # An archive may offer any.
            for name in modules if os.path.isfile(folder) else modules & names:
                offered.setdefault(name, []).append(own)
        return {name: folders for name, folders in sorted(offered.items()) if any(folders)}

    def names_in(self, package: str) -> list[str]:
        """What the installed packages have put in a folder of this name."""
        found: set[str] = set()
        for folder in filter(is_site, self._listings):
            with contextlib.suppress(OSError):
                found.update(os.listdir(f"{folder}/{package}"))
        return sorted(found - {"__pycache__"})

    def entry_points(self, group: str) -> list[str]:
        sections = self._entry_points.split(f"\n[{group}]\n")[1:]
        return sorted(line for text in sections for line in text.partition("\n[")[0].splitlines() if line)

    @cached_property
    def _entry_points(self) -> str:
        text = ""
        for path in self._metadata.values():
            with contextlib.suppress(OSError), open(f"{path}/entry_points.txt", errors="replace") as file:
                text += f"\n{file.read()}\n"
        return text

    def fingerprint(self) -> str:
        """Changes when anything is installed, reinstalled or removed."""
        return digests.of_value([(path, os.stat(path).st_mtime_ns) for path in self._metadata.values()])

    @cached_property
    def providers(self) -> dict[str, set[str]]:
        """The distributions behind each top-level module."""
        providers: dict[str, set[str]] = {}
        for distribution, path in self._metadata.items():
            for listing in ("RECORD", "top_level.txt"):
                with contextlib.suppress(OSError), open(f"{path}/{listing}", encoding="utf-8") as file:
                    for module in set(re.findall(r"^\w+(?=[/.]|$)", file.read(), re.MULTILINE)):
                        providers.setdefault(module, set()).add(distribution)
        return providers
