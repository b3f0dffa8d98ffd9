"""fp16 libraries on a GPU at batch 1: checked, then timed beside PyTorch and ONNX Runtime.

    python benchmarks/gpu.py prepare ARCHIVE [MODEL...] [--device cuda-sm80] [--folder DIR]
    tar xf ARCHIVE && python gpu-benchmark/gpu.py run

`prepare` needs no GPU. Its archive holds no weights, since `run` makes them from seeds. `run` needs only
NumPy and no network, and exits with 1 if an output is wrong or an aim is missed.
"""

import argparse
import importlib
import sys
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    halves = parser.add_subparsers(dest="half", required=True)
    prepare = halves.add_parser("prepare", help="build the libraries, and write the archive")
    prepare.add_argument("archive", type=Path, help="a .tar.gz to write")
    prepare.add_argument(
        "models", nargs="*", metavar="MODEL", help="resnet18, minilm, llama, volume (default: all)"
    )
    prepare.add_argument(
        "--device", default="cuda-sm80", help="a GPU, or a CPU to try this out (default: cuda-sm80)"
    )
    prepare.add_argument("--folder", type=Path, help="keep the workspace and its cache here")
    run = halves.add_parser("run", help="check and time the models")
    run.add_argument("archive", type=Path, nargs="?", help="(default: the one that this file came in)")
    run.add_argument("--seconds", type=float, default=5, help="how long to time each runtime (default: 5)")
    run.add_argument("--peak", type=float, nargs=2, metavar=("TFLOP/S", "GB/S"), help="the card's, in fp16")
    options = parser.parse_args()
    return importlib.import_module(f"gpu_{options.half}").main(options)


if __name__ == "__main__":
    sys.exit(main())
