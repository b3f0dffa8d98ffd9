"""Say why a target would rebuild, or why it last did."""

import argparse
import json
import time
from collections.abc import Mapping

from modelbuild.cli.session import Session
from modelbuild.engine.history import History
from modelbuild.engine.targets import Target

_LAST = {"built": "last built", "cached": "last taken from the cache", "failed": "last failed"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("labels", nargs="+", metavar="LABEL")
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def run(args: argparse.Namespace, session: Session) -> int:
    graph, build = session.dry_run(args.labels)
    history, targets = session.history(), build.targets
    shown = set(graph["requested"]) | {label for label, target in targets.items() if not target.ok}
    # A target that ran because its dependency changed is explained only with that dependency's reasons.
    for label in reversed(targets):
        if label in shown and targets[label].ok and (past := history.of(label)):
            shown.update(dep for dep in targets[label].plan["deps"] if f"{dep} changed" in past["why"])

    explained = {
        label: _explain(target, targets, history) for label, target in targets.items() if label in shown
    }
    if args.json:
        document = {
            label: {"status": "cached" if targets[label].ok else "stale", "reasons": why}
            for label, (_, why) in explained.items()
        }
        print(json.dumps({"targets": document}))
        return 0
    for label, (headline, why) in explained.items():
        print(f"{label} {headline}", *(f"  {reason}" for reason in why), sep="\n")
    return 0


def _explain(target: Target, targets: Mapping[str, Target], history: History) -> tuple[str, list[str]]:
    if target.failure:
        return "cannot be built:", [target.failure.message]
    if waiting := [f"it needs {dep}, which is stale" for dep in target.plan["deps"] if not targets[dep].ok]:
        own = history.changed_attributes(target)
        return ("would rebuild:" if own else "would rebuild if its inputs come out different:"), own + waiting
    if not target.ok:
        return "would rebuild:", history.why(target)
    past = history.of(target.label)
    if past is None or not history.is_current(target):
        return "would be taken from the cache:", history.why(target)
    moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(past["build"]))
    return f"is up to date. It was {_LAST[past['status']]} at {moment}, because:", past["why"]
