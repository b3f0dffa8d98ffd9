"""Write a page on the last build: the graph, what ran and why, a timeline, sizes and metrics."""

import argparse
import os

from modelbuild.analysis.graph import Analysis
from modelbuild.cli.session import Session
from modelbuild.core.errors import UsageError
from modelbuild.report.facts import gather
from modelbuild.report.markdown import markdown
from modelbuild.report.page import DEFAULT_PATH, page
from modelbuild.system import atomic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("labels", nargs="*", metavar="LABEL", help="default: those of the last build")
    parser.add_argument("--format", choices=("html", "markdown"), default="html")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help=f"default: {DEFAULT_PATH}, or standard output for Markdown"
    )


def run(args: argparse.Namespace, session: Session) -> int:
    history = session.history()
    request = args.labels or (history.last_build() or (0.0, []))[1]
    if not request:
        raise UsageError("nothing has been built in this workspace yet. Build first, or name a label.")
    views = Analysis(session.workspace, session.observer).registry.metric_views()
    facts = gather(request, *session.dry_run(request), history, views)
    text = page(facts) if args.format == "html" else markdown(facts)
    if args.output == "-" or (args.output is None and args.format == "markdown"):
        print(text, end="")
        return 0
    path = os.path.abspath(args.output or os.path.join(session.workspace.root, DEFAULT_PATH))
    atomic.write(path, text.encode(errors="replace"))
    print(args.output or os.path.relpath(path))
    return 0
