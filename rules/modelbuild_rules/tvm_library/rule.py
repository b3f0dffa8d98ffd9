"""The `tvm_library` rule."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from modelbuild.api import (
    BadAttribute,
    Dep,
    Input,
    MetricBars,
    MetricColumn,
    Needs,
    Output,
    Planning,
    PythonRule,
    Source,
    Step,
)
from modelbuild.runtime.api import Device
from modelbuild_compiler.emit.files import DEFAULT_SYMBOL
from modelbuild_compiler.errors import SOURCE_FORM, USE_A_CUBIN
from modelbuild_compiler.gpu import nvrtc
from modelbuild_rules.shared.checks.attributes import Check
from modelbuild_rules.shared.checks.steps import Limits
from modelbuild_rules.shared.checks.views import CHECK_VIEWS
from modelbuild_rules.shared.devices.needs import HOST_PROBES, code_probes, equipment, runner_probes
from modelbuild_rules.shared.devices.table import find_board, find_device
from modelbuild_rules.shared.libraries.dims import Dim, resolved_dims
from modelbuild_rules.tvm_library.steps import CompileArguments, GpuCode, RunArguments

#: With these prefixes, `_open` or `_error` would replace a function of libc or of the library's own C.
_TAKEN_SYMBOLS = re.compile(r"mb(_.*)?|sem|shm|mq|iconv|fts|fts64|argp|pidfd|fanotify|posix_trace", re.I)

_TOOLS = ("apache-tvm", "apache-tvm-ffi", "numpy", "onnx", "safetensors", "ziglang")
_step = partial(
    Step,
    tools=_TOOLS,
    code=("modelbuild_compiler", "modelbuild.runtime"),
    # Without the compiler, so that a rebuild after retraining never waits for it to load.
    preload=("modelbuild_rules.tvm_library.checking",),
    publish=False,
)


class TvmLibrary(PythonRule):
    """Compiles an ONNX model to a library for one device, and checks that very file."""

    rule: ClassVar[str] = "tvm_library"
    provides: ClassVar[str] = "library"
    fan_out: ClassVar[str | None] = "device"
    metric_views = (
        *CHECK_VIEWS,
        MetricColumn("one_core_ms", "on one core (ms)"),
        MetricColumn("reference_one_core_ms", "stage before (ms)"),
        MetricColumn("verified", "verified"),
        MetricBars(
            "profile",
            "Profile of",
            "Each layer's time in the last bench --profile. Blue is its time at this machine's peak.",
        ),
    )

    model: Annotated[Dep, Needs("onnx")]
    """An `onnx`, `onnx_file` or `quantize` target."""
    device: str
    """A built-in device or a `[device.NAME]` table. A list makes one target for each."""
    dims: dict[str, Dim] = Field(default_factory=dict)
    """The size of each dynamic dimension, or a table with its range."""
    state: dict[str, str] = Field(default_factory=dict)
    """For each input that the library feeds itself, the output that feeds it in the next call."""
    schedules: Annotated[Dep | Source, Needs("schedules", or_path=True)] | None = None
    """A `tvm_tune` target, or a file from `modelbuild schedules export`."""
    params: Literal["embedded", "separate"] | None = None
    """Whether the weights are in the library or beside it. The default embeds them if they fit."""
    symbol: str = DEFAULT_SYMBOL
    """The prefix of the library's C names, and the name of its header."""
    link: Literal["shared", "static"] = "shared"
    """A static library is libmodel.a, for linking into a program."""
    gpu_code: GpuCode | None = None
    """How a CUDA library holds its kernels. The default is a cubin wherever that is possible."""
    check: Check = Field(default_factory=Check)
    """What the library must satisfy when it is compared with ONNX Runtime."""

    @field_validator("symbol")
    @classmethod
    def _c_name(cls, symbol: str) -> str:
        if not re.fullmatch(r"[A-Za-z]\w{0,63}", symbol, re.ASCII):
            raise ValueError(
                f"expected a letter, then at most 63 letters, digits or '_', but found '{symbol}'"
            )
        if _TAKEN_SYMBOLS.fullmatch(symbol):
            raise ValueError(f"'{symbol}' would clash with names that the library itself needs")
        return symbol

    def steps(self, planning: Planning) -> Sequence[Step]:
        device = find_device(self.device, planning)
        board = find_board(device, planning)
        gpu_code = self._gpu_code(device, board)
        compiler = partial(_step, tools=(*_TOOLS, *[nvrtc.PACKAGE] * (gpu_code == "cubin")))
        if self.link == "static" and (board or device.architecture == "wasm32"):
            reason = "is checked on a board, which loads" if board else "takes"
            raise BadAttribute("link", f"'{device.name}' {reason} only shared libraries")
        model: dict[str, Input] = {"model": self.model}
        schedules: dict[str, Input] = {"schedules": self.schedules} if self.schedules else {}
        source, parameters, steps = model, dict[str, Input](), []

        if self.params == "separate":
            function = "modelbuild_rules.tvm_library.splitting:split"
            steps.append(_step("split", function, inputs=model, links=["model"]))
            source = {"graph": Output("split", only=("graph.onnx",))}
            parameters = {"parameters": Output("split", only=("params.safetensors",))}
        steps.append(
            compiler(
                "compile",
                "modelbuild_rules.tvm_library.compiling:compile_library",
                args=CompileArguments(
                    device=device,
                    dims=resolved_dims(self.dims),
                    params=self.params,
                    symbol=self.symbol,
                    link=self.link,
                    gpu_code=gpu_code,
                    state=self.state or None,
                ).json(),
                inputs=source | schedules,
                machine=code_probes(device),
                links=list(source),
                preload=("modelbuild_rules.tvm_library.compiling",),
                publish=True,
                doctor="modelbuild_rules.shared.toolchain.doctor:link",
            )
        )

        library = {"library": Output("compile"), **parameters}
        on_device = partial(_step, resources=equipment(device, board))
        run = RunArguments(
            device=device,
            dims=resolved_dims(self.dims),
            board=board,
            state=self.state or None,
            gpu_code=gpu_code,
        )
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

    def _gpu_code(self, device: Device, board: str | None) -> GpuCode | None:
        """Boards and tuning records go through TVM's virtual machine, which runs only the source form."""
        if not device.cuda:
            return None
        needs_tvm = "the device's `rpc`" if board else "`schedules`" if self.schedules else None
        if self.gpu_code == "cubin" and needs_tvm:
            raise BadAttribute("gpu_code", f"{needs_tvm} can be used only with the source form")
        if self.gpu_code == "cubin" and not nvrtc.is_installed():
            raise BadAttribute("gpu_code", f"a cubin needs {nvrtc.PACKAGE}. Install the extra `cuda`.")
        if self.gpu_code != "source" and not needs_tvm and nvrtc.is_installed():
            return "cubin"
        if self.symbol != DEFAULT_SYMBOL or self.link == "static":
            attribute = "link" if self.link == "static" else "symbol"
            raise BadAttribute(attribute, f"{SOURCE_FORM} has no C interface. {USE_A_CUBIN}")
        return "source"
