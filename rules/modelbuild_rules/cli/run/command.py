"""Build a library or an ONNX model, and run it on the arrays in an .npz file."""

import argparse
from pathlib import Path

from modelbuild.api import Session, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("label", help="a tvm_library, onnx, onnx_file or quantize target")
    parser.add_argument("--input", required=True, type=Path, metavar="X.npz", help="arrays by input name")
    parser.add_argument("--output", type=Path, metavar="Y.npz", help="where to save arrays by output name")


def run(args: argparse.Namespace, session: Session) -> int:
    from modelbuild_rules.cli.run import inference

    arrays = inference.read_arrays(args.input)
    if args.output and args.output.exists() and args.output.samefile(args.input):
        raise UsageError(f"--output would overwrite the input, {args.input}")
    target = session.describe(args.label)
    board = next((step["args"]["board"] for step in target.steps if "board" in step.get("args", {})), None)
    folder = session.root / str(session.build([target.label])[target.label].dir)
    outputs = inference.infer(target.label, folder, arrays, str(args.input), board)
    if args.output:
        inference.write_arrays(args.output, outputs)
    for name, array in outputs.items():
        print(f"{name}: {array.dtype}{list(array.shape)}")
        if not args.output:
            print(array)
    return 0
