"""Libraries with ranged dimensions: beside other runtimes at many sizes, and beside a library of one size.

    pip install --no-deps openvino
    python benchmarks/ranges.py [MODEL...] [--folder DIR]

Everything runs on two threads. Exits with 1 if a bound is missed.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime
import openvino
from libraries import MODELS, Workspace, report, targets, toml

from modelbuild.runtime import load
from modelbuild_compiler.dims import Dims
from modelbuild_rules.shared.libraries.dims import Range

Feed = dict[str, np.ndarray]
Runtime = Callable[[Feed], object]
Row = tuple[str, float, float]

#: Each model's input, and its ranges.
RANGED: dict[str, tuple[list[int | str], dict[str, dict[str, int]]]] = {
    "minilm": ([1, "sequence"], {"sequence": {"max": 512, "typical": 24}}),
    "resnet18": (
        ["batch", 3, "height", "width"],
        {"batch": {"max": 16, "typical": 1}}
        | {side: {"min": 160, "max": 512, "typical": 224} for side in ("height", "width")},
    ),
    "wav2vec": ([1, "samples"], {"samples": {"min": 16_000, "max": 160_000, "typical": 64_000}}),
}
_RANDOM = np.random.default_rng(0)


def declare(workspace: Workspace) -> None:
    tables = []
    for name, (shape, dims) in RANGED.items():
        own, typical = targets(name, "host", 1), {dim: sizes["typical"] for dim, sizes in dims.items()}
        own["onnx"]["dims"] = typical
        for each in own["onnx"]["inputs"]:
            each["shape"] = shape
        for kind in ("fp32", "int8"):
            own[f"{kind}-fixed"] = own[kind] | {"dims": typical}
            own[kind] = own[kind] | {"dims": dims}
        tables.append(f"{name} = {toml(own)}\n")
    (workspace.root / "buildfile.toml").write_text(
        '[workspace]\ncache = "cache"\n[target]\n' + "".join(tables)
    )


def feed(name: str, *sizes: int) -> Feed:
    given = iter(sizes)
    shape = [next(given) if isinstance(axis, str) else axis for axis in RANGED[name][0]]
    if MODELS[name].tokens:
        return {"x": _RANDOM.integers(1000, 8000, shape), "mask": np.ones(shape, "int64")}
    return {"x": _RANDOM.standard_normal(shape, np.float32)}


def library(folder: Path) -> Runtime:
    model = load(folder, threads=2)
    return lambda inputs: model(**inputs)


def on_onnx_runtime(model: Path) -> Runtime:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(model, options)
    return lambda inputs: session.run(None, inputs)


def on_openvino(model: Path) -> Runtime:
    settings = {"INFERENCE_NUM_THREADS": 2, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    return openvino.Core().compile_model(model, "CPU", settings).create_infer_request().infer


def ratios(runtimes: Sequence[Runtime], feeds: Sequence[Feed], rounds: int) -> list[float]:
    """The first's time for all feeds over each other's. They take turns, with a pause for spinning to end."""

    def seconds(run: Runtime) -> float:
        time.sleep(0.2)
        started = time.perf_counter()
        for each in feeds:
            run(each)
        return time.perf_counter() - started

    times = [[seconds(run) for run in runtimes] for _ in range(1 + rounds)][1:]
    return [median(turn[0] / turn[other] for turn in times) for other in range(1, len(runtimes))]


def compile_seconds(model: Path, dims: Dims) -> float:
    """In a fresh process, without its imports and without the check."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_compile, model, dims).result()


def _compile(model: Path, dims: Dims) -> float:
    from modelbuild_rules.shared.devices import probes, table
    from modelbuild_rules.tvm_library.compiling import Recipe, resolve_device, split_model

    device, started = resolve_device(table.BUILT_IN["host"], {"cpu": probes.host()}), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        parts = split_model(model)
        Recipe(device, dims).build(parts.graph, parts.values, Path(folder))
    return time.perf_counter() - started


def against_fixed(workspace: Workspace, name: str, kind: str, model: Path) -> Iterator[Row]:
    built = {t: workspace.build(f"//{name}:{t}")[f"//{name}:{t}"] for t in (kind, f"{kind}-fixed")}
    (ranged, fixed), title = built.values(), f"{MODELS[name].title}, {kind}, over a fixed library"
    typical = feed(name, *(sizes["typical"] for sizes in RANGED[name][1].values()))
    libraries = [library(workspace.root / "out" / name / target) for target in built]
    yield f"{title}: time", ratios(libraries, [typical] * 10, 15)[0], 1.1
    yield f"{title}: size", ranged["metrics"]["bytes"] / fixed["metrics"]["bytes"], 1.05
    sizes = {dim: Range(**given).resolved() for dim, given in RANGED[name][1].items()}
    one = {dim: each.typical for dim, each in sizes.items()}
    turns = [[compile_seconds(model, dims) for dims in (sizes, one)] for _ in range(3)]
    yield f"{title}: compile time", median(a / b for a, b in turns), 2


def measure(workspace: Workspace, name: str) -> Iterator[Row]:
    workspace.train(name, 0)
    outputs, title = workspace.root / "out" / name, MODELS[name].title
    for kind, source in [("fp32", "onnx"), ("int8", "quantized")][: 1 + MODELS[name].tokens]:
        workspace.build(f"//{name}:{source}")
        model = outputs / source / "model.onnx"
        yield from against_fixed(workspace, name, kind, model)
        runtimes = [library(outputs / kind), on_onnx_runtime(model)]
        if name == "minilm":
            lengths = np.rint(_RANDOM.lognormal(np.log(18), 0.65, 100)).clip(5, 100).astype(int)
            found = ratios([*runtimes, on_openvino(model)], [feed(name, n) for n in lengths], 7)
            for peer, ratio in zip(("ONNX Runtime", "OpenVINO"), found, strict=True):
                yield f"{title}, {kind}, sentences of median {median(lengths):.0f}, over {peer}", ratio, 0.9
            continue
        images = [
            (1, 160, 160),
            (1, 224, 224),
            (1, 333, 500),
            (1, 512, 512),
            (4, 224, 224),
            (16, 160, 160),
            (16, 512, 512),
        ]
        for sizes in images if name == "resnet18" else [(16_000 * n,) for n in (1, 3, 10)]:
            yield (
                f"{title} at {sizes}, over ONNX Runtime",
                ratios(runtimes, [feed(name, *sizes)] * 2, 5)[0],
                1,
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(RANGED), metavar="MODEL", help=", ".join(RANGED))
    parser.add_argument("--folder", type=Path, help="keep the workspace and its cache here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        declare(workspace := Workspace(options.folder or Path(scratch), "host", 1))
        return report([row for name in options.models for row in measure(workspace, name)])


if __name__ == "__main__":
    sys.exit(main())
