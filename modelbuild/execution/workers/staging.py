"""Lays a step's inputs out in its scratch folder, and moves its outputs into the cache."""

import os
from pathlib import Path

from modelbuild.cache import hashing
from modelbuild.cache.blobs import Blobs
from modelbuild.core.errors import ActionError
from modelbuild.core.plans import Tree
from modelbuild.core.retry import Lost
from modelbuild.execution.protocol import Job


def stage(job: Job, blobs: Blobs) -> dict[str, Path]:
    """Every input is checked against its digest: here, or by its signature if it is a linked source."""
    places = {}
    for number, (name, staged) in enumerate(job["manifest"]["inputs"].items()):
        folder = f"{job['scratch']}/in{number}"
        os.mkdir(folder)
        linked = name in job["step"].get("links", ())
        for file, digest in staged["files"].items():
            path = f"{folder}/{file}"
            if "/" in file:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            source = job["located"].get(digest)
            if linked:
                os.symlink(source or blobs.path(digest), path)
                present = bool(source) or blobs.intact(digest)
            else:
                present = (
                    hashing.copy_checked(source, path, digest) if source else blobs.copy_out(digest, path)
                )
            if not present:
                raise Lost(digest)
        places[name] = Path(folder, staged.get("entry", ""))
    return places


def collect(folder: str, blobs: Blobs, spare: str) -> Tree:
    """Links to files are stored as the files. They go first, while what they lead to is still in place."""
    found = []
    for parent, folders, names in os.walk(folder):
        for path in (f"{parent}/{name}" for name in names + folders):
            if os.path.isfile(path):
                found.append(path)
            elif os.path.islink(path) or not os.path.isdir(path):
                name = os.path.relpath(path, folder)
                raise ActionError(f"the output '{name}' is not a file, a folder or a link to a file")
    found.sort(key=lambda path: not os.path.islink(path))
    return dict(sorted((path[len(folder) + 1 :], blobs.take(path, spare)) for path in found))
