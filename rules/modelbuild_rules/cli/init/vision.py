"""What timm and torchvision know about their models: how each is constructed, and how it was trained."""

import importlib.util
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from modelbuild.api import MachineError, UsageError
from modelbuild_rules.cli.init.images import Transform, numbers
from modelbuild_rules.shared.checks.user_errors import users_code

TIMM = "timm:create_model"
_ON_A_BACKBONE = "modelbuild_rules.pretrained:torchvision_model"
#: The arguments of `create_model` that would load or fetch something.
_LOADS = re.compile(r"pretrained.*|checkpoint_path|cache_dir|model_name")
_OLD_DENSE_LAYER = re.compile(r"(.*\.denselayer\d+\.(?:norm|relu|conv))\.([12])(?=\.)")


@dataclass(frozen=True)
class Recipe:
    model: str
    args: dict[str, Any]
    transform: Transform | None = None
    rename: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def of_timm(config: Mapping[str, Any]) -> Recipe:
    """A configuration may name one of timm's architectures, and nothing to load."""
    if not importlib.util.find_spec("timm"):
        raise MachineError("this model's code is in timm. Run: pip install timm")
    with users_code("timm could not be imported. It needs the torchvision that matches torch"):
        import timm
    name, trained = config["architecture"], config.get("pretrained_cfg", config)
    if not isinstance(name, str) or not name.isidentifier() or not timm.is_model(name):
        raise UsageError(f"timm {timm.__version__} has no architecture {name!r}. Try: pip install -U timm")
    channels, *sides = trained.get("input_size") or (3, 224, 224)
    args = {"model_name": name, "num_classes": config.get("num_classes", trained.get("num_classes"))}
    args |= {"in_chans": channels if channels != 3 else None}
    args |= {"img_size": sides if trained.get("fixed_input_size") else None}
    for key, value in (config.get("model_args") or {}).items():
        if _LOADS.fullmatch(key):
            raise UsageError(f"config.json gives timm the argument '{key}', which would load other files")
        args[key] = value
    notes = []
    if (tested := trained.get("test_input_size")) and list(tested[1:]) != sides:
        notes = [f"The input has the size of training. timm also tests this model at {list(tested[1:])}."]
    args = {key: value for key, value in args.items() if value is not None}
    return Recipe(TIMM, args, timm_transform(trained), notes=notes)


def as_constructed(trained: Mapping[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
    """timm's defaults for an architecture, with the size that the model's arguments give it."""
    channels, *sides = trained.get("input_size", (3, 224, 224))
    size = args.get("img_size", sides)
    return {
        **trained,
        "input_size": (args.get("in_chans", channels), *([size] * 2 if isinstance(size, int) else size)),
    }


def timm_transform(trained: Mapping[str, Any]) -> Transform:
    import timm.data

    data = timm.data.resolve_data_config(pretrained_cfg=dict(trained))
    transform, (channels, *sides) = timm.data.create_transform(**data), data["input_size"]
    resize = [int(side / data["crop_pct"]) for side in sides]
    settings = {
        "resize": resize[0] if data["crop_mode"] == "center" else resize,
        "crop": sides,
        "interpolation": data["interpolation"],
        **{key: numbers(data[key]) for key in ("mean", "std")},
    }
    if channels != 3:
        # No photo has these channels, so only the size is known.
        return Transform(lambda _: torch.zeros(channels, *sides), settings)
    return Transform(transform, settings)


def of_torchvision(reference: str, file: str, shapes: Mapping[str, list[int]]) -> Recipe | None:
    """For one of its builders or, with no reference, for a file that has its published name."""
    if not importlib.util.find_spec("torchvision"):
        return None
    with users_code("torchvision could not be imported. Install the release that matches torch"):
        from torchvision import models
    for name in [reference.rpartition(":")[2]] if reference else models.list_models():
        if name not in models.list_models() or name.startswith("quantized_"):
            continue
        known = models.get_model_weights(name)
        published = next((each for each in known if each.url.rpartition("/")[2] == file), None)
        if published or reference:
            return _built(name, published or known.DEFAULT, bool(published), shapes)
    return None


def _built(name: str, weights: Any, is_published: bool, shapes: Mapping[str, list[int]]) -> Recipe:
    """A builder that is given `weights` changes some of its arguments. These are those."""
    from torchvision import models

    builder, args, notes = models.get_model_builder(name), dict[str, Any](), []
    accepted = inspect.signature(builder).parameters
    has_auxiliary = any(key.lower().startswith("aux") for key in shapes)
    if "aux_loss" in accepted:
        args["aux_loss"] = has_auxiliary
    if name in ("googlenet", "inception_v3"):
        args |= {"aux_logits": has_auxiliary, "init_weights": False, "transform_input": is_published}
        notes += ["If training began from torchvision's weights, set `transform_input`."] * (not is_published)
    if name.startswith("vit_") and (side := weights.meta["min_size"][0]) != 224:
        args["image_size"] = side
    if not is_published:
        notes.append(
            f"The input is taken to be that of torchvision's {weights}. Check it against your training."
        )
    model = f"{builder.__module__.rpartition('.')[0]}:{name}"
    if "weights_backbone" in accepted:
        model, args = _ON_A_BACKBONE, {"name": name, **args}
    old = (found for key in shapes if (found := _OLD_DENSE_LAYER.match(key)))
    return Recipe(model, args, _preset(weights.transforms()), {m[0]: m[1] + m[2] for m in old}, notes)


def _preset(preset: Any) -> Transform | None:
    if type(preset).__name__ not in ("ImageClassification", "SemanticSegmentation") or not preset.resize_size:
        return None
    settings = {"resize": preset.resize_size[0], "interpolation": preset.interpolation.value}
    settings |= {"crop": preset.crop_size * 2} if hasattr(preset, "crop_size") else {}
    return Transform(preset, settings | {"mean": numbers(preset.mean), "std": numbers(preset.std)})


def classes(model: torch.nn.Module, shapes: Mapping[str, list[int]]) -> int | None:
    """How many the checkpoint has, if it differs from the model in just that, as a fine-tune does."""
    pairs = [(shapes[key], [*value.shape]) for key, value in model.state_dict().items() if key in shapes]
    unlike = [(saved, own) for saved, own in pairs if saved != own]
    counts = {saved[0] if saved and saved[1:] == own[1:] else None for saved, own in unlike}
    return counts.pop() if len(counts) == 1 else None
