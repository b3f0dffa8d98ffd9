"""The `out` folder. It holds copies, so nothing that happens there can harm the cache.

A journal lists every file that was put there, before it is written. Only those are ever removed.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterable

from modelbuild.core import digests
from modelbuild.core.errors import ActionError
from modelbuild.core.plans import Digest, Tree
from modelbuild.inputs.files import FileDigests
from modelbuild.system import atomic
from modelbuild.system.journal import Journal

_PARTIAL = ".modelbuild-partial"


class Outputs:
    """Folders are from the workspace root. The caller holds the workspace's lock."""

    def __init__(self, journal: Journal, files: FileDigests) -> None:
        self._journal = journal
        self._files = files
        self._written: list[str] = []

    def has(self, folder: str) -> bool:
        return bool(self._journal.get(folder))

    def folders(self) -> list[str]:
        return list(self._journal)

    def publish(self, folder: str, tree: Tree, copy: Callable[[Digest, str], None]) -> None:
        """Makes the folder hold `tree`, and leaves alone the files that are right already."""
        names = f"[{','.join(map(digests.quote, tree))}]"
        wrong = [name for name, digest in tree.items() if self._files.digest(f"{folder}/{name}") != digest]
        if not wrong and self._journal.get(folder) == names:
            return
        # The old files go first, so that a crash never leaves old and new ones side by side.
        self._remove(folder, [name for name in self._names(folder) if name not in tree or name in wrong])
        self._make_way(folder, wrong)
        self._journal.set(folder, digests.encode([*tree, _PARTIAL]))
        absolute = self._files.absolute(folder)
        os.makedirs(absolute, exist_ok=True)
        for name in wrong:
            copy(tree[name], f"{absolute}/{_PARTIAL}")
            if "/" in name:
                os.makedirs(os.path.dirname(f"{absolute}/{name}"), exist_ok=True)
            os.replace(f"{absolute}/{_PARTIAL}", f"{absolute}/{name}")
            self._written.append(f"{folder}/{name}")
        self._journal.set(folder, names)

    def withdraw(self, folder: str) -> None:
        if self.has(folder):
            self._remove(folder, [*self._names(folder), _PARTIAL])
            self._journal.set(folder, "")

    def settle(self) -> None:
        """Notes the signatures of the new files, so that the next build need not read them."""
        for path in self._written:
            self._files.digest(path)
        self._journal.compact()

    def _names(self, folder: str) -> list[str]:
        try:
            return list(json.loads(self._journal.get(folder)))
        except ValueError:
            return []

    def _remove(self, folder: str, names: Iterable[str]) -> None:
        for name in names:
            path = f"{folder}/{name}"
            with contextlib.suppress(IsADirectoryError):
                if not self._link_within(folder, name):
                    atomic.discard(self._files.absolute(path))
            self._files.forget(path)
            with contextlib.suppress(OSError):
                while path := os.path.dirname(path):
                    os.rmdir(self._files.absolute(path))

    def _link_within(self, folder: str, name: str) -> str | None:
        """A link that stands where one of a target's sub-folders should, and would lead out of it."""
        while name := os.path.dirname(name):
            if os.path.islink(self._files.absolute(f"{folder}/{name}")):
                return f"{folder}/{name}"
        return None

    def _make_way(self, folder: str, names: Iterable[str]) -> None:
        """Withdraws the outputs of former targets whose folders overlap this one."""
        parent = folder
        while parent := os.path.dirname(parent):
            self.withdraw(parent)
        for name in names:
            if os.path.isdir(self._files.absolute(f"{folder}/{name}")):
                for other in self.folders():
                    if other.startswith(f"{folder}/"):
                        self.withdraw(other)
            if link := self._link_within(folder, name):
                raise ActionError(f"{link} is a link, and modelbuild does not write through it. Remove it.")
