"""Matches the tensors of a PEFT adapter with those of its base model, and merges them."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from modelbuild.api import ActionError, suggest
from modelbuild_rules.shared.checkpoints.adapters import HOW_TO_MERGE, adapter_tensors
from modelbuild_rules.shared.checkpoints.tensor import StoredTensor
from modelbuild_rules.weights import low_rank
from modelbuild_rules.weights.lora_config import LoraConfig

Tensors = dict[str, StoredTensor]
Warn = Callable[[str], None]

_ROOT = "base_model.model."
#: A state_dict has the adapter's name in each key, and `save_pretrained` leaves it out.
_PART = re.compile(
    r"(?P<module>.+?)\.(?:(?P<factor>lora_[AB])(?:\.(?P<name>[^.]+))?\.(?P<leaf>weight|bias)"
    r"|(?:token_adapter\.)?(?P<other>lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(?:\.(?!weight$)(?P<other_name>[^.]+))?(?:\.weight)?)"
)
_WRAPPER = re.compile(r"\.(?:token_adapter\.)?base_layer(?=\.)|\.modules_to_save\.(?P<name>[^.]+)(?=\.)")
_OLD_NORM_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


@dataclass
class Adapter:
    #: For each adapted module, its parts by names such as `lora_A.weight`.
    layers: dict[str, Tensors] = field(default_factory=lambda: defaultdict(dict))
    #: Tensors that take the place of the base model's, such as those of a new head.
    whole: Tensors = field(default_factory=dict)


def parse(tensors: Mapping[str, StoredTensor]) -> Adapter:
    adapter, names, originals = Adapter(), set(), {}
    for key, tensor in tensors.items():
        plain = key.removeprefix(_ROOT)
        if part := _PART.fullmatch(plain):
            names.add(part["name"] or part["other_name"])
            adapter.layers[part["module"]][part["other"] or f"{part['factor']}.{part['leaf']}"] = tensor
        elif adapter_tensors([key]):
            raise ActionError(
                f"'{key}' is not named as PEFT names an adapter's tensors. Merge it with the library that "
                "trained it, save the model, and name that as `checkpoint`."
            )
        elif ".original_module." in plain:
            originals[plain.replace(".original_module.", ".")] = tensor
        else:
            names.update(wrapper["name"] for wrapper in _WRAPPER.finditer(plain))
            adapter.whole[_WRAPPER.sub("", plain)] = tensor
    adapter.whole = originals | adapter.whole
    if not adapter.layers:
        raise ActionError(f"the adapter holds no LoRA tensors, only such as '{min(tensors)}'.")
    if len(named := sorted(filter(None, names))) > 1:
        raise ActionError(
            f"the checkpoint holds several adapters: {', '.join(named)}. "
            f'Leave one to merge, as with drop = ["*.{named[-1]}"].'
        )
    return adapter


def merge(base: Tensors, adapter: Adapter, config: LoraConfig, warn: Warn) -> Tensors:
    """Where the two differ by a prefix, as a model does from the one with a head, the longer names win."""
    to_base, to_adapter = _prefixes(base, adapter)
    merged = {to_base + name: tensor for name, tensor in base.items()}
    for name, tensor in adapter.whole.items():
        merged[to_adapter + name] = tensor
        for new, old in _OLD_NORM_NAMES.items():
            if name.endswith(new):
                merged.pop(to_adapter + name.removesuffix(new) + old, None)
    layers = {to_adapter + module: parts for module, parts in adapter.layers.items()}
    for module in layers:
        if f"{module}.weight" not in merged:
            raise ActionError(
                f"the adapter changes '{module}.weight', which the base model lacks. "
                f"{suggest(f'{module}.weight', merged)} If it is the right base, `rename` its modules."
            )
    orientation = _Orientation(merged, layers, config)
    for module, parts in layers.items():
        own_name = module.removeprefix(to_adapter)
        if "trainable_tokens_delta" in parts:
            rows, values = config.trained_tokens(own_name), parts["trainable_tokens_delta"]
            merged[f"{module}.weight"] = low_rank.with_rows(module, merged[f"{module}.weight"], rows, values)
        else:
            merged |= _merged_layer(module, own_name, parts, merged, config, orientation)
    embeddings = [module for module, parts in layers.items() if "lora_embedding_A" in parts]
    if embeddings and config.task_type in ("CAUSAL_LM", "SEQ_2_SEQ_LM") and not config.ensure_weight_tying:
        warn(
            f"the adapter changes '{embeddings[0]}'. If the model ties its output layer to that, the output "
            "layer changes too, which it did not in training."
        )
    return merged


def judge_drop(dropped: Collection[str], kept: Collection[str], has_adapter: bool, warn: Warn) -> None:
    if lost := adapter_tensors(dropped):
        what = f"`drop` removes {len(lost)} tensors of a LoRA adapter, such as '{lost[0]}'"
        if not has_adapter and not adapter_tensors(kept):
            raise ActionError(
                f"{what}, and with them what fine-tuning learned. Take them out of `drop`. {HOW_TO_MERGE} "
                "With 0 there, the base layers stay as they are."
            )
        warn(f"{what}, so what they learned is left out.")


def _prefixes(base: Tensors, adapter: Adapter) -> tuple[str, str]:
    """What to put before the base model's names and before the adapter's, so that every layer is found."""
    wanted = [name for module in adapter.layers if (name := f"{module}.weight") not in adapter.whole]
    if all(name in base for name in wanted):
        return "", ""
    first = wanted[0]
    options = [(first.removesuffix(name), "") for name in base if first.endswith(f".{name}")]
    options += [("", name.removesuffix(first)) for name in base if name.endswith(f".{first}")]
    fitting = [
        (before, inside)
        for before, inside in options
        if all(name.startswith(before) and inside + name.removeprefix(before) in base for name in wanted)
    ]
    if len(fitting) > 1:
        places = " and ".join(f"'{before or inside}'" for before, inside in fitting[:2])
        raise ActionError(f"the adapter fits the base model under both {places}. `select` one of them.")
    return fitting[0] if fitting else ("", "")


class _Orientation:
    """Tells the weights that are stored as [inputs, outputs], as GPT-2's are.

    PEFT asks each layer's class, and saves in `fan_in_fan_out` only what the last one said. So that decides
    only for a square weight, and only where the shapes of its neighbours do not.
    """

    def __init__(self, tensors: Tensors, layers: Mapping[str, Tensors], config: LoraConfig) -> None:
        self._declared = config.fan_in_fan_out
        self._own: dict[str, bool] = {}
        self._neighbours: dict[str, set[bool]] = defaultdict(set)
        for name, weight in tensors.items():
            module = name.removesuffix(".weight")
            outputs = layers.get(module, {}).get("lora_B.weight") or tensors.get(f"{module}.bias")
            if outputs and outputs.shape and len(weight.shape) == 2 == len(set(weight.shape)):
                is_transposed = outputs.shape[0] == weight.shape[1]
                self._neighbours[module.rpartition(".")[0]].add(is_transposed)
                if module in layers:
                    self._own[module] = is_transposed

    def is_transposed(self, module: str) -> bool:
        if module in self._own:
            return self._own[module]
        said = self._neighbours[module.rpartition(".")[0]] or {self._declared, *self._own.values()}
        if len(said) > 1:
            raise ActionError(
                f"'{module}.weight' is square, and the model stores some weights transposed, so its own "
                "order is unknown. Merge the adapter with PEFT's merge_and_unload(), and name that as "
                "`checkpoint`."
            )
        return next(iter(said))


def _merged_layer(
    module: str, own_name: str, parts: Tensors, tensors: Tensors, config: LoraConfig, order: _Orientation
) -> Tensors:
    is_embedding = any(name.startswith("lora_embedding") for name in parts)
    factors = ["lora_embedding_A", "lora_embedding_B"] if is_embedding else ["lora_A.weight", "lora_B.weight"]
    if missing := [name for name in factors if name not in parts or len(parts[name].shape) < 2]:
        raise ActionError(f"the adapter lacks the matrix {missing[0]} of '{module}'.")
    weight, down, up = tensors[f"{module}.weight"], parts[factors[0]], parts[factors[1]]
    scale = config.scale(own_name, max(1, down.shape[0]))
    is_transposed = is_embedding or (len(weight.shape) == 2 and order.is_transposed(module))
    magnitude = parts.get("lora_magnitude_vector") if scale else None
    merged = {f"{module}.weight": low_rank.updated(module, weight, down, up, scale, is_transposed, magnitude)}
    if bias := parts.get("lora_B.bias"):
        merged[f"{module}.bias"] = low_rank.shifted(module, tensors.get(f"{module}.bias"), bias, scale)
    return merged
