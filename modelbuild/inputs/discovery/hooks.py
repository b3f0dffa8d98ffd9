"""Tells the recorder what only Python knows: imports, variables, and whose code reads a file.

Processes forked from this one keep the hooks. When they are traced, they reach the same recorder.
"""

import builtins
import contextlib
import importlib.machinery
import importlib.metadata
import io
import json
import os
import posix
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from modelbuild.inputs import variables
from modelbuild.inputs.discovery.recorder import Recorder
from modelbuild.inputs.discovery.shortcuts import Builtin, Shortcuts
from modelbuild.system import syscalls, tracing
from modelbuild.system.syscalls import Operation

#: Audit events, with what each does to its first arguments.
_EVENTS: dict[str, tuple[Operation, ...]] = {
    "ctypes.dlopen": ("read",),
    "sqlite3.connect": ("update",),
    "os.listdir": ("read",),
    "os.scandir": ("read",),
    "os.mkdir": ("write",),
    "os.remove": ("touch",),
    "os.rename": ("move", "replace"),
}
_WRAPPED: dict[str, Operation] = {"stat": "stat", "lstat": "stat", "access": "stat", "readlink": "readlink"}
#: These list each folder that they search. What they seek there is observed instead.
_FINDERS = ("importlib._bootstrap", "_frozen_importlib", "importlib.metadata", "importlib_metadata")
#: A variable that these read is read by their caller.
_ACCESSORS = ("os", "collections.abc", "_collections_abc", "posixpath", "pathlib", "string", "collections")
_OWN = os.path.join(os.path.dirname(__file__), "")


