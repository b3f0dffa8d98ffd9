"""What is installed, read from folder names: `importlib.metadata` is too slow for every build."""

import contextlib
import os
import re
import sys
from functools import cached_property

from modelbuild.core import digests


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class Installed:
    def __init__(self) -> None:
        self._listings: dict[str, list[str]] = {}
        # Workers do not see the script's folder, which Python puts first.
        for folder in sys.path if sys.flags.safe_path else sys.path[1:]:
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
