"""Write a buildfile.toml in this folder, for a checkpoint and its model, a hub id or an ONNX file."""

import argparse
import json
import os
import re
from typing import Any

from modelbuild.api import Session, UsageError

BUILD_FILE = "buildfile.toml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a checkpoint, a stored model, or a hub id")
    parser.add_argument("--file", metavar="FILE.onnx", help="the ONNX file to take from a hub id or a folder")
    parser.add_argument("--model", metavar="FILE.py:NAME", help="what constructs the checkpoint's model")
    parser.add_argument("--select", metavar="SET", help="which set of weights, if the checkpoint has several")
    parser.add_argument("--task", choices=["generate"], help="build a library that generates tokens")
    parser.add_argument("--bits", type=int, choices=[4, 8], help="round the weights to so many bits")
    repeatable: list[tuple[str, Any, str, str]] = [
        ("--arg", _argument, "NAME=VALUE", "a keyword argument for the model, in JSON or as plain text"),
        ("--input", _input, "NAME=SHAPE[:DTYPE]", "an input, such as image=batch,3,224,224 (default: found)"),
        ("--dim", _dimension, "NAME=SIZE", "the size of a dynamic dimension in the libraries"),
        ("--device", str, "DEVICE", "a device to build a library for (default: host)"),
    ]
    for flag, parse, metavar, meaning in repeatable:
        parser.add_argument(flag, action="append", default=[], type=parse, metavar=metavar, help=meaning)


def run(args: argparse.Namespace, session: Session) -> int:
    from modelbuild_rules.cli.init import targets, toml

    exists = UsageError(f"{BUILD_FILE} exists, and init never overwrites it. Move it, or use another folder.")
    if os.path.lexists(BUILD_FILE):
        raise exists
    request = targets.Request(
        args.source,
        args.model,
        args.select,
        dict(args.arg),
        args.input,
        dict(args.dim),
        args.device,
        args.file,
        args.task,
        args.bits,
    )
    try:
        draft = targets.draft(request, session.at(os.getcwd()).perform)
        content = toml.render(draft.targets)
        with open(BUILD_FILE, "xb") as file:
            file.write(content)
    except FileExistsError:
        raise exists from None
    except OSError as error:
        raise UsageError(f"{error.filename or BUILD_FILE}: {error.strerror}") from None
    print(f"Wrote {BUILD_FILE}.", *draft.notes, "Next: modelbuild build //deploy/...", sep="\n")
    if draft.trial and ("deploy", "host") in draft.targets:
        print(f"Then: modelbuild run //deploy:host {draft.trial}")
    return 0


def _argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as num_classes=10, but found {text!r}")
    try:
        return name, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return name, value


def _input(text: str) -> dict[str, Any]:
    found = re.fullmatch(r"(.+)=\s*[\[(]?([\w\s,]*)[\])]?\s*(?::\s*(\w+))?", text)
    if not found:
        raise argparse.ArgumentTypeError(
            f"expected NAME=SHAPE[:DTYPE], such as image=batch,3,224,224 or ids=1,128:int64, not {text!r}"
        )
    dims = found[2].replace(",", " ").split()
    if len(dims) == 1 and re.fullmatch(r"\w+(x\d+)+", dims[0]):
        dims = re.split(r"x(?=\d)", dims[0])
    shape = [int(dim) if dim.isdecimal() else dim for dim in dims]
    return {"name": found[1], "shape": shape, **({"dtype": found[3]} if found[3] else {})}


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal() or not int(size):
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, such as sequence=128, but found {text!r}")
    return name, int(size)
