"""Time a library or an ONNX model beside other runtimes, or layer by layer."""

import argparse
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelbuild.api import Dep, Input, Session, Source, Step, UsageError, UserCode
from modelbuild_rules.cli.bench.layers import profile_bars, profile_table
from modelbuild_rules.cli.bench.steps import (
    BenchArguments,
    BenchOptions,
    BenchResults,
    Profile,
    ProfileResults,
)
from modelbuild_rules.cli.data import dataset_label
from modelbuild_rules.shared.contracts import from_json, to_json

_TITLES = {
    "modelbuild": "this library",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "pytorch": "PyTorch (fp32)",
}
_MODELS = ("onnx", "onnx_file", "quantize")
#: Smaller differences come and go between runs.
_TIE = 0.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("label", help="a tvm_library, onnx, onnx_file or quantize target")
    parser.add_argument("--threads", type=int, metavar="N", help="for every runtime (default: the cores)")
    parser.add_argument("--seconds", type=float, default=5, metavar="S", help="how long to time (default: 5)")
    parser.add_argument(
        "--dim", action="append", default=[], metavar="NAME=SIZE", help="the size of a dynamic dimension"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--input", type=Path, metavar="X.npz", help="samples to use in place of seeded ones")
    source.add_argument("--data", metavar="LABEL", help="a dataset target, whose samples are timed in turn")
    parser.add_argument("--no-pytorch", action="store_true", help="leave PyTorch out")
    parser.add_argument(
        "--no-openvino", action="store_true", help="leave OpenVINO out, where it is installed"
    )
    parser.add_argument("--profile", action="store_true", help="also time each layer of a library")
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def run(args: argparse.Namespace, session: Session) -> int:
    if args.threads is not None and not 1 <= args.threads <= 1024:
        raise UsageError(f"--threads is a number from 1 to 1024, not {args.threads}")
    if not 0 < args.seconds <= 3600:
        raise UsageError(f"--seconds is more than 0 and at most 3600, not {args.seconds:g}")
    if args.input and not args.input.is_file():
        raise UsageError(f"--input: there is no file {args.input}")
    target = session.describe(args.label)
    if args.profile and target.rule != "tvm_library":
        raise UsageError(f"--profile: {target.label} is a {target.rule} target. Name a tvm_library.")
    step = _step(target, args, session)
    results = from_json(BenchResults, session.perform(step))
    document, text = {"label": target.label, **to_json(results)}, table(target.label, results)
    if args.profile:
        profile = _profile(target, step, results.threads, session)
        document["profile"], text = to_json(profile), f"{profile_table(profile)}\n\n{text}"
    print(json.dumps(document, indent=2) if args.json else text)
    return 0


def _profile(library: Any, bench: Step, threads: int, session: Session) -> Profile:
    """On the inputs that `bench` timed. The report shows it until the library changes."""
    compiling = next(plan for plan in library.steps if plan["name"] == "compile")
    inputs: dict[str, Input] = {n: bench.inputs[n] for n in ("model", "library", "data") if n in bench.inputs}
    links = list(inputs)
    if source := compiling["inputs"].get("schedules"):
        inputs["schedules"] = Source(source[1]) if source[0] == "source" else Dep(source[1])
    options = replace(BenchArguments.parse(bench.args).bench, threads=threads)
    step = Step(
        "profile",
        "modelbuild_rules.cli.bench.profiling:profile",
        {**compiling["args"], **BenchArguments(bench=options).json()},
        inputs,
        links=links,
        exclusive=True,
    )
    profile = from_json(ProfileResults, session.perform(step)).profile
    session.attach(library.label, {"profile": profile_bars(profile)})
    return profile


def _step(target: Any, args: argparse.Namespace, session: Session) -> Step:
    if target.rule not in ("tvm_library", *_MODELS):
        raise UsageError(f"{target.label} is a {target.rule} target. Name a library or an ONNX model.")
    is_library = target.rule == "tvm_library"
    model = _model_of(target, session) if is_library else target
    inputs = {"model": Dep(model.label), **({"library": Dep(target.label)} if is_library else {})}
    if args.data:
        inputs["data"] = Dep(dataset_label(args.data, session))
    compiling: dict[str, Any] = next((plan["args"] for plan in target.steps if plan["name"] == "compile"), {})
    options = BenchOptions(
        threads=args.threads,
        seconds=args.seconds,
        input=args.input and str(args.input.absolute()),
        dims=(compiling if is_library else target.attributes).get("dims", {}),
        state=list(compiling.get("state", ())),
        sizes=dict(map(_size, args.dim)),
        openvino=not args.no_openvino,
    )
    function = "modelbuild_rules.cli.bench.runtimes:compare"
    step = Step(
        "bench",
        function,
        BenchArguments(bench=options).json(),
        inputs,
        links=list(inputs),
        preload=["numpy"],
        exclusive=True,
    )

    while model.rule == "quantize":
        model = _model_of(model, session)
    if args.no_pytorch or model.rule != "onnx" or model.attributes.get("task"):
        return step
    # PyTorch's model is constructed just as its export constructs it.
    export = next(plan for plan in model.steps if plan["name"] == "export")
    sources = {
        name: Dep(model.label, step=source[1]) if source[0] == "output" else Dep(source[1])
        for name, source in export["inputs"].items()
    }
    return replace(
        step,
        args={**export["args"], **step.args},
        inputs=inputs | sources,
        links=[*inputs, *sources],
        env=export.get("env", {}),
        user_code=UserCode(export["user_code"]["folder"]),
    )


def _size(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"\s*(.+?)\s*=\s*([0-9]{1,9})\s*", text)):
        raise UsageError(f"--dim takes NAME=SIZE, such as sequence=24, not '{text}'")
    return match[1], int(match[2])


