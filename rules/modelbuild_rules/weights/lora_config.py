"""The settings of a LoRA adapter that decide how it is merged, under PEFT's names."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from modelbuild.api import ActionError
from modelbuild_rules.shared.checkpoints.adapters import ADAPTER_CONFIG

_BY_PEFT = "Merge it with PEFT's merge_and_unload(), save the model, and name that as `checkpoint`."
_NO_WEIGHTS = "No set of weights for the base model computes what it does."
#: Settings with which an adapter is more than a scaled product that is added to each weight.
_REFUSED = {
    "alora_invocation_tokens": f"acts only after certain tokens. {_NO_WEIGHTS}",
    "arrow_config": f"routes each token among several adapters. {_NO_WEIGHTS}",
    "kasa_config": f"truncates the base weights. {_BY_PEFT}",
    "layer_replication": f"adds layers to the model. {_BY_PEFT}",
    "target_parameters": f"adapts parameters that belong to no layer. {_BY_PEFT}",
    "use_bdlora": f"has block-diagonal factors. {_BY_PEFT}",
    "use_qalora": f"pools its inputs. {_BY_PEFT}",
}
#: The values of `init_lora_weights` that leave the base weights as they were.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class LoraConfig:
    lora_alpha: float
    use_rslora: bool = False
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False
    task_type: str | None = None
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    trainable_token_indices: list[int] | Mapping[str, list[int]] = field(default_factory=list)

    def scale(self, module: str, rank: int) -> float:
        alphas = (a for pattern, a in self.alpha_pattern.items() if re.match(rf"(.*\.)?({pattern})$", module))
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def trained_tokens(self, module: str) -> list[int]:
        if isinstance(self.trainable_token_indices, list):
            return self.trainable_token_indices
        return next((rows for end, rows in self.trainable_token_indices.items() if module.endswith(end)), [])


def read_config(folder: Path | None, given: Mapping[str, Any]) -> LoraConfig:
    """The file in `folder`, if there is one, under what the build file gives."""
    table = {**_table(folder / ADAPTER_CONFIG), **given} if folder else dict(given)
    if (kind := table.get("peft_type", "LORA")) != "LORA":
        raise ActionError(f"the adapter is of type {kind}, and only LoRA is merged here. {_BY_PEFT}")
    for setting, why in _REFUSED.items():
        if table.get(setting):
            raise ActionError(f"the adapter sets `{setting}`, so it {why}")
    if (start := table.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise ActionError(
            f"the adapter was started by '{start}', which changes the base weights too. {_BY_PEFT}"
        )
    if table.get("lora_alpha") is None:
        raise ActionError(
            f"the adapter's scale is unknown. Name the folder that holds its {ADAPTER_CONFIG} as the "
            "checkpoint's `path`, or give what it was trained with, as in "
            "adapter_config = { lora_alpha = 16 }."
        )
    config = LoraConfig(
        **{f.name: table[f.name] for f in fields(LoraConfig) if table.get(f.name) is not None}
    )
    try:
        for alpha in (config.lora_alpha, *config.alpha_pattern.values()):
            math.isfinite(alpha)
        config.scale("", 1), config.trained_tokens("")
    except (TypeError, AttributeError, re.error) as error:
        raise ActionError(f"the adapter's configuration is malformed: {error}") from None
    return config


def _table(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise ActionError(f"{ADAPTER_CONFIG} is not a JSON object: {error}") from None