class Hooks:
    """A context manager. If `traced`, the recorder is in the parent, which watches from here on."""

    def __init__(self, recorder: Recorder, traced: bool) -> None:
        self._recorder = recorder
        self._zones = recorder.zones
        self._traced = traced
        self._process = os.getpid()
        self._shortcuts = Shortcuts(self._zones)
        self._said: set[str] = set()
        #: The variables that the step has set, and the names that listing them all gave last.
        self._assigned: set[str] = set()
        self._listed: dict[object, object] = {}
        self._state = threading.local()
        self._active = False
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        sys.addaudithook(self._audit)
        for name, operation in _WRAPPED.items():
            function = getattr(os, name)
            if self._traced and name in ("stat", "lstat"):
                function = _standing_for(function, self._shortcuts.status(function))
            self._patch(os, name, self._noting(function, operation))
        environ, points = type(os.environ), importlib.metadata.EntryPoints
        self._spy(environ, "__getitem__", self._variable_read)
        self._spy(environ, "__setitem__", lambda name, _: self._assigned.add(os.fsdecode(name)))
        self._patch(environ, "__iter__", self._listing(environ.__iter__))
        self._spy(points, "select", self._plugins_sought)
        loader = importlib.machinery.SourceFileLoader
        self._patch(loader, "get_code", self._from_source(loader.get_code))
        sys.meta_path.insert(0, self)
        self._undo.callback(sys.meta_path.remove, self)
        if self._traced:
            self._take_shortcuts()
            syscalls.install_filter()
        self._active = True

    def __exit__(self, *_: object) -> None:
        if os.getpid() != self._process:
            return  # A fork of the step has ended, and the step goes on.
        self._tell("taken", self._shortcuts.taken())
        files = {name: getattr(m, "__dict__", {}).get("__file__") for name, m in list(sys.modules.items())}
        self._tell(
            "end",
            {
                name: path
                for name, path in files.items()
                if isinstance(path, str)
                and path.startswith("/")
                and name.partition(".")[0] not in self._recorder.keyed_modules
                # A package's first two levels say all that its modules would.
                and (name.count(".") < 2 or self._zones.is_users(path))
            },
        )
        self._active = False
        self._undo.close()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """Finds nothing; notes where the real finders will look."""
        if name.partition(".")[0] not in self._recorder.keyed_modules:
            searched = (
                os.path.abspath(f) for f in (sys.path if path is None else path) if isinstance(f, str)
            )
            folders = [folder for folder in searched if self._zones.is_users(folder)]
            if folders or path is None:
                self._tell("import", name, folders, path is None and self._is_direct())

    def _take_shortcuts(self) -> None:
        shortcuts, loader = self._shortcuts, importlib.machinery.SourceFileLoader
        self._patch(sys.modules["_frozen_importlib_external"], "_path_stat", shortcuts.status(posix.stat))
        self._patch(loader, "get_data", lambda _, path: shortcuts.code(os.fspath(path)))
        opening = Builtin(io.open, shortcuts.open)
        for module in builtins, io:
            self._patch(module, "open", opening)

    def _tell(self, *message: object, again: bool = False) -> None:
        if not self._active or getattr(self._state, "busy", False):
            return
        text = json.dumps(message)
        if not again and text in self._said:
            return
        self._said.add(text)
        self._state.busy = True  # Observing opens files too.
        try:
            if self._traced:
                tracing.send(text)
            else:
                self._recorder.message(text, threading.get_native_id())
        finally:
            self._state.busy = False

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            self._note(syscalls.operation_of(args[2]), args[0])
        elif event in _EVENTS:
            listing = event in ("os.listdir", "os.scandir")
            for operation, path in zip(_EVENTS[event], args, strict=False):
                self._note(operation, "." if listing and path is None else path, listing)
        if event in ("ctypes.dlopen", "ctypes.dlsym", "subprocess.Popen", "os.system"):
            self._tell("environment")

    def _note(self, operation: Operation, target: object, listing: bool = False) -> None:
        if not self._active or not isinstance(target, str | bytes | os.PathLike):
            return
        with contextlib.suppress(OSError, ValueError):
            path = os.fsdecode(target)
            base = "" if path.startswith("/") else os.getcwd()
            zone, name = self._zones.of(os.path.normpath(os.path.join(base, path)))
            if listing and _module_of(next(_frames())).startswith(_FINDERS):
                if self._traced and zone == "user":
                    self._tell("importing", again=True)
            elif zone == "site":
                self._note_installed(name, listing)
            elif zone == "system" and self._is_direct():
                self._tell("access", operation, base, path, True)
            elif zone in ("user", "temporary") and not self._traced:
                self._tell("access", operation, base, path, False, again=True)

    def _note_installed(self, name: str, listing: bool) -> None:
        if listing and (_module_of(next(_frames())) == "pkgutil" or self._is_direct()):
            self._tell("observe", f"modules:{name}")
        elif name.endswith(".dist-info/METADATA") and self._is_direct():
            self._tell("observe", f"package:{name.partition('-')[0]}")

    def _plugins_sought(self, **query: str) -> None:
        if "group" in query:
            self._tell("observe", f"plugins:{query['group']}")

    def _variable_read(self, key: object) -> None:
        if isinstance(key, str | bytes) and self._listed.get(key) is not key:
            name = os.fsdecode(key)
            reader = next((f for f in _frames() if _module_of(f) not in _ACCESSORS), None)
            direct = reader is not None and self._zones.is_users(reader.f_code.co_filename)
            if name not in self._assigned and (direct or not variables.is_ambient(name)):
                self._tell("variable", name)

    def _listing(self, function: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        def listing(environ: Any) -> Iterator[Any]:
            self._tell("environment")
            # A copy reads each variable by the very object that it was given for its name.
            for key in function(environ):
                self._listed[key] = key
                yield key

        return listing

    def _is_direct(self) -> bool:
        """Whether the nearest caller outside the standard library is the user's."""
        for frame in _frames():
            file = frame.f_code.co_filename
            if self._zones.is_users(file):
                return True
            if file.startswith("/") and _module_of(frame).partition(".")[0] not in sys.stdlib_module_names:
                return False
        return False

    def _patch(self, owner: object, name: str, replacement: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, replacement)

    def _spy(self, owner: type, name: str, spy: Callable[..., None]) -> None:
        method = getattr(owner, name)

        def spying(instance: object, *args: Any, **options: Any) -> Any:
            spy(*args, **options)
            return method(instance, *args, **options)

        self._patch(owner, name, spying)

    def _noting(self, function: Callable[..., Any], operation: Operation) -> Callable[..., Any]:
        def noting(path: Any, *args: Any, **options: Any) -> Any:
            if options.get("dir_fd") is None:
                self._note(operation, path)
            return function(path, *args, **options)

        return _standing_for(function, noting)

    def _from_source(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def get_code(loader: Any, name: str) -> CodeType:
            # A .pyc is trusted by size and whole seconds, so it can outlive an edit.
            if self._zones.is_users(os.path.abspath(loader.path)):
                return loader.source_to_code(loader.get_data(loader.path), loader.path)
            return function(loader, name)

        return get_code


def _standing_for(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if function in supported:
            supported.add(wrapper)
    return wrapper


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_code.co_filename.startswith(_OWN):
            yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
