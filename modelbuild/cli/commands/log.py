"""Print what a target's actions wrote when they last ran."""

import argparse
import os
import shutil
import sys

from modelbuild.cli.session import Session
from modelbuild.core.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("label", metavar="LABEL")


def run(args: argparse.Namespace, session: Session) -> int:
    label = session.describe(args.label).label
    past = session.history().of(label)
    if past is None:
        raise UsageError(f"{label} has not been built in this workspace")
    for name, step in past["steps"].items():
        path = session.cache.log(step["key"])
        print(f"== {label}: {name}", flush=True)
        if not os.path.isfile(path):
            print("(no log: it ran elsewhere, or was evicted)")
            continue
        with open(path, "rb") as log:
            shutil.copyfileobj(log, sys.stdout.buffer)
    return 0
