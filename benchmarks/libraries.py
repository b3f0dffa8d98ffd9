"""Libraries beside ONNX Runtime and OpenVINO: latency, size, compile time, and what tuning adds.

    pip install --no-deps openvino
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
    "minilm_long": OnnxModel("all-MiniLM-L6-v2, 512 tokens", (1, 512), tokens=True),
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
#: The bounds for int8 and for tuning are stated for the first, and the tightest for fp32 for the second.
MAIN = ("resnet18", "mobilenet", "minilm")
SIX = (*MAIN, "resnet50", "convnext_tiny", "distilbert")


def targets(name: str, device: str, seconds: int) -> dict[str, dict[str, Any]]:
    model = MODELS[name]
    kind = {"shape": list(model.shape), "dtype": "int64" if model.tokens else "float32"}
    inputs = [{"name": input_name, **kind} for input_name in samples(model)]
    function = name.removesuffix("_long")
    onnx = {"rule": "onnx", "model": f"models.py:{function}", "weights": ":weights", "inputs": inputs}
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
    if function == "minilm":
        found["checkpoint"] = {"rule": "checkpoint", **MINILM}
        found["weights"]["drop"] = ["pooler"]
        onnx["config"] = ":checkpoint"
    return found | {"half": onnx | {"precision": "fp16"}}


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
        if not name.startswith("minilm"):
            self._python("models.py", name, str(seed))

    def build(self, label: str) -> dict[str, Any]:
        return json.loads(self._python("-P", "-m", "modelbuild", "build", "--json", label))["targets"]

    def bench(self, name: str, target: str) -> dict[str, Any]:
        """The library's figures, the peers' latencies, and its `ratio` over the faster that can run it."""
        flags = ["--json", "--no-pytorch", "--profile", "--threads", "2", "--input", f"{name}.npz"]
        figures = json.loads(self._python("-P", "-m", "modelbuild", "bench", f"//{name}:{target}", *flags))
        own, *peers = (figures["runtimes"].get(each) for each in ("modelbuild", "onnxruntime", "openvino"))
        return own | {
            "peers_ms": [peer and peer["latency_ms"] for peer in peers],
            "ratio": own["ratio"] / min(peer["ratio"] for peer in peers if peer),
            "share_of_peak": figures["profile"]["share_of_peak"],
        }

    def race(self, name: str, target: str, rival: str) -> float:
        """One library's time over another's, from short turns. Two runs of `bench` differ more.

        It lasts through several moods of a shared host, and each library is as often loaded first.
        """
        feed = {key: array[: MODELS[name].shape[0]] for key, array in samples(MODELS[name]).items()}

        def seconds(library: Any) -> float:
            library(**feed)  # The other's threads still spin, and its data fills the caches.
            started = time.perf_counter()
            library(**feed)
            return time.perf_counter() - started

        ratios = []
        for order in [(target, rival), (rival, target)] * 10:
            libraries = {each: load(self.root / "out" / name / each, threads=2) for each in order}
            end = time.perf_counter() + 3
            while time.perf_counter() < end:
                ratios.append(seconds(libraries[target]) / seconds(libraries[rival]))
        return median(ratios)

    def _python(self, *arguments: str) -> str:
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=self.root, env=self._environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(arguments)} failed:\n{done.stderr}")
        return done.stdout


Figures = Mapping[tuple[str, str], Mapping[str, Any]]
Rows = Iterator[tuple[str, float, float]]


def measure(workspace: Workspace, name: str, tune: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    workspace.train(name, 0)
    for target, source in [("fp32", "onnx"), ("int8", "quantized")][: 1 + MODELS[name].int8]:
        model_bytes = workspace.build(label := f"//{name}:{source}")[label]["metrics"]["bytes"]
        started = time.perf_counter()
        built = workspace.build(label := f"//{name}:{target}")[label]["status"] == "built"
        seconds = {"seconds": time.perf_counter() - started} if built else {}
        found = workspace.bench(name, target)
        yield target, found | seconds | {"growth": found["size_bytes"] / model_bytes}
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


def bounds(figures: Figures) -> Rows:
    """What, its figure and its bound. "Same" and "never slower" allow 3% for noise."""

    def ratio(name: str, target: str, against: str, figure: str) -> float:
        return figures[name, target][figure] / figures[name, against][figure]

    def spread(what: str, names: Sequence[str], target: str, figure: str, mean: float, worst: float) -> Rows:
        if names and all((name, target) in figures for name in names):
            values = [figures[name, target][figure] for name in names]
            yield from (
                (f"{what}, geometric mean", geometric_mean(values), mean),
                (f"{what}, worst", max(values), worst),
            )

    yield from spread("fp32, the six", SIX, "fp32", "ratio", 0.7, 0.9)
    others = [name for name, target in figures if target == "fp32" and name not in SIX]
    yield from spread("fp32, the others", others, "fp32", "ratio", 0.75, 0.9)
    yield from spread("int8, the three", MAIN, "int8", "ratio", 0.8, 1)
    yield from spread("tuned over untuned", MAIN, "tuned", "race", 0.93, 1.03)
    yield "fp32 ResNet-18, size over its ONNX file", figures["resnet18", "fp32"]["growth"], 1.1
    for name in ("resnet18", "minilm"):
        yield f"int8 {MODELS[name].title}, time over our fp32", ratio(name, "int8", "fp32", "latency_ms"), 1
    yield "int8 ResNet-18, size over fp32", ratio("resnet18", "int8", "fp32", "size_bytes"), 0.3
    if "seconds" in figures["resnet18", "fp32"]:
        yield "ResNet-18, seconds to compile and check", figures["resnet18", "fp32"]["seconds"], 15
    if ("resnet18", "tuned") in figures:
        yield "trials after retraining", figures["resnet18", "retrained"]["trials"], 0
        yield "retrained over tuned", figures["resnet18", "retrained"]["race"], 1.03


def report(rows: Sequence[tuple[str, float, float]]) -> int:
    """Prints each figure beside its bound, and gives the exit code."""
    print("\n| what | figure | bound |\n|---|---|---|")
    print("\n".join(f"| {what} | {figure:.2f} | {bound:.2f} |" for what, figure, bound in rows))
    return int(any(figure > bound for _, figure, bound in rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=SIX, metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--all", action="store_true", help="measure every model")
    parser.add_argument("--tune", type=int, metavar="SECONDS", help="also tune each model for this long")
    parser.add_argument("--device", default="host", help="one that this machine can run (default: host)")
    parser.add_argument("--folder", type=Path, help="keep the workspace and its cache here")
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")

    figures = {}
    print("| model | library | ms | ONNX Runtime | OpenVINO | ratio | of peak | MB | over ONNX | build s |")
    print("|---" * 10 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(options.folder or Path(scratch), options.device, options.tune or 600)
        for name in MODELS if options.all else options.models:
            for target, found in measure(workspace, name, bool(options.tune)):
                figures[name, target] = found
                numbers = [found["latency_ms"], *found["peers_ms"], found["ratio"], found["share_of_peak"]]
                numbers += [found["size_bytes"] / 1e6, found.get("growth"), found.get("seconds")]
                cells = [f"{number:.2f}" if number else "" for number in numbers]
                print(f"| {MODELS[name].title} | {target} | {' | '.join(cells)} |", flush=True)
    if any((name, "fp32") not in figures for name in MAIN):
        return 0
    missed = report(list(bounds(figures)))
    for name in MAIN if options.tune else ():
        print(f"| {MODELS[name].title}, tuned over untuned | {figures[name, 'tuned']['race']:.2f} | |")
    return missed


if __name__ == "__main__":
    sys.exit(main())
