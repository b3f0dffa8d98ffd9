"""What the conventions of `transformers` say about a model's inputs, arguments and checkpoint."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from modelbuild.api import MachineError, UsageError
from modelbuild_compiler.dims import SizeRange
from modelbuild_rules.cli.init import conventions
from modelbuild_rules.cli.init.guesses import required_parameters
from modelbuild_rules.cli.init.images import Transform, numbers
from modelbuild_rules.onnx.loading import is_for_training
from modelbuild_rules.weights import keys

_TOKENS: dict[str, Any] = {"shape": ["batch", "sequence"], "dtype": "int64"}
#: For the texts that are matched with an image, and for the answers to a question.
_CANDIDATES = SizeRange(1, 16, 4)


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
    caches = any(
        getattr(each, "use_cache", False) for each in (model.config, _text_config(model.config, True))
    )
    args: dict[str, Any] = {"use_cache": False} if model.can_generate() and caches else {}
    # The exporter cannot follow the fused attention of T5 and its kin, to which they add a bias of positions.
    return args | (
        {"attn_implementation": "eager"} if hasattr(model.config, "relative_attention_num_buckets") else {}
    )


def named_inputs(
    model: Any, preprocessor: Mapping[str, Any], image: list[int | str] | None
) -> list[dict[str, Any]]:
    """The inputs, if `forward` calls them all by conventional names. `image` has no batch."""
    config: Any = getattr(model, "config", None)
    names = _input_names(model) if is_pretrained(model) else required_parameters(model)
    tokens = _TOKENS
    if type(model).__name__.endswith("ForMultipleChoice"):
        tokens = {**_TOKENS, "shape": ["batch", "choices", "sequence"]}
    elif "pixel_values" in names and is_pretrained(model) and hasattr(model, "get_text_features"):
        tokens = {**_TOKENS, "shape": ["texts", "sequence"]}
    known = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), tokens)
    known["decoder_input_ids"] = {**_TOKENS, "shape": ["batch", "decoder_sequence"]}
    if config is not None:
        known |= {name: {"shape": ["batch", *shape]} for name, shape in _signals(config, preprocessor, image)}
    return [{"name": name, **known[name]} for name in names] if known.keys() >= set(names) else []


def _input_names(model: Any) -> list[str]:
    config, accepted, main = model.config, inspect.signature(model.forward).parameters, model.main_input_name
    names = [*([main] if isinstance(main, str) else main), *required_parameters(model)]
    if hasattr(model, "get_text_features") and not model.can_generate():
        names = ["input_ids", "pixel_values", *names]
    if "input_ids" in names:
        names += ["attention_mask"] + ["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)
    # A classifier makes its decoder's input of the encoder's.
    if config.is_encoder_decoder and (model.can_generate() or model.base_model is model):
        names.append("decoder_input_ids")
    return [name for name in dict.fromkeys(names) if name in accepted]


def _signals(
    config: Any, preprocessor: Mapping[str, Any], image: list[int | str] | None
) -> Iterator[tuple[str, list[Any]]]:
    """The shapes of images and of sound, without the batch."""
    vision = _settings(getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config)
    sides = conventions.image_size(vision, preprocessor) or [224, 224]
    frames = [vision["num_frames"]] if "num_frames" in vision else []
    yield "pixel_values", image or [*frames, vision.get("num_channels", 3), *sides]
    match {**preprocessor, **_settings(config)}:
        case {"num_mel_bins": int(bins), "max_source_positions": int(positions), "model_type": "whisper"}:
            yield "input_features", [bins, 2 * positions]
        case {"feature_size": int(bins), "nb_max_frames": int(length)}:
            yield "input_features", [bins, length]
        case {"feature_projection_input_dim": int(bins)} | {"input_feat_per_channel": int(bins)}:
            yield "input_features", ["frames", bins]
        case {"num_mel_bins": int(bins), "max_length": int(length)}:
            yield "input_values", [length, bins]
        case _:
            yield "input_values", ["samples"]


def ranges(model: Any, preprocessor: Mapping[str, Any], most_tokens: int | None) -> dict[str, SizeRange]:
    """What the configuration says of the dimensions that `named_inputs` names."""
    if (config := getattr(model, "config", None)) is None:
        return {}
    return {
        "sequence": conventions.token_range(_settings(_text_config(config, False)), most_tokens),
        "decoder_sequence": conventions.token_range(_settings(_text_config(config, True))),
        "samples": conventions.audio_range(preprocessor),
        "frames": conventions.audio_range({"sampling_rate": 100}),
        "choices": _CANDIDATES,
        "texts": _CANDIDATES,
    }


def _text_config(config: Any, of_decoder: bool) -> Any:
    parts = ("text_config", "decoder" if of_decoder else "encoder")
    return next((part for name in parts if hasattr(part := getattr(config, name, None), "to_dict")), config)


def _settings(config: Any) -> dict[str, Any]:
    return dict(config.to_dict() if hasattr(config, "to_dict") else getattr(config, "__dict__", {}))


def image_transform(folder: Path) -> Transform | None:
    """The image processor whose settings lie in `folder`, if it can be had here and takes a photo alone."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        transform = Transform(
            lambda photo: processor(images=photo, return_tensors="np")["pixel_values"][0],
            _image_settings(processor.to_dict()),
        )
        return transform if len(transform.shape()[0]) == 3 else None
    except Exception as error:  # Each of some hundred processors has needs of its own.
        print(f"the image processor cannot be used: {error!r}")
        return None


def _image_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    match given.get("size") if given.get("do_resize") else None:
        case {"shortest_edge": int(side)} if given.get("crop_pct"):
            # ConvNeXt's processor, which ResNet shares, stops cropping at this size.
            cropped = {"resize": int(side / given["crop_pct"]), "crop": [side, side]}
            settings = cropped if side < 384 else {"resize": [side, side]}
        case {"shortest_edge": int(side)}:
            settings = {"resize": side}
        case {"height": int(height), "width": int(width)}:
            settings = {"resize": [height, width]}
    if given.get("do_center_crop") and "crop" not in settings:
        settings["crop"] = conventions.image_size({}, given)
    settings |= {"crop_offset": "floor"} if "crop" in settings else {}
    settings["interpolation"] = Image.Resampling(given.get("resample", 2)).name.lower()
    if given.get("do_normalize"):
        settings |= {"mean": numbers(given["image_mean"]), "std": numbers(given["image_std"])}
    return settings | ({"bgr": True} if given.get("do_flip_channel_order") else {})


def misfits(model: Any, shapes: Mapping[str, list[int]]) -> tuple[list[str], list[str]]:
    """The `drop` for a checkpoint that also holds other heads, and the tensors that it lacks."""
    if not shapes:
        return [], []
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
    missing = sorted(name for name in report["missing_keys"] if not is_for_training(name))
    return sorted({min(keys.parents([name]) - used, key=len) for name in surplus}), missing
