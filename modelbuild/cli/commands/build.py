"""Build targets, running only the actions whose results no cache holds."""

import argparse
import json
import os
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from modelbuild.cli.progress import failure_text
from modelbuild.cli.session import Session, exit_code_of, reports
from modelbuild.core.labels import output_folder
from modelbuild.core.plans import Graph
from modelbuild.engine.targets import Target

_MAX_LISTED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("labels", nargs="+", metavar="LABEL", help="//pkg:name, :name, //pkg/... or //...")
    parser.add_argument(
        "-k", "--keep-going", action="store_true", help="after a failure, build all that does not need it"
    )
    parser.add_argument("-n", "--dry-run", action="store_true", help="say what is stale, and run nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--locked", action="store_true", help="refuse any drift from modelbuild.lock")


def run(args: argparse.Namespace, session: Session) -> int:
    began = time.monotonic()
    if args.dry_run:
        graph, build = session.dry_run(args.labels, locked=args.locked)
        targets = build.targets
        for target in targets.values():
            if target.failure:
                session.listener.warn(f"{target.label}: {target.failure.message}")
            if not target.ok:
                target.status, target.failure = "stale", None
    else:
        graph, targets = session.run(args.labels, keep_going=args.keep_going, locked=args.locked)

    counts = Counter(target.status for target in targets.values())
    summary = ", ".join(
        f"{counts[s]} {s}" for s in ("built", "stale", "cached", "failed", "skipped") if counts[s]
    )
    if args.json:
        print(json.dumps({"targets": _document(graph, targets)}))
    elif args.dry_run:
        print("".join(f"stale: {label}\n" for label, target in targets.items() if not target.ok), end="")
    elif len(graph["requested"]) <= _MAX_LISTED:
        for label in graph["requested"]:
            if targets[label].ok:
                print(_line(targets[label], session.workspace.root), flush=True)
    session.listener.note(f"{summary} in {time.monotonic() - began:.1f} s")
    return exit_code_of(targets)


def _document(graph: Graph, targets: Mapping[str, Target]) -> dict[str, Any]:
    document = {label: report._asdict() for label, report in reports(graph, targets).items()}
    for label, target in targets.items():
        document[label]["metrics"] = _finite(document[label]["metrics"])
        if warnings := target.warnings():
            document[label]["warnings"] = warnings
        if target.failure:
            document[label] |= {"error": failure_text(target.failure), "log": target.failure.log}
    return document


def _finite(metrics: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, which a failed check may well report."""
    return json.loads(json.dumps(metrics), parse_constant=lambda _: None) if metrics else metrics


def _line(target: Target, root: str) -> str:
    folder = os.path.relpath(os.path.join(root, output_folder(target.label)))
    shown = [
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in target.metrics().items()
        if isinstance(value, str | int | float)
    ]
    return f"{target.label} -> {folder}" + (f"\n  {', '.join(shown)}" if shown else "")
