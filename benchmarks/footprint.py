"""What a library costs beside its latency: size, peak memory, time to a first result, and time while idle.

    python benchmarks/footprint.py [--folder DIR]

The peer is ONNX Runtime. Linux only. Exits with 1 if a bound is missed.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from libraries import MODELS, Workspace, report

from modelbuild.runtime.api import read_manifest
from modelbuild_rules.shared.toolchain import programs

REPOSITORY = Path(__file__).resolve().parent.parent
#: Prints the seconds to a first result, the memory that this added, and other threads' CPU time while idle.
PROBE = """
import json, re, sys, time, numpy
def memory(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
x = numpy.load(sys.argv[2])["x"][:1]
if sys.argv[1].endswith(".onnx"):
    import onnxruntime
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    def opened():
        session = onnxruntime.InferenceSession(sys.argv[1], options)
        return lambda x: session.run(None, {"x": x})
else:
    from modelbuild.runtime import load
    opened = lambda: load(sys.argv[1], threads=2)
before, started = memory("VmRSS"), time.perf_counter()
model = opened()
model(x)
first = time.perf_counter() - started
model(x)
time.sleep(0.1)
others = lambda: time.process_time() - time.thread_time()
busy = others()
time.sleep(1)
print(json.dumps({"first": first, "memory": memory("VmHWM") - before, "idle": max(0, others() - busy)}))
"""


def probe(model: Path, samples: Path) -> dict[str, float]:
    command = [sys.executable, "-P", "-c", PROBE, model, samples]
    return json.loads(subprocess.check_output(command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}))


def program_peak(library: Path, samples: Path) -> int:
    """Of a whole C program, read while it waits for more input."""
    manifest = read_manifest(library)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(library, Path(scratch, "library")))
        (folder / "run.c").write_text(programs.source_for("run_files.c.in", manifest))
        command = [programs.compile_program("run", manifest, folder), "/dev/stdin"]
        with subprocess.Popen(
            [*command, *[os.devnull] * len(manifest.outputs)], stdin=subprocess.PIPE
        ) as run:
            assert run.stdin
            # Each sample is more than a pipe holds, so all but the last have run when this returns.
            run.stdin.write(np.load(samples)["x"].tobytes())
            run.stdin.flush()
            (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{run.pid}/status").read_text())
    if run.returncode:
        sys.exit(f"{command} failed")
    return int(peak) * 1024


def large(workspace: Workspace, name: str) -> Iterator[tuple[str, float, float]]:
    workspace.train(name, 0)
    for target in ("onnx", "fp32"):
        workspace.build(f"//{name}:{target}")
    outputs, samples, title = (
        workspace.root / "out" / name,
        workspace.root / f"{name}.npz",
        MODELS[name].title,
    )
    runs = [(probe(outputs / "fp32", samples), probe(outputs / "onnx/model.onnx", samples)) for _ in range(5)]
    ours, theirs = ({key: median(run[side][key] for run in runs) for key in runs[0][0]} for side in (0, 1))
    manifest, peak = read_manifest(outputs / "fp32"), program_peak(outputs / "fp32", samples)
    planned = manifest.library_bytes + (manifest.arena_bytes or 0)
    print(f"{title}: a C program peaks at {peak / 1e6:.0f} MB; ours {ours}; ONNX Runtime's {theirs}")
    yield f"{title}, peak memory over library and arena", peak / planned, 1.1
    yield f"{title}, peak memory over what ONNX Runtime adds to its process", peak / theirs["memory"], 1
    yield f"{title}, opening to first result over ONNX Runtime's", ours["first"] / theirs["first"], 1 / 3
    yield f"{title}, milliseconds of CPU in an idle second", ours["idle"] * 1000, 0.1


def example(root: Path) -> Iterator[tuple[str, float, float]]:
    shutil.copytree(REPOSITORY / "examples/mnist", root / "examples/mnist", dirs_exist_ok=True)
    shutil.copy(REPOSITORY / "buildfile.toml", root)
    command = [sys.executable, "-P", "-m", "modelbuild", "build", "//deploy:arm", "//everywhere:page"]
    subprocess.run([*command, "--cache-dir", root / "cache"], cwd=root, capture_output=True, check=True)
    yield "The example for a Raspberry Pi 5, KB", (root / "out/deploy/arm/model.so").stat().st_size / 1e3, 200
    page = sum(path.stat().st_size for path in (root / "out/everywhere/page").iterdir())
    yield "The example's page with its model, KB", page / 1e3, 200


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, help="keep the workspace and its cache here")
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(parser.parse_args().folder or Path(scratch, "large"), "host", 600)
        rows = [*large(workspace, "resnet18"), *large(workspace, "vit_base")]
        return report([*rows, *example(Path(scratch, "example"))])


if __name__ == "__main__":
    sys.exit(main())
