"""Sorts paths by whose they are, which decides whether reading one is a dependency."""

import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Literal

from modelbuild.cache.layout import VERSION
from modelbuild.inputs.installed import is_site
from modelbuild.inputs.observer import code_location
from modelbuild.inputs.workspace import STATE

Zone = Literal[
    "user",  # Counts, whoever reads it.
    "system",  # Programs read it for their own purposes, so it counts only if the user's Python itself does.
    "site",  # Counts as the version of the package that it belongs to.
    "temporary",  # Only what a link there leads to can count.
    "ignored",  # Is in the key already, or is no input.
]

_VOLATILE = ("/proc", "/sys", "/dev", "/run", "/var/run")
_DATA = ("/dev/shm", "/run/media")
_MACHINE = ("/var/cache", "/var/db", "/var/lib/sss", "/nix/store", "/snap", "/usr/local/cuda", "/opt/rocm")
#: Under each prefix that software is installed in.
_SOFTWARE = (
    *("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "etc", "ssl", "conda-meta", "pyvenv.cfg"),
    *("fonts", "share/fonts", "share/fontconfig", "share/X11", "share/locale", "share/locale-langpack"),
    *("share/i18n", "share/zoneinfo", "share/terminfo", "share/mime", "share/ca-certificates", "share/ssl"),
)
_IN_HOME = (
    *(".fonts", ".fonts.conf", ".fonts.conf.d", ".fontconfig", ".terminfo", ".nv", ".triton", ".local/lib"),
    *(".netrc", "_netrc", ".ssh", ".gnupg", ".aws", ".azure", ".gitconfig", ".curlrc", ".wgetrc"),
)
_IN_XDG = {
    ("XDG_CONFIG_HOME", ".config"): ("fontconfig", "matplotlib", "git", "gcloud", "pip"),
    ("XDG_DATA_HOME", ".local/share"): ("fonts", "mime"),
    ("XDG_CACHE_HOME", ".cache"): (
        "fontconfig",
        "matplotlib",
        "pip",
        "uv",
        "zig",
        "Microsoft",
        "torch/kernels",
    ),
}
#: The hub's cache is a copy of what is on the network.
_IN_HF_HOME = ("hub", "xet", "modules", "assets", "token", "stored_tokens")
_HUB_VARIABLES = (
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_XET_CACHE",
    "HF_MODULES_CACHE",
    "HF_TOKEN_PATH",
)
#: Caches that code may put anywhere, known by their names: the hub's again, and torch's compiler's.
_CACHE_LAYOUT = re.compile(
    r"/(models|datasets|spaces)--[^/]+(/(refs|blobs|snapshots|trees|\.no_exist)(/|$)|$)|/torchinductor_"
)


class Zones:
    """The innermost folder that is listed here decides."""

    def __init__(
        self,
        root: str,
        cache: str,
        keyed_modules: Iterable[str],
        environ: Mapping[str, str],
        search_path: Sequence[str],
        temporary: Iterable[str],
    ) -> None:
        self._root = f"{root}/"
        self.home = environ.get("HOME", "/").rstrip("/")
        xdg = {folder: environ.get(variable) or f"{self.home}/{folder}" for variable, folder in _IN_XDG}
        code = [path for path in map(code_location, keyed_modules) if path]
        #: Any Python that a step starts lists these, if the rules are an editable install.
        self.beside_rules = {os.path.dirname(path) for path in code} - {root}
        hub = environ.get("HF_HOME")
        prefixes = {"", "/usr", "/usr/local", sys.prefix, sys.base_prefix} - {root}
        folders: dict[Zone, list[str | None]] = {
            "system": [
                *_MACHINE,
                *(f"{prefix}/{name}" for prefix in prefixes for name in _SOFTWARE),
                *(f"{self.home}/{name}" for name in _IN_HOME),
                *(f"{xdg[folder]}/{name}" for (_, folder), names in _IN_XDG.items() for name in names),
                hub and f"{hub}/datasets",
                environ.get("HF_DATASETS_CACHE"),
                environ.get("MPLCONFIGDIR"),
            ],
            "ignored": [
                *_VOLATILE,
                *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib")),
                *code,
                *(f"{xdg['.cache']}/{name}" for name in ("huggingface", "modelbuild-tools")),
                *(f"{hub}/{name}" for name in _IN_HF_HOME if hub),
                *map(environ.get, _HUB_VARIABLES),
                f"{cache}/{VERSION}",
                f"{root}/{STATE}",
            ],
            "site": [*site.getsitepackages(), *filter(is_site, search_path)],
            "temporary": [*temporary],
            "user": [*_DATA, root],
        }
        self._zones = {
            f"{form(folder)}/": zone
            for zone, listed in folders.items()
            for folder in listed
            for form in (os.path.abspath, os.path.realpath)
            if folder and os.path.isabs(folder)
        }
        innermost_first = sorted(self._zones, key=len, reverse=True)
        self._match = re.compile("|".join(map(re.escape, innermost_first))).match
        known = [*self._zones, *search_path, *(environ.get(name) or "/" for name in ("PWD", "OLDPWD"))]
        #: Resolving a path looks at each folder above it, so finding that these exist says nothing.
        self.landmarks = {str(above) for folder in known for above in PurePath(folder, "_").parents}

    def of(self, path: str) -> tuple[Zone, str]:
        """The zone of a normal, absolute path, and its name from the folder that decides it."""
        found = self._match(f"{path}/")
        zone, name = (self._zones[found[0]], path[found.end() :]) if found else ("user", path)
        if zone == "user" and (
            "/__pycache__" in path
            or path.endswith("-shm")  # SQLite's index of its log, which every reader writes to.
            or (not path.startswith(self._root) and _CACHE_LAYOUT.search(path))
        ):
            return "ignored", name
        return zone, name

    def status_says_nothing(self, path: object) -> bool:
        """Whether asking for its status is no dependency, whoever asks."""
        if not isinstance(path, str) or not path.startswith("/") or "/.." in path:
            return False
        return path in self.landmarks or self.of(path)[0] in ("site", "ignored")

    def is_users(self, path: str) -> bool:
        return path.startswith("/") and self.of(path)[0] == "user"
