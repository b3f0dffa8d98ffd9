"""The `check` table, and the step that carries it out."""

import re
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Annotated, Any

from pydantic import Field, PlainValidator, WithJsonSchema

from modelbuild.api import (
    Attributes,
    BadAttribute,
    Dep,
    Input,
    Needs,
    Planning,
    PythonName,
    PythonRule,
    Step,
)
from modelbuild_rules.shared.checks.steps import CheckArguments, Limits

#: For the steps that need ONNX Runtime and not torch, so that they share warm workers.
ONNX_PRELOAD = ("modelbuild_rules.shared.checks.judge",)
ONNX_TOOLS = ("numpy", "onnx", "onnxruntime", "protobuf")

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def _byte_count(value: object) -> int:
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d{1,15})?)\s*([a-z]*)\s*", str(value).lower())
    if not match or match[2] not in _UNITS or (count := int(Decimal(match[1]) * _UNITS[match[2]])) < 1:
        raise ValueError(
            f'expected a size such as 70000 or "70 KB" (B, KB, MB, GB, KiB, MiB or GiB), but found {value!r}'
        )
    return count


ByteCount = Annotated[int, PlainValidator(_byte_count), WithJsonSchema({"type": ["integer", "string"]})]
Bound = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Check(Attributes):
    """What an artifact must satisfy when it is compared with the stage before it."""

    data: Annotated[Dep, Needs("dataset")] | None = None
    """The samples to compare on. The default is seeded random ones."""
    atol: Bound | None = None
    """Every value must be within `atol + rtol * |reference|` of the reference."""
    rtol: Bound | None = None
    """See `atol`."""
    min_cosine: Annotated[float, Field(ge=-1, le=1)] | None = None
    """The least cosine similarity between each output and its reference."""
    max_accuracy_drop: Bound | None = None
    """How far accuracy, or the `metric`, may fall: 0.01 is one point."""
    metric: PythonName | None = None
    """`file.py:function` that scores outputs, in place of top-1 accuracy. Higher is better."""
    max_bytes: ByteCount | None = None
    """The largest size of the artifact, such as "70 KB"."""
    max_latency_ms: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The longest median time of one inference."""
    max_perplexity_rise: Bound | None = None
    """For a quantized generator: how far its perplexity may rise. 0.05 is 5%."""
    max_divergence: Bound | None = None
    """For a quantized generator: the mean Kullback-Leibler divergence from the float model, in nats."""
    min_top_agreement: Annotated[float, Field(ge=0, le=1)] | None = None
    """For a quantized generator: how often its likeliest token must be the float model's."""

    def attach(self, step: Step, rule: PythonRule, planning: Planning, *, language: bool = False) -> Step:
        """`step` with what `samples_for` and `judge` read: its limits, the data and the metric."""
        if self.max_accuracy_drop is not None and self.metric is None:
            if self.data is None:
                raise BadAttribute(
                    "check.max_accuracy_drop",
                    'accuracy needs labelled samples: add data = "//pkg:dataset" to check',
                )
            if self.max_accuracy_drop > 1:
                raise BadAttribute("check.max_accuracy_drop", "expected a fraction: 0.01 is one point")
        bounds: dict[str, Any] = {
            n: value for n, value in vars(self).items() if isinstance(value, int | float)
        }
        limits = Limits(**bounds, metric=self.metric.text if self.metric else None)
        if limits.of_language and not language:
            raise BadAttribute(
                f"check.{limits.of_language[0]}", 'this is for `quantize` with mode = "weights"'
            )
        data: Mapping[str, Input] = {"check.data": self.data} if self.data else {}
        step = replace(
            step,
            args={**step.args, **CheckArguments(check=limits).json()},
            inputs={**step.inputs, **data},
            links=(*step.links, *data),
            tools=sorted({*step.tools, *ONNX_TOOLS}),
            exclusive=step.exclusive or self.max_latency_ms is not None,
        )
        if self.metric:
            step = replace(step, user_code=rule.user_code(planning), env={**step.env, **rule.env})
        return step
