"""Draw what targets need: as a tree, or in Mermaid or DOT."""

import argparse
import json
import sys
from collections.abc import Iterator

from modelbuild.cli.session import Session
from modelbuild.core.plans import Graph
from modelbuild.report.markdown import mermaid

#: Deeper levels are numbered instead, so that a long chain does not cost its length squared.
_MAX_INDENT = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("labels", nargs="*", default=["//..."], metavar="LABEL", help="default: all")
    parser.add_argument("--format", choices=("tree", "mermaid", "dot"), default="tree")


def run(args: argparse.Namespace, session: Session) -> int:
    graph = session.graph(args.labels)
    if args.format != "tree":
        # These are for programs, which read UTF-8 whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)  # type: ignore[union-attr]
    print(*{"tree": _tree, "mermaid": mermaid, "dot": _dot}[args.format](graph), sep="\n")
    return 0


def _tree(graph: Graph) -> Iterator[str]:
    plans = graph["targets"]
    needed = {dep for plan in plans.values() for dep in plan["deps"]}
    drawn = set()
    stack = [(label, "", "", 0) for label in reversed(graph["requested"]) if label not in needed]
    while stack:
        label, lead, indent, depth = stack.pop()
        deps = plans[label]["deps"]
        level = f"[{depth}] " if depth > _MAX_INDENT else ""
        yield f"{lead}{level}{label} ({plans[label]['rule']}){' …' if deps and label in drawn else ''}"
        if label not in drawn:
            drawn.add(label)
            for dep in reversed(deps):
                branch, below = ("└── ", "    ") if dep == deps[-1] else ("├── ", "│   ")
                stack.append(
                    (dep, indent + branch, indent + (below if depth < _MAX_INDENT else ""), depth + 1)
                )


def _dot(graph: Graph) -> Iterator[str]:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    yield "digraph modelbuild {\n  rankdir=LR\n  node [shape=box]"
    for label, plan in graph["targets"].items():
        caption = f"{label}\n{plan['rule']}".replace("&", "&amp;")
        yield f"  {quoted(label)} [label={quoted(caption)}]"
        yield from (f"  {quoted(dep)} -> {quoted(label)}" for dep in plan["deps"])
    yield "}"