def _model_of(target: Any, session: Session) -> Any:
    sources = (plan.get("inputs", {}).get("model") for plan in target.steps)
    return session.describe(next(source[1] for source in sources if source and source[0] == "dep"))


def table(label: str, results: BenchResults) -> str:
    """The figures for people, with a verdict."""
    shapes = ", ".join(f"{name} {shape}" for name, shape in results.inputs.items())
    if results.inferences:
        shapes = f"the mean of {results.inferences:,} inferences, whose median is {shapes}"
    threads = f"{results.threads} thread{'s' * (results.threads > 1)}"
    rows = [("", "median ms", "90% ms", "ratio", "size MB", "peak MB")]
    for name, found in results.runtimes.items():
        times = (f"{ms:,.{3 if ms < 10 else 1}f}" for ms in (found.latency_ms, found.p90_ms))
        sizes = f"{found.size_bytes / 1e6:,.2f}", f"{found.peak_memory_bytes / 1e6:,.0f}"
        rows.append((_TITLES[name], *times, f"{found.ratio:.2f}", *sizes))  # type: ignore[arg-type]
    lines = [f"{label}: {shapes}; {threads}", ""]
    lines += [f"{title:<15}" + "".join(f"{cell:>11}" for cell in cells) for title, *cells in rows]
    if ours := results.runtimes.get("modelbuild"):
        peers = [name for name in ("onnxruntime", "openvino") if name in results.runtimes]
        fastest = min(peers, key=lambda name: results.runtimes[name].ratio)
        lines += ["", _verdict(ours.ratio / results.runtimes[fastest].ratio, _TITLES[fastest])]
    return "\n".join(lines)


def _verdict(ratio: float, peer: str) -> str:
    if ratio > 1 + _TIE:
        return f"{peer} wins: this library takes {ratio:.2f} times as long."
    if ratio < 1 - _TIE:
        return f"This library wins: it takes {ratio:.2f} of {peer}'s time."
    return f"This library and {peer} are within {_TIE:.0%} of each other."
