"""Build again at another path with an empty cache, and compare every byte."""

import argparse
import contextlib
import json
import tempfile

from modelbuild.cli.session import Session
from modelbuild.core.errors import ActionError
from modelbuild.core.retry import Lost
from modelbuild.release.reproduction import FirstBuild, build_again, differences


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("labels", nargs="+", metavar="LABEL")
    parser.add_argument(
        "--keep", action="store_true", help="keep the second build's folder, to compare files"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def run(args: argparse.Namespace, session: Session) -> int:
    graph, targets = session.run(args.labels)
    session.require_success(targets)
    original = FirstBuild(
        session.workspace.root,
        graph,
        session.graph_observations,
        targets,
        session.store(),
        session.observer,
        session.options().jobs,
    )
    with contextlib.ExitStack() as cleanup:
        prefix = "modelbuild-reproduce-"
        folder = (
            tempfile.mkdtemp(prefix=prefix)
            if args.keep
            else cleanup.enter_context(tempfile.TemporaryDirectory(prefix=prefix))
        )
        session.listener.note(f"building again in {folder}")
        try:
            again = build_again(original, folder, session.listener.warn)
        except Lost:
            raise ActionError(
                "the cache lost a measured result. Run `modelbuild cache verify`, and try again."
            ) from None

    differing = {
        label: found
        for label, target in targets.items()
        if (found := list(differences(target, again[label])))
    }
    first = next(iter(differing), None)
    if args.json:
        print(
            json.dumps({"reproducible": not differing, "first_difference": first, "differences": differing})
        )
    elif first:
        print(f"{first} is the first target that differs:", *differing[first][:20], sep="\n  ")
        print(f"{len(differing)} of {len(targets)} targets differ")
    else:
        count = sum(len(target.files) for target in targets.values())
        print(f"reproduced: {count} files of {len(targets)} targets are identical")
    return 1 if differing else 0
