"""Libraries beside ONNX Runtime: latency in fp32 and int8, size, compile time, and what tuning adds.

    python benchmarks/libraries.py [MODEL... | --all] [--tune SECONDS] [--device NAME] [--folder DIR]

Every model goes through the real rules and is timed by `modelbuild bench`, on two threads. MiniLM comes
from the Hugging Face hub, and the others have seeded weights. Exits with 1 if a bound is missed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np

from modelbuild.runtime import load

SOURCES = Path(__file__).with_name("libraries_workspace")
MINILM = {
    "hub": "sentence-transformers/all-MiniLM-L6-v2",
    "revision": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
}


@dataclass(frozen=True)
class OnnxModel:
    """A function of `models.py`, and its input. One with `tokens` takes their ids and a mask."""

    title: str
    shape: tuple[int, ...] = (1, 3, 224, 224)
    tokens: bool = False
    int8: bool = False


MODELS = {
    "resnet18": OnnxModel("ResNet-18", int8=True),
    "mobilenet": OnnxModel("MobileNetV2", int8=True),
    "minilm": OnnxModel("all-MiniLM-L6-v2", (1, 128), tokens=True, int8=True),
    "resnet50": OnnxModel("ResNet-50"),
    "efficientnet": OnnxModel("EfficientNet-B0"),
    "convnext": OnnxModel("ConvNeXt-atto"),
    "convnext_tiny": OnnxModel("ConvNeXt-T"),
    "vit": OnnxModel("ViT-S/16"),
    "vit_base": OnnxModel("ViT-B/16"),
    "distilbert": OnnxModel("DistilBERT", (1, 128), tokens=True, int8=True),
    "gpt2": OnnxModel("GPT-2, 4 layers", (1, 64), tokens=True),
    "llama": OnnxModel("Llama, 4 layers", (1, 64), tokens=True),
    "wav2vec": OnnxModel("wav2vec 2.0, 2 layers", (1, 32000)),
    "unet": OnnxModel("U-Net", (1, 3, 256, 256)),
    "volume": OnnxModel("3D network", (1, 1, 48, 48, 48)),
    "odd": OnnxModel("odd and grouped channels", (4, 3, 113, 97)),
    "recurrent": OnnxModel("LSTM and GRU", (1, 100, 80)),
}
#: The bounds are stated for these.
MAIN = ("resnet18", "mobilenet", "minilm")


def targets(name: str, device: str, seconds: int) -> dict[str, dict[str, Any]]:
    model = MODELS[name]
    kind = {"shape": list(model.shape), "dtype": "int64" if model.tokens else "float32"}
    inputs = [{"name": input_name, **kind} for input_name in samples(model)]
    onnx = {"rule": "onnx", "model": f"models.py:{name}", "weights": ":weights", "inputs": inputs}
    library = {"rule": "tvm_library", "model": ":onnx", "device": device}
    quantization = {"mode": "dynamic"} if model.tokens else {"calibration": ":samples"}
    found = {
        "checkpoint": {"rule": "checkpoint", "path": f"{name}.pt"},
        "weights": {"rule": "weights", "checkpoint": ":checkpoint"},
        "samples": {"rule": "dataset", "path": f"{name}.npz"},
        "onnx": onnx,
        "quantized": {"rule": "quantize", "model": ":onnx", "device": device, **quantization},
        "fp32": library,
        "int8": library | {"model": ":quantized"},
        "schedules": library | {"rule": "tvm_tune", "seconds": seconds},
        "tuned": library | {"schedules": ":schedules"},
    }
    if name == "minilm":
        found["checkpoint"] = {"rule": "checkpoint", **MINILM}
        found["weights"]["drop"] = ["pooler"]
        onnx["config"] = ":checkpoint"
    return found


def samples(model: OnnxModel) -> dict[str, np.ndarray]:
    generator, shape = np.random.default_rng(0), (8, *model.shape[1:])
    if model.tokens:
        return {"x": generator.integers(1000, 8000, shape), "mask": np.ones(shape, "int64")}
    return {"x": generator.standard_normal(shape, np.float32)}


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


class Workspace:
    def __init__(self, root: Path, device: str, seconds: int) -> None:
        self.root = Path(shutil.copytree(SOURCES, root, dirs_exist_ok=True))
        self._environment = {n: v for n, v in os.environ.items() if not n.startswith("MODELBUILD_")}
        tables = (f"{name} = {toml(targets(name, device, seconds))}\n" for name in MODELS)
        (root / "buildfile.toml").write_text('[workspace]\ncache = "cache"\n\n[target]\n' + "".join(tables))

    def train(self, name: str, seed: int) -> None:
        np.savez(self.root / f"{name}.npz", **samples(MODELS[name]))
        if name != "minilm":
            self._python("models.py", name, str(seed))

    def build(self, label: str) -> dict[str, Any]:
        return json.loads(self._python("-P", "-m", "modelbuild", "build", "--json", label))["targets"]

    def bench(self, name: str, target: str) -> dict[str, Any]:
        """The library's figures, with ONNX Runtime's latency as `peer_ms`."""
        flags = ["--json", "--no-pytorch", "--threads", "2", "--input", f"{name}.npz"]
        figures = json.loads(self._python("-P", "-m", "modelbuild", "bench", f"//{name}:{target}", *flags))
        runtimes = figures["runtimes"]
        return runtimes["modelbuild"] | {"peer_ms": runtimes["onnxruntime"]["latency_ms"]}

    def race(self, name: str, target: str, rival: str) -> float:
        """One library's time over another's, from single calls in turns. Two runs of `bench` differ more."""
        feed = {key: array[: MODELS[name].shape[0]] for key, array in samples(MODELS[name]).items()}
        libraries = [load(self.root / "out" / name / each, threads=2) for each in (target, rival)]

        def seconds(library: Any) -> float:
            started = time.perf_counter()
            library(**feed)
            return time.perf_counter() - started

        return median(seconds(libraries[0]) / seconds(libraries[1]) for _ in range(200))

    def _python(self, *arguments: str) -> str:
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=self.root, env=self._environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(arguments)} failed:\n{done.stderr}")
        return done.stdout


Figures = Mapping[tuple[str, str], Mapping[str, Any]]


def measure(workspace: Workspace, name: str, tune: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    workspace.train(name, 0)
    for target, source in [("fp32", "onnx"), ("int8", "quantized")][: 1 + MODELS[name].int8]:
        workspace.build(f"//{name}:{source}")
        started = time.perf_counter()
        built = workspace.build(label := f"//{name}:{target}")[label]["status"] == "built"
        seconds = {"seconds": time.perf_counter() - started} if built else {}
        yield target, workspace.bench(name, target) | seconds
    if tune:
        workspace.build(f"//{name}:tuned")
        yield "tuned", workspace.bench(name, "tuned") | {"race": workspace.race(name, "tuned", "fp32")}
    if tune and name == "resnet18":
        outputs = workspace.root / "out" / name
        shutil.copytree(outputs / "tuned", outputs / "before", dirs_exist_ok=True)
        workspace.train(name, 1)
        trials = workspace.build(f"//{name}:tuned")[f"//{name}:schedules"]["metrics"]["trials"]
        race = workspace.race(name, "tuned", "before")
        yield "retrained", workspace.bench(name, "tuned") | {"trials": trials, "race": race}


def bounds(figures: Figures) -> Iterator[tuple[str, float, float]]:
    """What, its figure and its bound. "Same" and "never slower" allow 3% for noise."""

    def ratio(name: str, target: str, against: str, figure: str) -> float:
        return figures[name, target][figure] / figures[name, against][figure]

    yield "fp32, geometric mean", geometric_mean(figures[name, "fp32"]["ratio"] for name in MAIN), 1.15
    yield (
        "fp32, worst",
        max(found["ratio"] for (_, target), found in figures.items() if target == "fp32"),
        1.5,
    )
    for name in ("resnet18", "minilm"):
        yield f"int8 {MODELS[name].title}", figures[name, "int8"]["ratio"], 1.3
        yield f"int8 {MODELS[name].title}, time over our fp32", ratio(name, "int8", "fp32", "latency_ms"), 1
    yield "int8 ResNet-18, size over fp32", ratio("resnet18", "int8", "fp32", "size_bytes"), 0.3
    if "seconds" in figures["resnet18", "fp32"]:
        yield "ResNet-18, seconds to compile and check", figures["resnet18", "fp32"]["seconds"], 60
    if ("resnet18", "tuned") in figures:
        yield "tuned, geometric mean", geometric_mean(figures[name, "tuned"]["ratio"] for name in MAIN), 1
        yield "tuned over untuned, worst", max(figures[name, "tuned"]["race"] for name in MAIN), 1.03
        yield "trials after retraining", figures["resnet18", "retrained"]["trials"], 0
        yield "retrained over tuned", figures["resnet18", "retrained"]["race"], 1.03


def report(rows: Sequence[tuple[str, float, float]]) -> int:
    """Prints each figure beside its bound, and gives the exit code."""
    print("\n| what | figure | bound |\n|---|---|---|")
    print("\n".join(f"| {what} | {figure:.2f} | {bound:.2f} |" for what, figure, bound in rows))
    return int(any(figure > bound for _, figure, bound in rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MAIN, metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--all", action="store_true", help="measure every model")
    parser.add_argument("--tune", type=int, metavar="SECONDS", help="also tune each model for this long")
    parser.add_argument("--device", default="host", help="one that this machine can run (default: host)")
    parser.add_argument("--folder", type=Path, help="keep the workspace and its cache here")
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")

    figures = {}
    print("| model | library | ms | ONNX Runtime ms | ratio | MB | build s |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(options.folder or Path(scratch), options.device, options.tune or 600)
        for name in MODELS if options.all else options.models:
            for target, found in measure(workspace, name, bool(options.tune)):
                figures[name, target] = found
                numbers = found["latency_ms"], found["peer_ms"], found["ratio"], found["size_bytes"] / 1e6
                cells = [
                    *(f"{n:.2f}" for n in numbers),
                    f"{found['seconds']:.0f}" if "seconds" in found else "",
                ]
                print(f"| {MODELS[name].title} | {target} | {' | '.join(cells)} |", flush=True)
    if any((name, "fp32") not in figures for name in MAIN):
        return 0
    missed = report(list(bounds(figures)))
    for name in MAIN if options.tune else ():
        print(f"| {MODELS[name].title}, tuned over untuned | {figures[name, 'tuned']['race']:.2f} | |")
    return missed


if __name__ == "__main__":
    sys.exit(main())
