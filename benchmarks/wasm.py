"""WebAssembly libraries beside onnxruntime-web, each on one thread of Node.

    npm install --prefix PEER onnxruntime-web
    python benchmarks/wasm.py PEER [--folder DIR]

Exits with 1 if a library is the slower.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from libraries import MODELS, Workspace, report, samples


def race(workspace: Workspace, peer: Path, name: str) -> Iterator[tuple[str, float, float]]:
    workspace.train(name, 0)
    outputs = workspace.root / "out" / name
    for input_name, array in samples(MODELS[name]).items():
        array[:1].tofile(workspace.root / f"{input_name}.bin")
    for target, source in (("fp32", "onnx"), ("int8", "quantized")):
        workspace.build(f"//{name}:{source}")
        workspace.build(f"//{name}:{target}")
        paths = peer, outputs / target, outputs / source / "model.onnx"
        command = ["node", Path(__file__).with_name("wasm.mjs"), *paths]
        found = json.loads(subprocess.check_output(command, cwd=workspace.root))
        what = f"{MODELS[name].title}, {target}: {found['ours']:.0f} ms against {found['theirs']:.0f} ms"
        yield what, found["ratio"], 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer", type=Path, help="the folder whose node_modules holds onnxruntime-web")
    parser.add_argument("--folder", type=Path, help="keep the workspace and its cache here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(options.folder or Path(scratch), "wasm", 600)
        names = ("resnet18", "minilm")
        return report([row for name in names for row in race(workspace, options.peer.absolute(), name)])


if __name__ == "__main__":
    sys.exit(main())
