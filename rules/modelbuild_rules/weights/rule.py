"""The attributes and the step of `weights`."""

from typing import Annotated, Literal

from pydantic import Field

from modelbuild.api import Attributes, Dep, Needs, Planning, Rule, Step
from modelbuild_rules.weights.steps import WeightsArguments

_LONG_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class AdapterConfig(Attributes):
    lora_alpha: Annotated[float, Field(allow_inf_nan=False)] | None = None
    use_rslora: bool | None = None
    fan_in_fan_out: bool | None = None
    alpha_pattern: dict[str, float] | None = None


class Weights(Rule):
    """A checkpoint's model weights as `weights.safetensors`, the same bytes whatever the container."""

    rule = "weights"
    provides = "weights"

    checkpoint: Annotated[Dep, Needs("checkpoint")]
    """The checkpoint to read."""
    adapter: Annotated[Dep, Needs("checkpoint")] | None = None
    """A LoRA adapter as PEFT saves it, which is merged in."""
    adapter_config: AdapterConfig | None = None
    """Settings in place of those of `adapter_config.json`. Alone, it merges the adapter in `checkpoint`."""
    parts: dict[Annotated[str, Field(min_length=1)], Annotated[Dep, Needs("checkpoint")]] = Field(
        default_factory=dict
    )
    """Further checkpoints, each by the name of the module that its tensors belong to."""
    select: Annotated[str, Field(min_length=1)] | None = None
    """Which set of tensors to take, by its dotted path, when the checkpoint holds several."""
    drop: list[str] = Field(default_factory=list)
    """Tensors to leave out: names, the modules that hold them, or globs."""
    rename: dict[str, str] = Field(default_factory=dict)
    """New names for tensors or for the modules that hold them, applied after `drop`."""
    dtype: Literal["float32", "float16", "bfloat16", "fp32", "fp16", "bf16"] | None = None
    """The type to convert floating-point tensors to. By default each keeps its own."""
    allow_infinite: list[str] = Field(default_factory=list)
    """Tensors that hold infinities on purpose, such as attention masks. Matched like `drop`."""

    def steps(self, planning: Planning) -> list[Step]:
        args = WeightsArguments(
            select=self.select,
            parts=sorted(self.parts) or None,
            drop=self.drop,
            rename=self.rename,
            dtype=self.dtype and _LONG_NAMES.get(self.dtype, self.dtype),
            allow_infinite=self.allow_infinite,
            adapter_config=self.adapter_config.model_dump(exclude_none=True) if self.adapter_config else None,
        )
        inputs = {"checkpoint": self.checkpoint, **({"adapter": self.adapter} if self.adapter else {})}
        inputs |= {f"parts.{n}": self.parts[module] for n, module in enumerate(sorted(self.parts))}
        return [
            Step(
                "normalize",
                "modelbuild_rules.weights.normalize:run",
                args=args.json(),
                inputs=inputs,
                links=list(inputs),
                tools=["ml-dtypes", "numpy", "safetensors"],
            )
        ]
