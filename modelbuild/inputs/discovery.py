"""Watches the user's Python and notes what it depends on, as observations.

An audit hook sees files opened and folders listed. Wrappers see tests for existence and variables read.
An import hook sees each place where a module was sought, so that a file added there later counts too.
"""

import contextlib
import importlib.machinery
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from modelbuild.inputs.files import FileDigests
from modelbuild.inputs.folders import Folders
from modelbuild.inputs.observer import Observer, code_location
from modelbuild.inputs.workspace import STATE

_VOLATILE = ("/proc/", "/sys/", "/dev/")
#: Libraries read these for their own purposes, so they count only when the user's code reads them itself.
_SYSTEM = ("/etc/", "/usr/", "/lib/", "/lib64/", "/bin/", "/sbin/", "/run/", "/var/lib/")
_READS = {
    "ctypes.dlopen": "file",
    "sqlite3.connect": "file",
    "os.listdir": "listing",
    "os.scandir": "listing",
}


def _prefixes(folders: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(
        {f"{form(folder)}/" for folder in folders if folder for form in (os.path.abspath, os.path.realpath)}
    )


class Discovery:
    """A context manager. `keyed_code` and `keyed_env` are in the key already, so they are left out."""

    def __init__(self, root: str, cache: str, keyed_code: Iterable[str], keyed_env: Iterable[str]) -> None:
        self._root = f"{root}/"
        self._observer = Observer(FileDigests(root, None), Folders(root, cache))
        self._installed = self._observer.installed  # Read before the workspace joins `sys.path`.
        self._keyed_env = set(keyed_env)
        self._keyed_modules = {"modelbuild", *(package.partition(".")[0] for package in keyed_code)}
        self._stdlib = _prefixes(sysconfig.get_path(name) for name in ("stdlib", "platstdlib"))
        self._sites = _prefixes(
            [
                *site.getsitepackages(),
                *(p for p in sys.path if p.endswith(("site-packages", "dist-packages"))),
            ]
        )
        code = _prefixes(code_location(package) for package in self._keyed_modules)
        self._ignored = (
            *_VOLATILE,
            *self._stdlib,
            *self._sites,
            *code,
            *_prefixes([f"{cache}/v1", root + "/" + STATE]),
        )
        # Resolving a path looks at each folder above it, and `inspect` does that for every loaded module.
        known = (root, *self._stdlib, *self._sites)
        self._above = {str(above) for folder in known for above in PurePath(folder).parents}
        self._found: dict[str, Any] = {}
        self._written: set[str] = set()
        self._state = threading.local()
        self._active = False
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        sys.addaudithook(self._audit)
        for name, kind in (
            ("stat", "status"),
            ("lstat", "status"),
            ("access", "status"),
            ("readlink", "link"),
        ):
            self._patch(os, name, self._noting(getattr(os, name), kind))
        self._patch(type(os.environ), "__getitem__", self._noting_env(type(os.environ).__getitem__))
        loader = importlib.machinery.SourceFileLoader
        self._patch(loader, "get_code", self._from_source(loader.get_code))
        sys.meta_path.insert(0, self)
        self._undo.callback(sys.meta_path.remove, self)
        self._active = True

    def __exit__(self, *_: object) -> None:
        self._active = False
        self._undo.close()

    def signatures(self) -> dict[str, str]:
        """The files that were read, as they were then."""
        files = self._observer.files
        read = {files.absolute(path): signature for path, signature in files.signatures.items()}
        return {path: signature for path, signature in read.items() if path not in self._written}

    def observations(self) -> dict[str, Any]:
        for name, module in list(sys.modules.items()):
            path = getattr(module, "__dict__", {}).get("__file__")
            top = name.partition(".")[0]
            if not isinstance(path, str) or not os.path.isabs(path) or top in self._keyed_modules:
                continue
            if path.startswith(self._sites):
                inside = next(path.removeprefix(folder) for folder in self._sites if path.startswith(folder))
                providers = self._installed.providers.get(inside.partition("/")[0].partition(".")[0])
                for observation in [f"package:{p}" for p in providers] if providers else [f"file:{path}"]:
                    self._observe(observation)
            elif self._is_users(path):
                self._observe(f"file:{path.removeprefix(self._root)}")
        return dict(sorted(self._found.items()))

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """Finds nothing; notes where the real finders will look."""
        if name.partition(".")[0] in self._keyed_modules:
            return
        with self._unwatched() as outermost:
            if outermost:
                for folder in map(os.path.abspath, sys.path if path is None else path):
                    if self._is_users(f"{folder}/") and os.path.isdir(folder):
                        self._observe(
                            f"import:{f'{folder}/'.removeprefix(self._root)}{name.rpartition('.')[2]}"
                        )
                if path is None and self._is_users(self._caller()) and not self._installed.has_module(name):
                    self._observe(f"module:{name}")

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            flags = args[2]
            creates = flags & (os.O_TRUNC | os.O_EXCL) or flags & os.O_ACCMODE == os.O_WRONLY
            self._note("write" if creates else "file", args[0])
        elif event in _READS:
            self._note(_READS[event], "." if args[0] is None and _READS[event] == "listing" else args[0])
        elif event == "os.rename":
            self._note("write", args[1])

    def _note(self, kind: str, path: object) -> None:
        if not self._active or not isinstance(path, str | bytes | os.PathLike):
            return
        with self._unwatched() as outermost, contextlib.suppress(OSError, ValueError):
            if not outermost:
                return
            absolute = os.fsdecode(path)
            if ".." in absolute.split("/"):
                absolute = os.path.realpath(absolute)
            absolute = os.path.abspath(absolute)
            if absolute in self._above and kind != "listing":
                return
            if not self._is_users(f"{absolute}/") or absolute in self._written or "/__pycache__" in absolute:
                return
            name = f"{absolute}/".removeprefix(self._root).rstrip("/") or "."
            if kind == "write":
                self._written.add(absolute)
                self._found.pop(f"file:{name}", None)
            elif self._matters(kind, absolute):
                # A file that is only looked at may well be read from C next.
                self._observe(f"{'file' if kind == 'status' else kind}:{name}")

    def _matters(self, kind: str, path: str) -> bool:
        files = (frame.f_code.co_filename for frame in self._frames())
        if kind == "listing" and any("importlib" in file or "pkgutil" in file for file in islice(files, 2)):
            return False  # The import system lists each folder that it searches.
        if f"{path}/".startswith(self._root):
            return True
        if kind == "file" and not path.startswith(_SYSTEM):
            return path.endswith(".py") or any(map(self._is_users, files))
        return self._is_users(self._caller())

    def _observe(self, name: str) -> None:
        self._found.setdefault(name, self._observer.observe(name))

    def _is_users(self, path: str) -> bool:
        return path.startswith("/") and not path.startswith(self._ignored)

    def _frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_code.co_filename != __file__:
                yield frame
            frame = frame.f_back

    def _caller(self) -> str:
        """The file of the nearest frame outside the standard library."""
        for frame in self._frames():
            file = frame.f_code.co_filename
            if file.startswith("/") and (file.startswith(self._sites) or not file.startswith(self._stdlib)):
                return file
        return ""

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[bool]:
        """Observing opens files too. Yields False inside another such block."""
        busy = getattr(self._state, "busy", False)
        self._state.busy = True
        try:
            yield not busy
        finally:
            self._state.busy = busy

    def _patch(self, owner: object, name: str, replacement: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, replacement)

    def _noting(self, function: Callable[..., Any], kind: str) -> Callable[..., Any]:
        def noting(path: Any, *args: Any, **options: Any) -> Any:
            if options.get("dir_fd") is None:
                self._note(kind, path)
            return function(path, *args, **options)

        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if function in supported:
                supported.add(noting)
        return noting

    def _noting_env(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def noting(environ: Any, name: Any) -> Any:
            with self._unwatched() as outermost:
                if (
                    outermost
                    and isinstance(name, str)
                    and name not in self._keyed_env
                    and self._asks_by_name()
                ):
                    self._observe(f"env:{name}")
            return function(environ, name)

        return noting

    def _asks_by_name(self) -> bool:
        """Whether the user's code itself reads one variable, rather than a library or a copy of them all."""
        for frame in self._frames():
            if frame.f_code.co_name not in ("get", "getenv", "__contains__") or self._is_users(
                frame.f_code.co_filename
            ):
                return self._is_users(frame.f_code.co_filename)
        return False

    def _from_source(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def get_code(loader: Any, name: str) -> CodeType:
            # A .pyc is trusted by size and whole seconds, so it can outlive an edit.
            if self._is_users(os.path.abspath(loader.path)):
                return loader.source_to_code(loader.get_data(loader.path), loader.path)
            return function(loader, name)

        return get_code
