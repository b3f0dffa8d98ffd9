"""Build a library or an ONNX model, and run it on arrays, a dataset, a prompt or speech."""

import argparse
from pathlib import Path

from modelbuild.api import Session, UsageError
from modelbuild_rules.cli.data import dataset_label

_OF_GENERATION = ("max_new_tokens", "temperature", "top_k", "top_p", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("label", help="a tvm_library, onnx, onnx_file or quantize target")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--input", type=Path, metavar="X.npz", help="arrays by input name, or a WAV file")
    source.add_argument("--data", metavar="LABEL", help="a dataset target, for each of whose samples to run")
    source.add_argument("--text", help="a prompt for a library that generates")
    source.add_argument("--audio", type=Path, metavar="X.wav", help="speech for a library that generates")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="the most tokens to generate")
    parser.add_argument(
        "--temperature", type=float, metavar="T", help="draw tokens (default: take the likeliest)"
    )
    parser.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    parser.add_argument(
        "--top-p", type=float, metavar="P", help="draw from the likeliest that hold P of the whole"
    )
    parser.add_argument("--seed", type=int, help="for drawing tokens")
    parser.add_argument("--no-chat", action="store_true", help="continue the text, without the chat template")
    parser.add_argument("--output", type=Path, metavar="Y.npz", help="where to save arrays by output name")


def run(args: argparse.Namespace, session: Session) -> int:
    from modelbuild_rules.cli.run import inference
    from modelbuild_rules.shared.checks import ragged
    from modelbuild_rules.shared.checks.samples import read_dataset

    is_sound = bool(args.input and args.input.suffix.lower() == ".wav")
    options = {name: getattr(args, name) for name in _OF_GENERATION}
    if args.text is not None or args.audio or is_sound:
        from modelbuild_rules.cli.run import text

        if args.output:
            raise UsageError("--output saves arrays. To save generated text, redirect it with >.")
        audio, label = args.input or args.audio, session.describe(args.label).label
        if audio and not audio.is_file():
            raise UsageError(f"there is no file {audio}")
        folder = session.root / str(session.build([label])[label].dir)
        text.write(label, folder, args.text, audio, not args.no_chat, **options)
        return 0
    if given := [name for name, value in options.items() if value is not None] + ["no_chat"] * args.no_chat:
        raise UsageError(f"--{given[0].replace('_', '-')} goes with --text or --audio")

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
