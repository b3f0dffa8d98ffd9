"""Turns what a step's processes do into observations."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from modelbuild.inputs import variables
from modelbuild.inputs.discovery.files import FileLog
from modelbuild.inputs.discovery.paths import Names, normal
from modelbuild.inputs.discovery.zones import Zones
from modelbuild.inputs.files import FileDigests
from modelbuild.inputs.folders import Folders
from modelbuild.inputs.installed import Installed, search_path
from modelbuild.inputs.observer import ORIGIN, Observer
from modelbuild.system.syscalls import Operation

#: Code and configuration, where the name of a variable or a folder may be spelled.
_CODE = (
    *("", ".py", ".sh", ".bash", ".zsh", ".pl", ".rb", ".js", ".lua", ".r", ".jl", ".awk", ".mk", ".so"),
    *(".toml", ".yaml", ".yml", ".ini", ".cfg", ".conf", ".env"),
)
_MAX_CODE_FILES = 1000
_MAX_CODE_BYTES = 1 << 20


class Surroundings(NamedTuple):
    """What a process was started with. The engine checks observations against the same."""

    environ: Mapping[str, str]
    search_path: Sequence[str]

    @classmethod
    def now(cls) -> "Surroundings":
        return cls(dict(os.environ), search_path())


class Recorder:
    """`keyed_code` and `keyed_env` are in the key already, so they are left out."""

    def __init__(
        self,
        root: str,
        cache: str,
        surroundings: Surroundings,
        keyed_code: Iterable[str],
        keyed_env: Iterable[str] = (),
        temporary: Iterable[str] = (),
    ) -> None:
        self._root = root
        self._environ, self._search_path = surroundings
        self._keyed_env = set(keyed_env)
        self.keyed_modules = {"modelbuild", *(package.partition(".")[0] for package in keyed_code)}
        self.zones = Zones(root, cache, self.keyed_modules, *surroundings, temporary)
        self._observer = Observer(FileDigests(root, None), Folders(root, cache), self._environ)
        self._observer.installed = Installed(self._search_path)
        self._programs = {normal(folder) for folder in os.get_exec_path(self._environ) if folder[:1] == "/"}
        self._scripts = os.path.dirname(sys.executable)
        self._files = FileLog(self._observer)
        self._found: dict[str, Any] = {}
        #: The names by which each real folder was entered.
        self._entered: dict[str, set[str]] = {}
        #: The paths that were spelled from the workspace.
        self._from_root: set[str] = set()
        #: The threads whose next listing is the import system's.
        self._importing: set[int] = set()
        #: Top-level modules: all that were sought, and the installed ones that were used.
        self._sought: set[str] = set()
        self._used: set[str] = set()
        self._commands: set[str] = set()
        self._reads_any_variable = False
        self._ended = False
        #: What the step needed and could not have while it was traced.
        self.denied: str | None = None

    def access(self, operation: Operation, base: str, path: str, thread: int, direct: bool = False) -> None:
        """`direct` if the user's Python does it itself, rather than a library or another program."""
        if self._ended:
            return
        if thread in self._importing and operation == "read":
            self._importing.remove(thread)
            return
        for spelled in self._spellings(base, path):
            try:
                if spelled.startswith("/"):
                    self._access(operation, spelled, direct)
            except (OSError, ValueError):  # What cannot be read here, the step cannot read either.
                continue

    def arguments(self, words: list[str]) -> None:
        self._commands.update(words[1:])
        self._reads_any_variable = True

    def message(self, text: str, thread: int) -> None:
        """A call of one of the `_on_` methods, from the hooks."""
        name, *arguments = json.loads(text)
        if not self._ended:
            with contextlib.suppress(OSError):
                getattr(self, f"_on_{name}")(thread, *arguments)

    def hindered(self, need: str) -> None:
        self.denied = need

    def signatures(self) -> dict[str, str]:
        """The files that were read, as they were then."""
        return self._files.signatures()

    def observations(self, attributes: str = "") -> dict[str, Any]:
        """`attributes` is the text of the step's arguments."""
        for module in self._used - self.keyed_modules:
            for distribution in self._observer.installed.providers.get(module, ()):
                self._observe(f"package:{distribution}")
        self._observe(f"search:{','.join(sorted(self._sought - self.keyed_modules))}")
        inputs = list(self._files.inputs())
        outside = any(not f"{path}/".startswith(f"{self._root}/") for _, path, _ in inputs)
        code = "\n".join([attributes, *self._code()]) if outside or self._reads_any_variable else ""
        spelled = set()
        if self._reads_any_variable:
            spelled = variables.spelled("\n".join([code, *self._commands]), self._environ) - self._keyed_env
            self._observe(f"variables:{','.join(sorted(map(variables.stamp, spelled)))}")
        values = [v for name, v in self._environ.items() if name in spelled or f"env:{name}" in self._found]
        targets = [value for kind, _, value in inputs if kind == "link" and value]
        names = Names(self._root, self.zones.home, "\n".join([code, *values, *targets, *self._search_path]))
        for kind, path, value in inputs:
            self._found[f"{kind}:{names.of(path, path in self._from_root)}"] = value
            if not f"{path}/".startswith(f"{self._root}/") and path not in self._from_root:
                self._found[ORIGIN] = self._root
        if outside and "~/" in code:
            self._observe("env:HOME")
        return dict(sorted(self._found.items()))

    def _spellings(self, base: str, path: str) -> list[str]:
        return [f"{name}/{path}" for name in self._entered.get(base, [base])] if base else [path]

    def _access(self, operation: Operation, spelled: str, direct: bool) -> None:
        path = normal(spelled)
        zone, name = self.zones.of(path)
        if zone == "temporary" or (zone != "user" and "/.." in path):
            path = os.path.realpath(path)
            zone, name = self.zones.of(path)
        if zone == "site":
            if operation in ("read", "execute") and "-info" not in (top := name.partition("/")[0]):
                self._used.add(top.partition(".")[0])
            return
        if zone in ("ignored", "temporary") or self._is_program(operation, path):
            return
        if operation in ("enter", "read") and os.path.isdir(path):
            self._entered.setdefault(os.path.realpath(path), set()).add(path)
        if path in (self.zones.beside_rules if operation == "read" else self.zones.landmarks):
            return
        if zone == "user" or direct or (operation == "execute" and os.path.exists(path)):
            if spelled.startswith(f"{self._root}/") and ".." in spelled:
                self._from_root.add(path)
            self._files.note(operation, path)

    def _is_program(self, operation: Operation, path: str) -> bool:
        """A program on PATH counts by its name and its bytes, wherever this machine has it."""
        folder, _, name = path.rpartition("/")
        if operation == "execute" and name.startswith("python"):
            self._observe("env:PYTHONPATH")
        if self._is_own(path):
            return True
        if folder not in self._programs or folder == self._root or operation not in ("stat", "execute"):
            return False
        chosen = self._observer.which(name)
        if os.path.exists(path) and not (chosen and os.path.samefile(chosen, path)):
            return False
        if not (chosen and self._is_own(chosen)):
            self._observe(f"program:{name}")
        # One of the user's own may spell variables.
        return not (os.path.exists(path) and self.zones.is_users(path) and path.startswith(f"{self._root}/"))

    def _is_own(self, program: str) -> bool:
        """This Python and its scripts name their own place. What they import counts instead."""
        folder, _, name = program.rpartition("/")
        return folder == self._scripts != self._root and (name.startswith("python") or _is_script(program))

    def _code(self) -> Iterable[str]:
        paths = [path for path in self._files.read if os.path.splitext(path)[1].lower() in _CODE]
        for path in filter(self.zones.is_users, paths[:_MAX_CODE_FILES]):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                yield os.fsdecode(file.read(_MAX_CODE_BYTES))

    def _observe(self, name: str) -> None:
        self._found.setdefault(name, self._observer.observe(name))

    def _on_access(self, thread: int, operation: Operation, base: str, path: str, direct: bool) -> None:
        self.access(operation, base, path, thread, direct)

    def _on_taken(self, _: int, files: list[tuple[str, str, Operation, str, str]]) -> None:
        for base, name, operation, digest, signature in files:
            for path in map(normal, self._spellings(base, name)):
                if self.zones.is_users(path) and not self._is_program(operation, path):
                    self._files.note_earlier(operation, path, digest, signature)

    def _on_importing(self, thread: int) -> None:
        self._importing.add(thread)

    def _on_import(self, _: int, name: str, folders: list[str], direct: bool) -> None:
        """Notes where a module is sought, so that a file added there later counts too."""
        for folder in folders:
            if folder not in self._search_path or folder == self._root:
                self._files.note_import(normal(f"{folder}/{name.rpartition('.')[2]}"))
        if "." not in name:
            self._sought.add(name)
            if direct and not self._observer.installed.has_module(name):
                self._observe(f"module:{name}")

    def _on_variable(self, _: int, name: str) -> None:
        if name not in self._keyed_env:
            self._observe(f"env:{name}")

    def _on_environment(self, _: int) -> None:
        self._reads_any_variable = True

    def _on_observe(self, _: int, name: str) -> None:
        self._observe(name)

    def _on_end(self, _: int, modules: dict[str, str]) -> None:
        """`modules` are the files of those that are loaded, some since before the step began."""
        self._ended = True
        for module, path in modules.items():
            zone, name = self.zones.of(normal(path))
            top = name.partition("/")[0].partition(".")[0]
            if zone == "site" and top in self._observer.installed.providers:
                self._used.add(top)
            elif zone in ("site", "user"):
                self._files.note("read", normal(path))
            if "." not in module:
                folder = os.path.dirname(path.removesuffix("/__init__.py"))
                found_earlier = zone == "user" and folder not in self._search_path
                (self._sought.discard if found_earlier else self._sought.add)(module)


def _is_script(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(2) == b"#!"
    return False
