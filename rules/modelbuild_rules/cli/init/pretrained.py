"""What the conventions of `transformers` say about a model's inputs, arguments and checkpoint."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch

from modelbuild.api import MachineError, UsageError
from modelbuild_compiler.dims import SizeRange
from modelbuild_rules.cli.init.guesses import required_parameters
from modelbuild_rules.weights import keys

_TOKENS: dict[str, Any] = {"shape": ["batch", "sequence"], "dtype": "int64"}
#: Memory is planned for the longest input, and attention's grows with its square.
_USUAL_TOKENS, _UNSTATED_TOKENS, _MOST_TOKENS = 32, 512, 2048
_USUAL_SECONDS, _MOST_SECONDS = 4, 30


def require_model_class(name: str) -> None:
    """The name may come from a checkpoint's config.json, which must not choose any other callable."""
    try:
        import transformers
    except ImportError:
        raise MachineError("this model's code is in `transformers`. Run: pip install transformers") from None
    found = getattr(transformers, name, None)
    if not isinstance(found, type) or not (
        issubclass(found, transformers.PreTrainedModel) or name.startswith("AutoModel")
    ):
        raise UsageError(
            f"transformers {transformers.__version__} has no model class {name}. Code that comes with a "
            "checkpoint is never run: copy the model's code here, and name it with --model FILE.py:NAME."
        )


def is_pretrained(model: torch.nn.Module) -> bool:
    base = sys.modules.get("transformers.modeling_utils")
    return base is not None and isinstance(model, base.PreTrainedModel)


def export_args(model: Any) -> dict[str, Any]:
    """A library keeps nothing between calls, so a decoder need not fill a cache."""
    return {"use_cache": False} if model.can_generate() and getattr(model.config, "use_cache", False) else {}


def named_inputs(model: Any, preprocessor: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The inputs, if `forward` calls them all by conventional names."""
    config: Any = getattr(model, "config", None)
    names = required_parameters(model)
    if is_pretrained(model):
        accepted = inspect.signature(model.forward).parameters
        names = [model.main_input_name, *names]
        if "input_ids" in names:
            names += ["attention_mask"] + ["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)
        names += ["decoder_input_ids"] * config.is_encoder_decoder
        names = [name for name in dict.fromkeys(names) if name in accepted]
    known = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), _TOKENS)
    known["decoder_input_ids"] = {**_TOKENS, "shape": ["batch", "decoder_sequence"]}
    if config is not None:
        known["pixel_values"] = {
            "shape": ["batch", getattr(config, "num_channels", 3), *_image(config, preprocessor)]
        }
        known["input_values"] = {"shape": ["batch", "samples"]}
        if {"feature_size", "nb_max_frames"} <= preprocessor.keys():
            known["input_features"] = {
                "shape": ["batch", preprocessor["feature_size"], preprocessor["nb_max_frames"]]
            }
    return [{"name": name, **known[name]} for name in names] if known.keys() >= set(names) else []


def ranges(model: Any, preprocessor: Mapping[str, Any]) -> dict[str, SizeRange]:
    """What the configuration says of the dimensions that `named_inputs` names."""
    if (config := getattr(model, "config", None)) is None:
        return {}
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "n_positions", None)
    longest = (
        min(positions, _MOST_TOKENS) if isinstance(positions, int) and positions > 0 else _UNSTATED_TOKENS
    )
    tokens, rate = (
        SizeRange(1, longest, min(longest, _USUAL_TOKENS)),
        preprocessor.get("sampling_rate", 16000),
    )
    audio = SizeRange(1, _MOST_SECONDS * rate, _USUAL_SECONDS * rate)
    return {"sequence": tokens, "decoder_sequence": tokens, "samples": audio}


def _image(config: Any, preprocessor: Mapping[str, Any]) -> list[int]:
    """The height and width of what the model's preprocessor gives it."""
    crop = preprocessor.get("crop_size") if preprocessor.get("do_center_crop", True) else None
    for size in crop, preprocessor.get("size"), getattr(config, "image_size", None):
        match size:
            case int(side) | {"shortest_edge": int(side)}:
                return [side, side]
            case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
                return [height, width]
    return [224, 224]


def unused(model: Any, shapes: Mapping[str, list[int]]) -> list[str]:
    """The `drop` for a checkpoint that also holds other heads, as those of pretraining do."""
    if not shapes:
        return []
    # Only its loader knows how `transformers` renames the keys of older checkpoints.
    blank = {name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}
    _, report = type(model).from_pretrained(
        None, config=model.config, state_dict=blank, ignore_mismatched_sizes=True, output_loading_info=True
    )
    surplus = {
        name
        for name in shapes
        if name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        in report["unexpected_keys"]
    }
    used = keys.parents(shapes.keys() - surplus)
    return sorted({min(keys.parents([name]) - used, key=len) for name in surplus})
