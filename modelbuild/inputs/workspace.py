"""Finds the workspace and its settings."""

import contextlib
import json
import os
from typing import Any

from modelbuild.core import digests, sizes
from modelbuild.core.errors import UsageError, suggest
from modelbuild.core.plans import RemoteConfig
from modelbuild.inputs.tomlfile import MAX_BYTES, TomlFile
from modelbuild.system import atomic

BUILD_FILE = "buildfile.toml"
#: This workspace's own state. Deleting it costs time and `explain`'s memory, never correctness.
STATE = ".modelbuild"
DEFAULT_CACHE_LIMIT = "20 GB"
DEFAULT_REMOTE_TIMEOUT = 15

#: The keys of `[workspace]`, each with its type and meaning.
SETTINGS: dict[str, tuple[type, str]] = {
    "cache": (str, "The cache folder."),
    "cache_limit": (str, "The size above which a build evicts old results, such as '20 GB'."),
    "remote_cache": (str, "A shared cache: a folder or a URL."),
    "remote_cache_mode": (str, "'read-write' or 'read-only'."),
    "rules": (list, "Python files that define rules."),
}
REMOTE_MODES = ("read-write", "read-only")


class Workspace:
    def __init__(self, root: str, settings: dict[str, Any], here: str) -> None:
        self.root = root
        self.settings = settings
        #: The package of the current folder, against which `:name` is read.
        self.package = "" if here == root else os.path.relpath(here, root)

    @classmethod
    def find(cls, here: str) -> "Workspace":
        """The nearest folder upwards with a `[workspace]` table; failing that, with a build file."""
        nearest = None
        folder = here
        while True:
            path = os.path.join(folder, BUILD_FILE)
            if os.path.isfile(path):
                settings = _settings(path, os.path.relpath(path, here))
                if settings is not None:
                    return cls(folder, settings, here)
                nearest = nearest or folder
            if folder == os.path.dirname(folder):
                break
            folder = os.path.dirname(folder)
        return cls(nearest or here, {}, here)

    def exists(self) -> bool:
        return os.path.isfile(os.path.join(self.root, BUILD_FILE))

    def require(self) -> None:
        """Commands that only look after a cache work anywhere; the rest call this."""
        if not self.exists():
            raise UsageError(
                f"there is no {BUILD_FILE} in {self.root} or above it. `modelbuild init` writes one."
            )

    def state(self, name: str) -> str:
        return _state(self.root, name)

    def option(self, name: str, variable: str, flag: str | None = None) -> tuple[str | None, str]:
        """A setting from its flag, the environment or the build file; and the folder it is relative to."""
        if given := flag or os.environ.get(variable):
            return given, os.getcwd()
        return self.settings.get(name), self.root

    def cache_folder(self, flag: str | None) -> str:
        folder, base = self.option("cache", "MODELBUILD_CACHE_DIR", flag)
        if not folder:
            folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "modelbuild")
        return os.path.realpath(os.path.join(base, os.path.expanduser(folder)))

    def remote_cache(self, flag: str | None, mode_flag: str | None) -> RemoteConfig | None:
        url, base = self.option("remote_cache", "MODELBUILD_REMOTE_CACHE", flag)
        if not url or url == "none":
            return None
        mode = (
            self.option("remote_cache_mode", "MODELBUILD_REMOTE_CACHE_MODE", mode_flag)[0] or REMOTE_MODES[0]
        )
        if mode not in REMOTE_MODES:
            raise UsageError(f"'{mode}' is not a mode of the remote cache. {suggest(mode, REMOTE_MODES)}")
        try:
            timeout = float(os.environ.get("MODELBUILD_REMOTE_TIMEOUT") or DEFAULT_REMOTE_TIMEOUT)
        except ValueError:
            raise UsageError("MODELBUILD_REMOTE_TIMEOUT must be a number of seconds") from None
        if "://" not in url:
            url = os.path.normpath(os.path.join(base, os.path.expanduser(url)))
        return {"url": url, "writable": mode == "read-write", "timeout": timeout}

    def cache_limit(self) -> int:
        try:
            return sizes.size(self.option("cache_limit", "MODELBUILD_CACHE_LIMIT")[0] or DEFAULT_CACHE_LIMIT)
        except ValueError as error:
            raise UsageError(f"MODELBUILD_CACHE_LIMIT: {error}") from None


def _state(root: str, name: str) -> str:
    folder = os.path.join(root, STATE)
    if not os.path.exists(f"{folder}/.gitignore"):
        atomic.write(f"{folder}/.gitignore", b"*\n")
    return f"{folder}/{name}"


def _settings(path: str, name: str) -> dict[str, Any] | None:
    """A build file's `[workspace]` table, remembered so that an unchanged file is not parsed."""
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if b"workspace" not in data:
        return None
    folder, digest = os.path.dirname(path), digests.hex_of(data)
    with (
        contextlib.suppress(OSError, ValueError, LookupError, TypeError),
        open(f"{folder}/{STATE}/settings-1", "rb") as memo,
    ):
        return dict(json.load(memo)[digest])
    toml = TomlFile(path, name)
    if "workspace" not in toml.document:
        return None
    _validate(toml)
    settings = toml.document["workspace"]
    # A URL may hold credentials, which must not be copied anywhere.
    if not any(mark in settings.get("remote_cache", "") for mark in "@?"):
        atomic.write(_state(folder, "settings-1"), digests.encode({digest: settings}).encode())
    return dict(settings)


def _validate(toml: TomlFile) -> None:
    table = toml.document["workspace"]
    if not isinstance(table, dict):
        raise toml.error(["workspace"], "'workspace' must be a table: [workspace]")
    for key, value in table.items():
        keys = ["workspace", key]
        if key not in SETTINGS:
            raise toml.error(keys, f"[workspace] has no setting '{key}'. {suggest(key, SETTINGS)}")
        kind = SETTINGS[key][0]
        if not isinstance(value, kind) or not all(isinstance(item, str) for item in value):  # type: ignore[attr-defined]
            raise toml.error(
                keys, f"'{key}' must be {'a list of paths' if kind is list else 'text, in quotes'}"
            )
        if key == "remote_cache_mode" and value not in REMOTE_MODES:
            raise toml.error(keys, f"'{value}' is not a mode. {suggest(str(value), REMOTE_MODES)}")
        if key == "cache_limit":
            try:
                sizes.size(str(value))
            except ValueError as error:
                raise toml.error(keys, str(error)) from None
