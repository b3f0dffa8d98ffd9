"""Observations: named facts (`file:net.py`, `package:torch`) that can be checked again later.

Whatever was computed from a set of observations is valid while each still has its value. That one
idea serves the cached graph and the inputs discovered in the user's Python.
"""

import importlib
import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from modelbuild.cache import record_files
from modelbuild.core import digests
from modelbuild.inputs import variables
from modelbuild.inputs.files import FileDigests
from modelbuild.inputs.folders import Folders, repository_of
from modelbuild.inputs.installed import Installed

#: Among observations that name paths outside the workspace: the root that they were made from.
ORIGIN = "origin:"
#: Marks observations that lack what tracing sees. They hold only where it cannot be done.
UNTRACED = "untraced:"
_OF_PATHS = ("file", "empty", "link", "listing", "import")


def function_named(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def code_location(package: str) -> str | None:
    """The folder or file of a package, found without importing it."""
    top, *rest = package.split(".")
    spec = importlib.util.find_spec(top)
    if spec is None:
        return None
    path = os.path.join(next(iter(spec.submodule_search_locations or [spec.origin or ""])), *rest)
    return path if os.path.exists(path) else f"{path}.py"


class Observer:
    """Each observation is made once, so one pass over the graph sees one state of the world."""

    def __init__(self, files: FileDigests, folders: Folders, environ: Mapping[str, str] = os.environ) -> None:
        self._environ = environ
        self.files = files
        self.folders = folders
        self._seen: dict[str, Any] = {}
        self._probed: dict[tuple[str, ...], Any] = {}

    @cached_property
    def installed(self) -> Installed:
        return Installed()

    def observe(self, name: str) -> Any:
        if name not in self._seen:
            kind, _, subject = name.partition(":")
            self._seen[name] = getattr(self, f"_observe_{kind}", lambda _: "unknown")(subject)
        return self._seen[name]

    def still_true(self, observations: Mapping[str, Any]) -> bool:
        return next(self.changes(observations), None) is None

    def changes(self, observations: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
        """The name, the old value and the new value of each that no longer holds."""
        for name, value in observations.items():
            if name != ORIGIN and (now := self._attempt(name)) != value:
                yield name, value, now
        origin = observations.get(ORIGIN, self.folders.root)
        # From another root, a path outside the workspace has two readings. Neither may lead to other content.
        for name, value in observations.items() if origin != self.folders.root else ():
            kind, _, path = name.partition(":")
            if kind in _OF_PATHS and path.partition("/")[0] in ("", ".."):
                other = os.path.relpath(path, origin) if path[:1] == "/" else f"{origin}/{path}"
                if (now := self._attempt(f"{kind}:{other}")) and now != value:
                    yield f"{kind}:{other}", value, now

    def which(self, name: str) -> str | None:
        """Where a program is, by its path or its name on PATH."""
        folders = [""] if "/" in name else filter(os.path.isabs, os.get_exec_path(self._environ))
        paths = (os.path.join(folder, name) for folder in folders)
        return next((path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)), None)

    def probe(self, call: Sequence[str]) -> Any:
        key = tuple(call)
        if key not in self._probed:
            import json

            self._probed[key] = json.loads(digests.encode(function_named(call[0])(*call[1:])))
        return self._probed[key]

    def refresh(self) -> None:
        self._seen.clear()

    def _attempt(self, name: str) -> Any:
        try:
            return self.observe(name)
        except PermissionError:  # A result from a shared cache may name another user's file.
            return None

    def _observe_empty(self, path: str) -> bool:
        """To code that creates a file where it finds none, an empty one is the same."""
        absolute = self.files.absolute(path)
        return not os.path.exists(absolute) or not os.path.getsize(absolute)

    def _observe_file(self, path: str) -> str | None:
        return self.files.digest(path) or self._observe_kind(path)

    def _observe_kind(self, path: str) -> str | None:
        absolute = self.files.absolute(path)
        return "file" if os.path.isfile(absolute) else "folder" if os.path.isdir(absolute) else None

    def _observe_link(self, path: str) -> str | None:
        try:
            return os.readlink(self.files.absolute(path))
        except OSError:
            return None

    def _observe_listing(self, folder: str) -> str | None:
        try:
            return digests.of_value([(entry.name, entry.is_dir()) for entry in self.folders.entries(folder)])
        except OSError:
            return None

    def _observe_matches(self, pattern: str) -> bool:
        return os.path.exists(self.files.absolute(pattern)) or bool(self.folders.matches(pattern))

    def _observe_packages(self, folder: str) -> list[str]:
        return list(self.folders.packages(folder))

    def _observe_children(self, folder: str) -> list[str]:
        return self.folders.children(folder)

    def _observe_import(self, stem: str) -> list[str]:
        """The forms in which a module could be imported from this place."""
        return [
            form for form in (".py", "/__init__.py", "/") if os.path.exists(self.files.absolute(stem + form))
        ]

    def _observe_env(self, name: str) -> str | None:
        return variables.hidden(self._environ.get(name))

    def _observe_package(self, distribution: str) -> str | None:
        return self.installed.version(distribution)

    def _observe_variables(self, stamps: str) -> dict[str, str | None]:
        return variables.matching(stamps.split(","), self._environ)

    def _observe_program(self, name: str) -> str | None:
        path = self.which(name)
        return path and self.files.digest(path)

    def _observe_search(self, modules: str) -> dict[str, list[str]]:
        """Where PYTHONPATH and editable installs would have these modules come from."""
        root = self.folders.root
        offers = self.installed.offers(set(modules.split(",")))
        top = f"{(offers and repository_of(root, self._environ.get('HOME', ''))) or root}/"
        return {
            name: [os.path.relpath(f, root) if f"{f}/".startswith(top) else f for f in folders]
            for name, folders in offers.items()
        }

    def _observe_modules(self, package: str) -> str:
        return digests.of_value(self.installed.names_in(package))

    def _observe_plugins(self, group: str) -> list[str]:
        return self.installed.entry_points(group)

    def _observe_untraced(self, _: str) -> bool:
        from modelbuild.system import tracing

        return not tracing.is_possible()

    def _observe_module(self, name: str) -> bool:
        return self.installed.has_module(name)

    def _observe_records(self, subject: str) -> bool:
        """Whether a key has no record beyond those listed."""
        folder, _, seen = subject.partition(":")
        return record_files.stamps(self.folders.cache, folder).issubset(seen.split(","))

    def _observe_installed(self, _: str) -> str:
        return self.installed.fingerprint()

    def _observe_code(self, package: str) -> str | None:
        path = code_location(package)
        if path is None or not os.path.isdir(path):
            return path and self.files.digest(path)
        found = {name: self.files.digest(f"{path}/{name}") for name in self.folders.files(path)}
        return digests.of_value({name: digest and digests.content(digest) for name, digest in found.items()})
