"""The workspace's files as inputs. They are hashed where they lie, and never copied into the cache."""

import os
from collections.abc import Iterable

from modelbuild.core.plans import Digest, Staged, Tree
from modelbuild.core.retry import Changed
from modelbuild.inputs.observer import Observer


class SourceFiles:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        #: A path for each content that was seen, from the workspace root or absolute.
        self.paths: dict[Digest, str] = {}

    def one(self, path: str) -> Staged:
        """A file or a folder."""
        if self._observer.observe(f"file:{path}") == "folder":
            return {
                "files": {name: self._digest(f"{path}/{name}") for name in self._observer.folders.files(path)}
            }
        name = os.path.basename(path)
        return {"files": {name: self._digest(path)}, "entry": name}

    def matching(self, patterns: Iterable[str]) -> Tree:
        tree = {}
        for pattern in patterns:
            is_file = self._observer.observe(f"file:{pattern}") not in (None, "folder")
            for path in (pattern,) if is_file else self._observer.folders.matches(pattern):
                tree[path] = self._digest(path)
        return dict(sorted(tree.items())) if len(tree) > 1 else tree

    def absolute(self, digest: Digest) -> str | None:
        path = self.paths.get(digest)
        return path and self._observer.files.absolute(path)

    def signatures(self, paths: Iterable[str]) -> dict[str, str]:
        """What a worker compares to learn that none of these files was edited since it was hashed."""
        files = self._observer.files
        return {files.absolute(path): files.signatures[path] for path in paths}

    def _digest(self, path: str) -> Digest:
        digest = self._observer.observe(f"file:{path}")
        if digest in (None, "file", "folder"):
            raise Changed(path)
        self.paths[digest] = path
        return Digest(digest)
