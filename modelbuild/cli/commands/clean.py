"""Remove the files that builds put under out/. The cache and your own files stay."""

import argparse
import contextlib
import os

from modelbuild.cli.session import Session
from modelbuild.core.labels import output_folder
from modelbuild.engine.outputs import Outputs
from modelbuild.report.page import DEFAULT_PATH, SIGNATURE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("labels", nargs="*", metavar="LABEL", help="only these targets")


def run(args: argparse.Namespace, session: Session) -> int:
    with session.exclusive():
        outputs = Outputs(session.journal("outputs"), session.observer.files)
        wanted = (
            map(output_folder, session.graph(args.labels)["requested"]) if args.labels else outputs.folders()
        )
        folders = [folder for folder in wanted if outputs.has(folder)]
        for folder in folders:
            outputs.withdraw(folder)
        outputs.settle()
        if not args.labels:
            _remove_report(os.path.join(session.workspace.root, DEFAULT_PATH))
    print(f"removed the outputs of {len(folders)} target{'' if len(folders) == 1 else 's'}")
    return 0


def _remove_report(path: str) -> None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(len(SIGNATURE)) == SIGNATURE.encode():
            os.unlink(path)
            os.rmdir(os.path.dirname(path))
