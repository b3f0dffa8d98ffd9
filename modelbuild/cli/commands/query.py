"""List targets: those that others need, those that need others, or those that a change affects."""

import argparse
import json
from collections.abc import Iterable

from modelbuild.cli.session import Session
from modelbuild.core.errors import UsageError, suggest
from modelbuild.core.plans import Graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("labels", nargs="*", default=["//..."], metavar="LABEL", help="default: all")
    direction = parser.add_mutually_exclusive_group()
    direction.add_argument("--deps", action="store_true", help="list all that they need")
    direction.add_argument("--rdeps", action="store_true", help="list all that need them")
    parser.add_argument(
        "--affected-since", metavar="GITREF", help="keep those that changes since then can affect"
    )
    parser.add_argument("--rule", help="keep those of this rule")
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def run(args: argparse.Namespace, session: Session) -> int:
    scope = ["//..."] if args.rdeps else args.labels
    named, graph = session.graph(args.labels)["requested"], session.graph(scope)
    plans, chosen = graph["targets"], set(named)
    if args.deps:
        chosen = {dep for plan in plans.values() for dep in plan["deps"]}
    elif args.rdeps:
        chosen = _dependents(graph, named)
    if args.affected_since:
        from modelbuild.release.affected import directly_affected

        _, build = session.dry_run(scope)
        direct = directly_affected(
            session.workspace, build, session.history(), args.affected_since, session.listener.note
        )
        chosen &= direct | _dependents(graph, direct)
    if args.rule:
        if args.rule not in (rules := {plan["rule"] for plan in plans.values()}):
            raise UsageError(f"none of these targets has the rule '{args.rule}'. {suggest(args.rule, rules)}")
        chosen = {label for label in chosen if plans[label]["rule"] == args.rule}

    found = {
        label: {"rule": plan["rule"], "deps": plan["deps"]}
        for label, plan in plans.items()
        if label in chosen
    }
    print(
        json.dumps({"targets": found}) + "\n" if args.json else "".join(f"{label}\n" for label in found),
        end="",
    )
    return 0


def _dependents(graph: Graph, labels: Iterable[str]) -> set[str]:
    given, found = set(labels), set[str]()
    for label, plan in graph["targets"].items():
        if any(dep in given or dep in found for dep in plan["deps"]):
            found.add(label)
    return found
