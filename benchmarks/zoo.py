"""Runs `init` and `build` untouched on real models, and compares each with its own library's usual call.

    python benchmarks/zoo.py FOLDER [NAME...]    # builds, compares, times, and prints the table

What FOLDER records is not done again without --redo, except a failure that is named.
docs/zoo.md says what to install.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from zoo_models import MODELS, Model

from modelbuild.runtime import load
from modelbuild.runtime.api import read_manifest

SAMPLE = "sample.npz"
SIDES = ("modelbuild", "onnxruntime", "openvino")


class Failed(Exception):
    """Its text is what a user would be told."""


def modelbuild(workspace: Path, *arguments: str) -> str:
    command = [sys.executable, "-m", "modelbuild", *arguments]
    done = subprocess.run(command, cwd=workspace, capture_output=True, text=True)
    (workspace / f"{arguments[0]}.log").write_text(done.stderr + done.stdout)
    if done.returncode:
        raise Failed(done.stderr[max(0, done.stderr.find("error:")) :].splitlines()[0])
    return done.stdout


def build(model: Model, workspace: Path) -> dict[str, Any]:
    if not (workspace / "buildfile.toml").exists():
        modelbuild(workspace, "init", *(model.source(workspace) if callable(model.source) else model.source))
    modelbuild(workspace, "build", "-j1", f"//{model.package}:host", "//model:onnx")
    folder = workspace / "out" / model.package / "host"
    library, inputs = load(folder), read_manifest(folder).inputs
    errors, peaks = {}, {}
    for number, (given, expected) in enumerate(model.calls(workspace)):
        feed = {spec.name: given[spec.name] for spec in inputs}
        if not number:
            # As one sample, whatever the inputs' first axes are.
            np.savez(workspace / SAMPLE, **{name: array[np.newaxis] for name, array in feed.items()})
        try:
            actual = library(**feed)
        except Exception as error:
            raise Failed(f"the library refuses the usual input: {error}") from None
        for name, wanted in expected.items():
            if name not in actual or actual[name].shape != wanted.shape:
                raise Failed(f"the library has no output {name} of shape {list(wanted.shape)}")
            errors.setdefault(name, []).append(np.abs(actual[name] - wanted).max())
            peaks.setdefault(name, []).append(np.abs(wanted).max())
    error = float(np.max([np.max(errors[name]) / np.max(peaks[name]) for name in errors]))
    return {"error": error} | ({} if error <= model.tolerance else {"failure": "it gives other numbers"})


def time(model: Model, workspace: Path, seconds: float) -> dict[str, Any]:
    options = ["--input", SAMPLE, "--no-pytorch", "--profile", "--json", "--seconds", str(seconds)]
    return json.loads(modelbuild(workspace, "bench", f"//{model.package}:host", *options))


def milliseconds(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 1 else 3}f}"


def over_the_faster_peer(bench: dict[str, Any]) -> float:
    own, *peers = (bench["runtimes"].get(side) for side in SIDES)
    return own["ratio"] / min(peer["ratio"] for peer in peers if peer)


def table(results: dict[str, dict[str, Any]]) -> str:
    titles = "model | kind | error | MB | ONNX's MB | ms | ONNX Runtime | OpenVINO | ratio | of the peak"
    lines, ratios = [f"| {titles} |", "|---" * 10 + "|"], []
    for name, result in results.items():
        cells = [f"{result['error']:.0e}" if "error" in result else ""]
        if bench := result.get("bench"):
            sides = [bench["runtimes"].get(side) for side in SIDES]
            ratios.append(over_the_faster_peer(bench))
            cells += [f"{side['size_bytes'] / 1e6:.1f}" for side in sides[:2]]
            cells += [milliseconds(side["latency_ms"]) if side else "" for side in sides]
            cells += [f"{ratios[-1]:.2f}", f"{bench['profile']['share_of_peak']:.0%}"]
        if "failure" in result:
            cells[0] = f"**fails** {cells[0]}".strip()
        lines.append(f"| {' | '.join([name, MODELS[name].kind, *cells, *[''] * (8 - len(cells))])} |")
    failures = [f"- {name}: {result['failure']}" for name, result in results.items() if "failure" in result]
    summary = f"{len(results) - len(failures)} of {len(results)} pass."
    if ratios:
        summary += (
            f" The ratios' geometric mean is {geometric_mean(ratios):.2f}, and the worst {max(ratios):.2f}."
        )
    return "\n".join([*lines, "", summary, *failures])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {' '.join(MODELS)}")
    parser.add_argument("--no-timing", action="store_true", help="leave that for when the machine is idle")
    parser.add_argument("--redo", choices=["all", "timing"], help="also for models that have passed")
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each model")
    args = parser.parse_intermixed_args()
    if unknown := set(args.names) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)}")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
    results = {}
    for name in args.names or MODELS:
        (workspace := args.folder.absolute() / name).mkdir(parents=True, exist_ok=True)
        record = workspace / "result.json"
        result = results[name] = json.loads(record.read_text()) if record.exists() else {}
        if args.redo == "all" or ("failure" in result and not args.redo and args.names):
            result.clear()
        if args.redo:
            result.pop("bench", None)
        try:
            result |= {} if result else build(MODELS[name], workspace)
            if not args.no_timing and not result.keys() & {"bench", "failure"}:
                result["bench"] = time(MODELS[name], workspace, args.seconds)
        except Failed as failure:
            result["failure"] = str(failure)
        record.write_text(json.dumps(result))
        print(f"{name}: {result.get('failure', 'passes')}", file=sys.stderr)
    print(table(results))
    return int(20 * sum("failure" in result for result in results.values()) > len(results))


if __name__ == "__main__":
    sys.exit(main())
