"""Builds again from a copy of the inputs alone, with an empty cache and other surroundings."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from modelbuild.cache.layout import part
from modelbuild.cache.local import Cache
from modelbuild.cache.tiered import TieredCache
from modelbuild.core import digests
from modelbuild.core.errors import ActionError
from modelbuild.core.plans import Graph
from modelbuild.engine.targets import Target
from modelbuild.inputs.observer import Observer
from modelbuild.release.lockfile import Lock
from modelbuild.release.provenance import discovered, sources_of
from modelbuild.system import atomic


class FirstBuild(NamedTuple):
    root: str
    graph: Graph
    #: What the graph rests on.
    observations: Mapping[str, Any]
    targets: Mapping[str, Target]
    store: TieredCache
    observer: Observer
    jobs: int


def build_again(first: FirstBuild, folder: str, warn: Callable[[str], None]) -> dict[str, Any]:
    """The `targets` of the second build's JSON."""
    # As deep as the original, so that paths which lead out of the workspace have somewhere to go.
    root = f"{folder}/copy{first.root}"
    _copy_inputs(first, root)
    actions = [action for target in first.targets.values() for action in target.actions.values()]
    pins = {
        a.step["pin"]: a.result["pinned"]
        for a in actions
        if "pin" in a.step and a.result and "pinned" in a.result
    }
    Lock({}, pins).write(root)
    _seed(first, Cache(f"{folder}/cache", warn))

    jobs = "2" if first.jobs == 1 else "1"
    settings = ["--cache-dir", f"{folder}/cache", "--remote-cache", "none", "--executor", "local", "-j", jobs]
    command = [
        sys.executable,
        "-P",
        "-m",
        "modelbuild",
        "build",
        "--json",
        "-k",
        *settings,
        *first.graph["requested"],
    ]
    declared = {name for action in actions for name in action.step.get("env", ())}
    other = {"TZ": "XYZ-13:45", "LANG": "C", "LC_ALL": "C", "PYTHONHASHSEED": "4711"}
    env = {**os.environ, **{name: value for name, value in other.items() if name not in declared}}
    done = subprocess.run(command, cwd=root, env=env, stdout=subprocess.PIPE, umask=0o077, check=False)
    document = json.loads(done.stdout or "{}")
    if not document.get("targets"):
        raise ActionError(
            f"the second build did not start: {document.get('error', f'exit code {done.returncode}')}"
        )
    return dict(document["targets"])


def differences(target: Target, again: Mapping[str, Any]) -> Iterator[str]:
    if again["status"] not in ("built", "cached"):
        yield f"it failed the second time: {again.get('error')}"
        yield "It may read a file that `srcs` does not list."
        return
    first = {name: digests.content(digest) for name, digest in target.files.items()}
    for name in sorted({*first, *again["files"]}):
        one, other = first.get(name, "absent"), again["files"].get(name, "absent")
        if one != other:
            yield f"{name}: {one} the first time, {other} the second"


def _copy_inputs(first: FirstBuild, root: str) -> None:
    read = {name.removeprefix("file:") for name in first.observations if name.startswith(("file:", "kind:"))}
    for target in first.targets.values():
        read |= {*sources_of(target), *discovered(target, "file")}
        read |= {f"{stem}{form}" for stem, forms in discovered(target, "import").items() for form in forms}
        for listed, digest in discovered(target, "listing").items():
            read |= {
                f"{listed}/{entry.name}"
                for entry in (first.observer.folders.entries(listed) if digest else ())
            }
    for path in read:
        source, copy = os.path.join(first.root, path), os.path.normpath(f"{root}/{path}")
        if os.path.isabs(path):
            continue
        if os.path.isdir(source):
            os.makedirs(copy, exist_ok=True)
        elif os.path.isfile(source):
            with atomic.replacing(copy) as temporary:
                shutil.copy(source, temporary)


def _seed(first: FirstBuild, cache: Cache) -> None:
    """Measurements cannot be repeated, so the second build starts from the first one's."""
    if os.path.isdir(records := part(first.store.cache.folder, "records")):
        shutil.copytree(records, part(cache.folder, "records"))
    second = TieredCache(cache, None, first.observer.still_true)
    for action in (action for target in first.targets.values() for action in target.actions.values()):
        if "measured" in action.step and action.result:
            first.store.fetch(action.result["files"].values())
            for digest in action.result["files"].values():
                with atomic.replacing(cache.blobs.path(digest)) as temporary:
                    shutil.copyfile(first.store.cache.blobs.path(digest), temporary)
            second.keep(action.key, action.result)
