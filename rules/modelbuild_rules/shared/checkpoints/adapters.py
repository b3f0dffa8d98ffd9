"""How a LoRA adapter's files and tensors are named."""

import re
from collections.abc import Iterable

ADAPTER_CONFIG = "adapter_config.json"
#: In the order in which PEFT looks.
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

HOW_TO_MERGE = (
    "To merge it, give the weights target the `lora_alpha` that it was trained with, as in "
    "adapter_config = { lora_alpha = 16 }."
)

_ADAPTER_TENSOR = re.compile(r"(^|\.)lora_(A|B|embedding_[AB]|magnitude_vector|down|up)(\.|$)")


def adapter_tensors(names: Iterable[str]) -> list[str]:
    return sorted(filter(_ADAPTER_TENSOR.search, names))
