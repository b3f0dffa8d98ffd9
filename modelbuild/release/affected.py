"""Which targets the changes since a git commit can affect. Where that cannot be known, it says yes."""

import fnmatch
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import tomli

from modelbuild.analysis.graph import Analysis
from modelbuild.analysis.packages import Declaration
from modelbuild.core import digests
from modelbuild.core.errors import MachineError, UsageError
from modelbuild.core.plans import TargetPlan
from modelbuild.engine.build import Build
from modelbuild.engine.history import History
from modelbuild.engine.targets import Target
from modelbuild.inputs.workspace import BUILD_FILE, Workspace
from modelbuild.release import lockfile

_PROSE = (".md", ".rst", ".gitignore")


class _Changes:
    """The files that differ between a commit and the working tree, by path from the workspace root."""

    def __init__(self, root: str, reference: str) -> None:
        self._root = root
        top = os.fsdecode(self._git("rev-parse", "--show-toplevel")).rstrip("\n")
        self._commit = (
            self._git("rev-parse", "--verify", "--end-of-options", f"{reference}^{{commit}}").decode().strip()
        )
        names = self._git("-C", top, "diff", "-z", "--name-only", "--no-renames", self._commit, "--")
        names += self._git("-C", top, "ls-files", "-z", "--others", "--exclude-standard")
        self.paths = {
            os.path.relpath(f"{top}/{os.fsdecode(name)}", root) for name in names.split(b"\0") if name
        }

    def touching(self, pattern: str) -> set[str]:
        """The changed files that a path, folder or glob stands for, or did."""
        real = os.path.relpath(os.path.realpath(os.path.join(self._root, pattern)), self._root)
        globs = {pattern, pattern.replace("**/", ""), real}
        return {
            path
            for path in self.paths
            for glob in globs
            if glob in (path, ".")
            or path.startswith(f"{glob}/")
            or glob.startswith(f"{path}/")
            or fnmatch.fnmatchcase(path, glob)
            or fnmatch.fnmatchcase(path, f"{glob}/*")
        }

    def old_document(self, name: str) -> dict[str, Any]:
        try:
            return tomli.loads(self._git("show", f"{self._commit}:./{name}").decode("utf-8-sig"))
        except (UsageError, ValueError):
            return {}

    def _git(self, *arguments: str) -> bytes:
        try:
            return subprocess.run(["git", *arguments], cwd=self._root, capture_output=True, check=True).stdout
        except FileNotFoundError:
            raise MachineError("--affected-since needs git. Install it, or put it on PATH.") from None
        except subprocess.CalledProcessError as error:
            said = error.stderr.decode(errors="replace").strip()
            raise UsageError(
                f"`git {' '.join(arguments)}` failed: {said}. A shallow clone may lack the commit."
            ) from None


def directly_affected(
    workspace: Workspace, build: Build, history: History, reference: str, note: Callable[[str], None]
) -> set[str]:
    """Of a dry run's targets, not counting those that are affected only through a dependency."""
    changes = _Changes(workspace.root, reference)
    targets, observer = build.targets, build.observer
    analysis = Analysis(workspace, observer)
    rules_changed = any(changes.touching(subject) for subject in _paths_in(analysis.observations))
    old_document = cache(changes.old_document)

    def declared(plan: TargetPlan) -> set[str]:
        patterns = {*_patterns(plan)}
        files = {path for pattern in patterns for path in observer.folders.matches(pattern)}
        return {path for pattern in patterns | files for path in changes.touching(pattern)}

    named = {label: declared(target.plan) for label, target in targets.items()}
    data = {path for paths in named.values() for path in paths if not path.endswith(".py")}
    loose = [
        p
        for p in changes.paths - data
        if not p.endswith((*_PROSE, BUILD_FILE, lockfile.NAME)) and not p.startswith("../")
    ]

    def reads_a_change(target: Target) -> bool:
        past = history.of(target.label)
        runs = (
            [action.result for action in target.actions.values()]
            if target.ok
            else past and past["steps"].values()
        )
        seen = {name: value for run in runs or () if run for name, value in run.get("discovered", {}).items()}
        if any(map(changes.touching, _paths_in(seen))):
            return True
        if target.ok or (seen and observer.still_true(seen)) or not loose:
            return False
        note(f"{target.label} counts as affected: until it is built, it may read {min(loose)}")
        return True

    affected = set()
    for label, target in targets.items():
        declaration, steps = analysis.packages.find(label), target.plan["steps"]
        assert declaration
        redeclared = partial(_redeclared, declaration, target.plan)
        if (
            named[label]
            or any(
                redeclared(name, analysis.packages.files[name].document, old_document(name))
                for name in changes.paths & {BUILD_FILE, declaration.file.name}
            )
            or (rules_changed and ".py:" in analysis.registry.references[target.plan["rule"]])
            or (lockfile.NAME in changes.paths and any("pin" in step or "tools" in step for step in steps))
            or (any("user_code" in step for step in steps) and reads_a_change(target))
        ):
            affected.add(label)
    return affected


def _redeclared(declared: Declaration, plan: TargetPlan, name: str, new: Any, old: Any) -> bool:
    """Whether the edit of build file `name` touches a target's table, or a named table that it mentions."""
    for kind in (new.keys() | old.keys()) - {"workspace", "target"}:
        for key in {*new.get(kind, {}), *old.get(kind, {})}:
            if (
                new.get(kind, {}).get(key) != old.get(kind, {}).get(key)
                and digests.encode(key) in plan["attributes"]
            ):
                return True
    if name != declared.file.name:
        return False
    for key in declared.keys:
        new, old = new[key], old.get(key) if isinstance(old, dict) else None
    return bool(new != old)


def _patterns(plan: TargetPlan) -> Iterator[str]:
    for step in plan["steps"]:
        yield from step.get("user_code", {}).get("srcs", ())
        for kind, *details in step.get("inputs", {}).values():
            if kind in ("source", "sources"):
                yield from details


def _paths_in(observations: Mapping[str, Any]) -> Iterator[str]:
    """The paths whose change would change these observations."""
    for name, value in observations.items():
        kind, _, subject = name.partition(":")
        if kind == "import":
            yield from (f"{subject}.py", f"{subject}/__init__.py")
        elif kind in ("listing", "link", "empty") or (kind == "file" and value != "folder"):
            yield subject
