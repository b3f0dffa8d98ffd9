"""Build a library or an ONNX model, and run it on the arrays in an .npz file or on a dataset."""

import argparse
from pathlib import Path

from modelbuild.api import Session, UsageError
from modelbuild_rules.cli.data import dataset_label


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("label", help="a tvm_library, onnx, onnx_file or quantize target")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--input", type=Path, metavar="X.npz", help="arrays by input name")
    source.add_argument("--data", metavar="LABEL", help="a dataset target, for each of whose samples to run")
    parser.add_argument("--output", type=Path, metavar="Y.npz", help="where to save arrays by output name")


def run(args: argparse.Namespace, session: Session) -> int:
    from modelbuild_rules.cli.run import inference
    from modelbuild_rules.shared.checks import ragged
    from modelbuild_rules.shared.checks.samples import read_dataset

    arrays = inference.read_arrays(args.input) if args.input else {}
    if args.input and args.output and args.output.exists() and args.output.samefile(args.input):
        raise UsageError(f"--output would overwrite the input, {args.input}")
    target = session.describe(args.label)
    data = [dataset_label(args.data, session)] if args.data else []
    board = next((step["args"]["board"] for step in target.steps if "board" in step.get("args", {})), None)
    built = session.build([target.label, *data])
    model = inference.open_model(target.label, session.root / str(built[target.label].dir), board)
    if data:
        outputs = model.on_samples(read_dataset(session.root / str(built[data[0]].dir)), data[0])
    else:
        outputs = model.on_arrays(arrays, str(args.input))
    if args.output:
        inference.write_arrays(args.output, outputs)
    for name, array in outputs.items():
        print(f"{name}: {ragged.describe(array)}")
        if not args.output:
            print(*(array if ragged.is_ragged(array) else [array]), sep="\n")
    return 0
