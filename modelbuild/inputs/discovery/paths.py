"""Gives each path the name under which another checkout would find the same file."""

import os
import re

from modelbuild.inputs.folders import repository_of


def normal(path: str) -> str:
    """Links stay in the name, so that it follows them when they change. So does a `..` after one."""
    if "/.." not in path:
        return "/" + os.path.normpath(path).lstrip("/")
    walked = ""
    for name in path.split("/"):
        if name == ".." and not walked.endswith("/..") and not os.path.islink(walked):
            walked = walked.rpartition("/")[0]
        elif name not in ("", "."):
            walked += f"/{name}"
    return walked or "/"


class Names:
    """A path outside the workspace may be fixed, or computed from the workspace's place, as by `__file__`.

    A system call shows no difference, so this takes the likelier. `Observer.changes` makes the other safe.
    """

    def __init__(self, root: str, home: str, text: str) -> None:
        """`text` is where a fixed path would be spelled: code, attributes and variables."""
        self._root = root
        self._home = home
        self._text = text
        self._fixed: dict[tuple[str, str], bool] = {}

    def of(self, path: str, reached_from_root: bool) -> str:
        if f"{path}/".startswith(f"{self._root}/"):
            return path[len(self._root) + 1 :] or "."
        shared = os.path.commonpath([self._root, path])
        rest = path[len(shared) :].lstrip("/")
        fork = (shared, rest.partition("/")[0])
        if fork not in self._fixed:
            self._fixed[fork] = self._is_fixed(*fork)
        if self._fixed[fork] and not reached_from_root:
            return path
        return f"{os.path.relpath(shared, self._root)}/{rest}".rstrip("/")

    def _is_fixed(self, shared: str, branch: str) -> bool:
        if shared == "/" or (shared == self._home and (branch[:1] == "." or f"~/{branch}" in self._text)):
            return True
        if repository_of(shared, self._home):
            return False
        return bool(
            re.search(rf"{re.escape(shared)}(/{re.escape(branch)}(?![\w.-])|/?(?![\w./-]))", self._text)
        )
