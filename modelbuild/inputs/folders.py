"""Lists source folders and globs, leaving out what builds and version control write."""

import os
from collections.abc import Iterator

from modelbuild.inputs.workspace import BUILD_FILE, STATE

_NEVER_SOURCES = {STATE, ".git", "__pycache__"}


def repository_of(folder: str, home: str) -> str | None:
    """The git checkout that holds a folder. One of a whole home folder does not count."""
    while folder and (folder == home or not os.path.exists(f"{folder}/.git")):
        folder = folder.rpartition("/")[0]
    return folder or None


class Folders:
    """Paths are from the workspace root, or absolute."""

    def __init__(self, root: str, cache: str) -> None:
        self.root = root
        self.cache = cache
        self._generated = {os.path.join(root, "out"), cache}

    def entries(self, folder: str) -> list[os.DirEntry[str]]:
        resolve = os.path.realpath if ".." in folder else os.path.normpath
        with os.scandir(resolve(os.path.join(self.root, folder))) as listing:
            kept = [e for e in listing if e.name not in _NEVER_SOURCES and e.path not in self._generated]
        return sorted(kept, key=lambda entry: entry.name)

    def files(self, folder: str, _above: tuple[str, ...] = ()) -> Iterator[str]:
        """The files under `folder`, relative to it and in order. Links are followed unless they loop."""
        real = os.path.realpath(os.path.join(self.root, folder))
        if real in _above:
            return
        for entry in self.entries(folder):
            if entry.is_dir():
                yield from (f"{entry.name}/{name}" for name in self.files(entry.path, (*_above, real)))
            elif entry.is_file():
                yield entry.name

    def matches(self, pattern: str) -> list[str]:
        """The files that a path, folder or glob stands for. A name that exists is never a glob."""
        path = os.path.join(self.root, pattern)
        if os.path.isfile(path):
            return [pattern]
        found: set[str] = set()
        for match in [pattern] if os.path.isdir(path) else self._glob(pattern):
            if os.path.isdir(os.path.join(self.root, match)):
                found.update(os.path.normpath(f"{match or '.'}/{name}") for name in self.files(match))
            elif os.path.isfile(os.path.join(self.root, match)):
                found.add(match)
        return sorted(found)

    def _glob(self, pattern: str) -> Iterator[str]:
        import glob

        generated = tuple(f"{folder}/" for folder in self._generated)
        for match in glob.iglob(pattern, root_dir=self.root, recursive=True):
            inside = f"{os.path.join(self.root, match)}/".startswith(generated)
            if not inside and _NEVER_SOURCES.isdisjoint(match.split("/")):
                yield match

    def children(self, folder: str) -> list[str]:
        """The names of the folders directly in `folder` that hold a build file."""
        try:
            inner = [entry for entry in self.entries(folder) if entry.is_dir()]
        except OSError:
            return []
        return [entry.name for entry in inner if os.path.isfile(f"{entry.path}/{BUILD_FILE}")]

    def packages(self, folder: str) -> Iterator[str]:
        """The folders at and below `folder` that hold a build file, but not hidden ones or environments."""
        try:
            entries = self.entries(folder)
        except OSError:
            return
        names = {entry.name for entry in entries}
        if folder and "pyvenv.cfg" in names:
            return
        if BUILD_FILE in names:
            yield folder
        for entry in entries:
            if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                yield from self.packages(os.path.join(folder, entry.name))
