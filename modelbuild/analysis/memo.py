"""Keeps each resolved graph with the observations behind it, so that most builds analyse nothing."""

import contextlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from modelbuild.cache.entries import seal, unseal
from modelbuild.core import digests
from modelbuild.core.plans import Graph
from modelbuild.inputs.observer import Observer
from modelbuild.inputs.workspace import Workspace
from modelbuild.system import atomic

_KEPT = 16


def resolve(workspace: Workspace, observer: Observer, request: Sequence[str]) -> tuple[Graph, dict[str, Any]]:
    """The graph of canonical labels and patterns, and the observations that it rests on."""
    key = digests.of_value(["graph", 1, request, workspace.root, sys.prefix, os.environ.get("HOME")])
    path = workspace.state(f"graphs/{key[:32]}")
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        known = unseal(key, file.read())
        if known and observer.still_true(known["observations"]):
            return known["graph"], known["observations"]

    from modelbuild.analysis.graph import Analysis

    analysis = Analysis(workspace, observer)
    data = seal(key, {"graph": analysis.graph(request), "observations": analysis.observations})
    atomic.write(path, data)
    with contextlib.suppress(FileNotFoundError), os.scandir(os.path.dirname(path)) as listing:
        for entry in sorted(listing, key=lambda entry: entry.stat().st_mtime)[:-_KEPT]:
            os.unlink(entry)
    # Read back, so that a fresh graph and a remembered one cannot differ, even in tuples for lists.
    fresh = unseal(key, data)
    return fresh["graph"], fresh["observations"]
