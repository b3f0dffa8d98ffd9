"""The `tvm_library` rule."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from modelbuild.api import Dep, Input, MetricColumn, Needs, Output, Planning, PythonRule, Source, Step
from modelbuild_rules.shared.checks.attributes import Check
from modelbuild_rules.shared.checks.steps import Limits
from modelbuild_rules.shared.checks.views import CHECK_VIEWS
from modelbuild_rules.shared.devices.needs import HOST_PROBES, code_probes, equipment, runner_probes
from modelbuild_rules.shared.devices.table import find_board, find_device
from modelbuild_rules.tvm_library.steps import CompileArguments, RunArguments

_step = partial(
    Step,
    tools=("apache-tvm", "apache-tvm-ffi", "numpy", "onnx", "safetensors", "ziglang"),
    code=("modelbuild_compiler", "modelbuild.runtime"),
    # Without the compiler, so that a rebuild after retraining never waits for it to load.
    preload=("modelbuild_rules.tvm_library.checking",),
    publish=False,
)


class TvmLibrary(PythonRule):
    """Compiles an ONNX model to a shared library for one device, and checks that very file."""

    rule: ClassVar[str] = "tvm_library"
    provides: ClassVar[str] = "library"
    fan_out: ClassVar[str | None] = "device"
    metric_views = (
        *CHECK_VIEWS,
        MetricColumn("one_core_ms", "on one core (ms)"),
        MetricColumn("reference_one_core_ms", "stage before (ms)"),
        MetricColumn("verified", "verified"),
    )

    model: Annotated[Dep, Needs("onnx")]
    """An `onnx`, `onnx_file` or `quantize` target."""
    device: str
    """A built-in device or a `[device.NAME]` table. A list makes one target for each."""
    dims: dict[str, Annotated[int, Field(ge=1)]] = Field(default_factory=dict)
    """The size of each dynamic dimension."""
    schedules: Annotated[Dep | Source, Needs("schedules", or_path=True)] | None = None
    """A `tvm_tune` target, or a file from `modelbuild schedules export`."""
    params: Literal["embedded", "separate"] | None = None
    """Whether the weights are in model.so or beside it. The default embeds them if they fit."""
    check: Check = Field(default_factory=Check)
    """What the library must satisfy when it is compared with ONNX Runtime."""

    def steps(self, planning: Planning) -> Sequence[Step]:
        device = find_device(self.device, planning)
        model: dict[str, Input] = {"model": self.model}
        schedules: dict[str, Input] = {"schedules": self.schedules} if self.schedules else {}
        source, parameters, steps = model, dict[str, Input](), []

        if self.params == "separate":
            function = "modelbuild_rules.tvm_library.splitting:split"
            steps.append(_step("split", function, inputs=model, links=["model"]))
            source = {"graph": Output("split", only=("graph.onnx",))}
            parameters = {"parameters": Output("split", only=("params.safetensors",))}
        steps.append(
            _step(
                "compile",
                "modelbuild_rules.tvm_library.compiling:compile_library",
                args=CompileArguments(device=device, dims=self.dims, params=self.params).json(),
                inputs=source | schedules,
                machine=code_probes(device),
                links=list(source),
                preload=("modelbuild_rules.tvm_library.compiling",),
                publish=True,
                doctor="modelbuild_rules.shared.toolchain.doctor:link",
            )
        )

        library = {"library": Output("compile"), **parameters}
        board = find_board(device, planning)
        on_device = partial(_step, resources=equipment(device, board))
        run = RunArguments(device=device, dims=self.dims, board=board)
        check = on_device(
            "check",
            "modelbuild_rules.tvm_library.checking:check",
            args=run.json(),
            inputs=model | library | schedules,
            machine=runner_probes(device, board),
            # ONNX Runtime refuses external data that is a link, so the model is a copy.
            links=list(library),
            forward=list(parameters),
            doctor="modelbuild_rules.tvm_library.doctor:check",
        )
        steps.append(self.check.model_copy(update={"max_latency_ms": None}).attach(check, self, planning))

        if self.check.max_latency_ms is not None:
            here = {} if board else HOST_PROBES
            timing = on_device(
                "latency",
                "modelbuild_rules.tvm_library.checking:time_library",
                args=replace(run, check=Limits(max_latency_ms=self.check.max_latency_ms)).json(),
                inputs={**library, "golden": Output("check")},
                machine=here | runner_probes(device, board),
                links=list(library),
                exclusive=True,
                doctor="modelbuild_rules.tvm_library.doctor:latency",
            )
            steps.append(timing)
        return steps
