"""The document behind a `Provenance` input."""

import json
import posixpath
from collections.abc import Mapping
from typing import Any

from modelbuild.core import digests
from modelbuild.core.plans import Digest
from modelbuild.engine.targets import Target


def provenance(label: str, targets: Mapping[str, Target]) -> bytes:
    described: dict[str, Any] = {}
    wanted = [label]
    while wanted:
        if (label := wanted.pop()) not in described:
            described[label] = _describe(targets[label])
            wanted += targets[label].plan["deps"]
    return json.dumps(described, sort_keys=True).encode()


def _describe(target: Target) -> dict[str, Any]:
    pins, metrics = {}, {}
    for action in target.actions.values():
        assert action.result is not None
        metrics.update(action.result.get("metrics", {}))
        if "pin" in action.step and "pinned" in action.result:
            pins[action.step["pin"]] = action.result["pinned"]
    return {
        "rule": target.plan["rule"],
        "attributes": json.loads(target.plan["attributes"]),
        "files": {name: digests.content(digest) for name, digest in target.files.items()},
        "sources": {path: digests.content(digest) for path, digest in sources_of(target).items()},
        "tools": tools_of(target),
        "pins": pins,
        "metrics": metrics,
    }


def sources_of(target: Target) -> dict[str, Digest]:
    """The files that a target names, and those of the workspace that its Python read."""
    sources: dict[str, Digest] = {}
    for action in target.actions.values():
        for name, (kind, *details) in action.step.get("inputs", {}).items():
            if kind == "source":
                staged = action.inputs[name]
                folder = posixpath.dirname(details[0]) if "entry" in staged else details[0]
                sources |= {posixpath.join(folder, file): digest for file, digest in staged["files"].items()}
            elif kind == "sources":
                sources |= action.inputs[name]["files"]
        sources |= action.manifest.get("srcs", {})
    read = discovered(target, "file")
    return sources | {
        path: value
        for path, value in read.items()
        if digests.is_digest(value) and not path.startswith(("/", "../"))
    }


def tools_of(target: Target) -> dict[str, str]:
    """The versions of the packages that a target's steps name, or were seen to import."""
    named = {
        name: version
        for a in target.actions.values()
        for name, version in a.manifest.get("tools", {}).items()
    }
    return {
        name: version.partition(" ")[0] for name, version in (discovered(target, "package") | named).items()
    }


def discovered(target: Target, kind: str) -> dict[str, Any]:
    """The observations of one kind that a target's Python made, by subject."""
    return {
        name.removeprefix(f"{kind}:"): value
        for action in target.actions.values()
        for name, value in (action.result or {}).get("discovered", {}).items()
        if name.startswith(f"{kind}:")
    }
