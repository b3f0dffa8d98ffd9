"""The `quantize` rule: turns a float ONNX model into one of integers, and compares the two."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from modelbuild.api import BadAttribute, Dep, Input, Needs, Output, Planning, PythonRule, Step
from modelbuild_rules.quantize.steps import QuantizeArguments
from modelbuild_rules.shared.checks.attributes import ONNX_PRELOAD, ONNX_TOOLS, Check
from modelbuild_rules.shared.checks.views import CHECK_VIEWS
from modelbuild_rules.shared.devices.needs import code_probes
from modelbuild_rules.shared.devices.table import find_device


class Quantize(PythonRule):
    """Quantizes an ONNX model to int8, or its weights to 4 or 8 bits."""

    rule: ClassVar[str] = "quantize"
    provides: ClassVar[str] = "onnx"
    metric_views = CHECK_VIEWS

    model: Annotated[Dep, Needs("onnx")]
    """An `onnx` or `onnx_file` target in float32."""
    mode: Literal["static", "dynamic", "auto", "weights"] | None = None
    """By default `static` with `calibration`, else `dynamic`. `auto` searches until `check` holds."""
    bits: Literal[4, 8] | None = None
    """For `weights`: 4 by default. With `auto`, layers have 8 as far as `check.max_bytes` has room."""
    group: Literal[8, 16, 32, 64, 128, 256] | None = None
    """For `weights`: how many weights along a sum share a scale. The default is 32."""
    calibration: Annotated[Dep, Needs("dataset")] | None = None
    """Typical inputs, from which `static` takes the range of each activation."""
    method: Literal["minmax", "percentile", "mse"] | None = None
    """How a range follows from the calibration samples. The default is `mse`."""
    per_channel: bool | None = None
    """Whether each output channel of a weight has a scale of its own, as it has by default."""
    device: str | None = None
    """The device whose integer arithmetic to suit. Without it, the model suits every device."""
    exclude: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Layers that stay float: modules, weights, nodes, operators, or globs of those."""
    check: Check = Field(default_factory=Check)
    """What the result must satisfy when it is compared with `model`."""

    def steps(self, planning: Planning) -> list[Step]:
        in_groups = bool(self.bits or self.group or self.mode == "weights")
        mode = self.mode or ("weights" if in_groups else "static" if self.calibration else "dynamic")
        if in_groups:
            self._check_groups(mode)
        if mode == "static" and not self.calibration:
            raise BadAttribute(
                "mode",
                'static quantization needs samples: add calibration = "//pkg:dataset", or use "dynamic"',
            )
        inputs: dict[str, Input] = {"model": self.model}
        if self.calibration and mode != "dynamic":
            inputs["calibration"] = self.calibration
        elif self.method:
            raise BadAttribute("method", "`method` is for static quantization, with `calibration`")
        device = find_device(self.device, planning) if self.device is not None else None
        args = QuantizeArguments(
            mode=mode,
            method=self.method,
            per_channel=self.per_channel,
            exclude=self.exclude,
            device=device,
            bits=self.bits,
            group=self.group,
        )
        plain = Step(
            "quantize",
            "modelbuild_rules.quantize.quantizing:quantize",
            args=args.json(),
            inputs=inputs,
            # LLVM says which instructions a device has.
            tools=(*ONNX_TOOLS, "apache-tvm") if device else ONNX_TOOLS,
            code=(
                "modelbuild.runtime",
                "modelbuild_compiler.feedback",
                "modelbuild_compiler.frontend.grouped",
            ),
            machine=code_probes(device) if device else {},
            preload=ONNX_PRELOAD,
        )
        check = replace(
            plain,
            name="check",
            function="modelbuild_rules.quantize.quantizing:verify",
            inputs={**inputs, "quantized": Output("quantize")},
            publish=False,
        )
        # A search that read a clock would not be deterministic.
        steering = self.check.model_copy(update={"max_latency_ms": None})
        first = steering.attach(plain, self, planning, language=True) if mode == "auto" else plain
        return [first, self.check.attach(check, self, planning, language=mode in ("weights", "auto"))]

    def _check_groups(self, mode: str) -> None:
        if mode not in ("weights", "auto"):
            raise BadAttribute("mode", '`bits` and `group` are for mode = "weights" or "auto"')
        if mode == "auto" and self.bits == 8:
            raise BadAttribute(
                "bits", 'mode = "auto" chooses between 4 and 8 bits; for 8 alone, use "weights"'
            )
        for name in ("method", "per_channel"):
            if getattr(self, name) is not None:
                raise BadAttribute(name, f"`{name}` is for int8 models, not for weights in groups")
