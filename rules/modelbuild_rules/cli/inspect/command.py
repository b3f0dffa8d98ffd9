"""Show what a checkpoint, an ONNX file or a library holds, without running any of it."""

import argparse
import json
from pathlib import Path

from modelbuild.api import Session, UsageError

_JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a file, or a folder such as out/deploy/arm")
    parser.add_argument("--all", action="store_true", help="show every row of long tables")
    parser.add_argument("--json", action="store_true", help="print everything as one JSON document")


def run(args: argparse.Namespace, session: Session) -> int:
    from modelbuild_rules.cli.inspect import kinds, text

    try:
        facts = kinds.describe(args.file)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or args.file}: {error.strerror}") from None
    if args.json:
        print(json.dumps({"version": _JSON_VERSION, **facts}, indent=2))
    else:
        print("\n".join(text.lines(facts, everything=args.all)))
    return 0
