"""What the steps of `tvm_tune` take and report. The rule plans the survey, and that plans the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from modelbuild.api import Input, Step
from modelbuild.runtime.api import Device
from modelbuild_compiler.dims import Dims
from modelbuild_rules.shared.contracts import Arguments, Count, Measured, Results
from modelbuild_rules.shared.devices.needs import code_probes, equipment


@dataclass(frozen=True, kw_only=True)
class MeasuringArguments(Arguments):
    device: Device
    dims: Dims
    #: The address of the device's board.
    rpc: str | None = None


@dataclass(frozen=True, kw_only=True)
class SurveyArguments(MeasuringArguments):
    #: The whole model's budget. 0 sets no limit.
    trials: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class SearchArguments(MeasuringArguments):
    #: The model's budget, of which its kernels have then had their shares.
    settled_trials: int
    settled_seconds: float


@dataclass(frozen=True, kw_only=True)
class CollectArguments(MeasuringArguments):
    #: The names of the steps that search.
    searches: list[str]
    #: The ids of the kernels whose records no longer apply.
    obsolete: list[str]


@dataclass(frozen=True, kw_only=True)
class SearchResults(Results):
    trials: Count
    kernels_reused: Count


@dataclass(frozen=True, kw_only=True)
class SurveyResults(SearchResults):
    kernels: int


@dataclass(frozen=True, kw_only=True)
class CollectResults(Results):
    #: For each kernel, [trial, the best time so far]; trial 0 is the rule's.
    tuning_curves: Measured[dict[str, list[tuple[int, float]]]]
    tuned_over_untuned: Measured[float] | None
    kernels_improved: Measured[int]


def measuring_step(
    name: str, function: str, args: MeasuringArguments, inputs: Mapping[str, Input], **options: Any
) -> Step:
    return Step(
        name,
        f"modelbuild_rules.tvm_tune.actions:{function}",
        args=args.json(),
        inputs=inputs,
        tools=("apache-tvm", "apache-tvm-ffi", "numpy", "onnx", "ziglang"),
        code=("modelbuild_compiler", "modelbuild.runtime"),
        machine=code_probes(args.device),
        preload=("modelbuild_rules.tvm_tune.actions",),
        resources=equipment(args.device, args.rpc),
        # A board's timings do not depend on what this machine does meanwhile.
        **{"exclusive": not args.rpc, "measured": True, "publish": False, **options},
    )
