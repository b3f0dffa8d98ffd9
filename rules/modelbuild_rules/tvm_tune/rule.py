"""The `tvm_tune` rule."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from modelbuild.api import Dep, MetricCurves, Needs, Output, Planning, Rule, Step
from modelbuild_rules.shared.devices.table import find_board, find_device
from modelbuild_rules.shared.libraries.dims import Dim, resolved_dims
from modelbuild_rules.tvm_tune.steps import SurveyArguments, measuring_step

DEFAULT_TRIALS = 256


class TvmTune(Rule):
    """Searches for schedules that beat the compiler's rule, by measuring them on the device."""

    rule: ClassVar[str] = "tvm_tune"
    provides: ClassVar[str] = "schedules"
    fan_out: ClassVar[str | None] = "device"
    metric_views = (
        MetricCurves(
            "tuning_curves",
            "Tuning of",
            "trials",
            "Each kernel's best time so far, as a share of its untuned time.",
        ),
    )

    model: Annotated[Dep, Needs("onnx")]
    """An `onnx`, `onnx_file` or `quantize` target."""
    device: str
    """This machine, or a `[device.NAME]` table with the `rpc` address of a board."""
    dims: dict[str, Dim] = Field(default_factory=dict)
    """The size or the range of each dynamic dimension, as in the library."""
    trials: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """How many schedules to measure for the whole model, with those of earlier runs. The default is 256."""
    seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """How long to search for the whole model, with earlier runs. With `trials`, the first reached ends it."""

    def steps(self, planning: Planning) -> Sequence[Step]:
        device = find_device(self.device, planning)
        args = SurveyArguments(
            device=device,
            rpc=find_board(device, planning),
            dims=resolved_dims(self.dims),
            trials=self.trials or (0 if self.seconds else DEFAULT_TRIALS),
            seconds=self.seconds or 0,
        )
        return [
            # Tuning reads only the graph, so new weights stop here.
            Step(
                "graph",
                "modelbuild_rules.tvm_tune.graph:extract",
                inputs={"model": self.model},
                tools=("numpy", "onnx"),
                code=("modelbuild_compiler",),
                links=["model"],
                preload=("modelbuild_rules.tvm_tune.graph",),
                publish=False,
            ),
            measuring_step(
                "survey",
                "survey",
                args,
                {"graph": Output("graph")},
                expands=[f"modelbuild_rules.tvm_tune.actions:{name}" for name in ("search", "collect")],
                doctor="modelbuild_rules.tvm_tune.doctor:survey",
            ),
        ]
