"""The steps that construct or load a PyTorch model, and find inputs on which it runs."""

import inspect
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modelbuild.api import ActionError, Context, UsageError
from modelbuild_compiler.dims import SizeRange
from modelbuild_rules.cli.init import generators, guesses, pretrained, vision
from modelbuild_rules.cli.init.images import Transform
from modelbuild_rules.cli.init.sizes import choose_dims, feed_at
from modelbuild_rules.cli.init.steps import NEEDS_MODEL, ModuleArguments, ModuleResults
from modelbuild_rules.cli.init.stored import exported_inputs
from modelbuild_rules.onnx.construct import from_config, unwrapped
from modelbuild_rules.onnx.declared import DeclaredModel
from modelbuild_rules.onnx.stored import load_stored
from modelbuild_rules.shared.checkpoints.layout import CONFIG, PREPROCESSOR
from modelbuild_rules.shared.checkpoints.reader import stored_model_kind
from modelbuild_rules.shared.checks.signature import InputSpec
from modelbuild_rules.shared.checks.user_errors import users_code

_ASK = "Declare each input, such as --input image=batch,3,224,224 or --input ids=batch,sequence:int64."

Inputs = list[dict[str, Any]]


def probe(context: Context) -> None:
    given = ModuleArguments.of(context)
    recipe = _recipe(given)
    given = replace(given, model=recipe.model, args=recipe.args | given.args)
    model, takes_config = _construct(context, given)
    args, notes, drop, transform = dict(given.args), list(recipe.notes), list[str](), recipe.transform
    if pretrained.is_pretrained(model):
        args = ({} if given.generates else pretrained.export_args(model)) | args
        drop, missing = pretrained.misfits(model, given.shapes)
        if any("pooler." in name for name in missing) and _takes(type(model), "add_pooling_layer"):
            args, missing = {"add_pooling_layer": False} | args, [n for n in missing if "pooler." not in n]
        notes += [f"{type(model).__name__} has no use for some tensors, which `drop` lists."] * bool(drop)
        if missing:
            notes.append(f"The build will fail: the checkpoint lacks {', '.join(missing[:4])}. Try --model.")
        if given.preprocessor and _takes(model.forward, "pixel_values"):
            (context.scratch / PREPROCESSOR).write_text(json.dumps(given.preprocessor))
            transform = pretrained.image_transform(context.scratch)
    elif type(model).__module__.startswith(("timm.", "torchvision.")):
        if "num_classes" not in args and (classes := vision.classes(model, given.shapes)):
            args["num_classes"] = classes
        if not transform and hasattr(model, "pretrained_cfg"):
            transform = vision.timm_transform(vision.as_constructed(model.pretrained_cfg, args))

    found = generators.sized(model, given.dims) if given.generates else _one_pass(model, given, transform)
    replace(
        found,
        notes=found.notes + notes,
        model=given.model,
        args=args,
        drop=drop,
        rename=recipe.rename,
        takes_config=takes_config,
    ).report(context)


def probe_stored(context: Context) -> None:
    given = ModuleArguments.of(context)
    path = Path(given.path)
    model = load_stored(path)
    inputs, ranges = ([], {}) if stored_model_kind(path) == "TorchScript" else exported_inputs(path)
    inputs = given.inputs or inputs or pretrained.named_inputs(model, {}, None)
    _sized(model, given, inputs, guesses.for_first_weights(model), ranges).report(context)


def _recipe(given: ModuleArguments) -> vision.Recipe:
    if given.timm and not given.model:
        return vision.of_timm(given.timm)
    if not given.model or given.model.startswith("torchvision."):
        if recipe := vision.of_torchvision(given.model, Path(given.path).name, given.shapes):
            return recipe
        if not given.model:
            raise UsageError(f"{given.path} {NEEDS_MODEL}")
    return vision.Recipe(given.model, {})


def _one_pass(model: torch.nn.Module, given: ModuleArguments, transform: Transform | None) -> ModuleResults:
    image, ranges = transform.shape() if transform else (None, {})
    inputs = given.inputs or pretrained.named_inputs(model, given.preprocessor, image)
    if not inputs and image and len(required := guesses.required_parameters(model)) == 1:
        inputs = [{"name": required[0], "shape": ["batch", *image]}]
    ranges |= pretrained.ranges(model, given.preprocessor, given.most_tokens)
    found = _sized(model, given, inputs, guesses.for_first_layer(model), ranges)
    photo, notes = _photo(transform, found.inputs)
    if pretrained.is_pretrained(model) and model.can_generate():
        notes.append(
            "A call is one pass through the model. For a library that generates, add --task generate."
        )
    return replace(found, photo=photo, notes=found.notes + notes)


def _sized(
    model: torch.nn.Module,
    given: ModuleArguments,
    inputs: Inputs,
    candidates: Iterable[guesses.Guess],
    ranges: Mapping[str, SizeRange],
) -> ModuleResults:
    notes = []
    if not inputs:
        inputs, is_certain = _search(model, candidates)
        if not is_certain:
            notes.append(
                "The model runs at other input sizes too. Set `shape` to the size it was trained at."
            )
    if not given.inputs:
        notes.insert(0, f"Inputs: {', '.join(f'{spec.name} {spec}' for spec in map(_spec, inputs))}.")
    declared = DeclaredModel(model, [spec["name"] for spec in inputs], None).eval()
    # The lowest ids are special, and padding takes up no position.
    specs = [
        replace(s, range=(3, 4)) if hasattr(model, "config") and s.name.endswith("input_ids") else s
        for s in map(_spec, inputs)
    ]
    sizes = choose_dims(given.dims, specs, declared.run, ranges)
    return ModuleResults(
        dims=sizes.dims, sample_dims=sizes.sample_dims, notes=notes + sizes.notes, inputs=inputs
    )


def _photo(transform: Transform | None, inputs: Inputs) -> tuple[dict[str, Any] | None, list[str]]:
    """The attributes of a `preprocess` target, or else what the user has to do instead."""
    images = [spec for spec in inputs if len(spec["shape"]) == 4]
    if not transform:
        is_image = any(spec["name"] == "pixel_values" for spec in images)
        return None, ["The library takes what the model's image processor gives, and not a photo."] * is_image
    is_alone = len(inputs) == 1 == len(images) and images[0]["shape"][1:] == transform.shape()[0]
    if is_alone and (offer := transform.offer()):
        return offer, []
    return None, ["The library takes what the model's own transform makes of a photo, and not the photo."]


def _takes(function: Any, parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def _construct(context: Context, given: ModuleArguments) -> tuple[torch.nn.Module, bool]:
    """The model, and whether it takes the checkpoint's config."""
    reference, args, config = given.model, given.args, given.config
    if reference.startswith("transformers:"):
        pretrained.require_model_class(reference.partition(":")[2])
    with users_code(f"{reference} could not be imported"):
        model = context.load(reference)
    takes_config = False
    if not isinstance(model, torch.nn.Module):
        with users_code(f"{reference} could not be constructed. Give its arguments with --arg NAME=VALUE"):
            signature = inspect.signature(model).parameters
            takes_config = bool(config) and ("config" in signature or hasattr(model, "from_config"))
            if takes_config:
                (context.scratch / CONFIG).write_text(json.dumps(config))
            model = from_config(model, context.scratch / CONFIG, args) if takes_config else model(**args)
    if not isinstance(model, torch.nn.Module):
        raise ActionError(f"{reference} returned {type(model).__name__}, not a torch.nn.Module")
    return unwrapped(model).cpu().float(), takes_config


def _search(model: torch.nn.Module, candidates: Iterable[guesses.Guess]) -> tuple[Inputs, bool]:
    """The first guess at a lone input that the model accepts, and whether it refuses twice that size."""
    required = guesses.required_parameters(model)
    if len(required) > 1:
        raise UsageError(f"forward takes several inputs: {', '.join(required)}. {_ASK}")
    name = required[0] if required else "input"
    declared = DeclaredModel(model, [name], None).eval()

    def accepts(shape: list[int | str], dtype: str) -> bool:
        # A model that reshapes to (-1, n) takes many wrong sizes, but then its batch comes out wrong.
        spec = InputSpec(name, np.dtype(dtype), tuple(shape))
        try:
            outputs = declared.run(feed_at([spec], {"batch": 2, "sequence": 8}))
        except ActionError:
            return False
        return any(array.shape[:1] == (2,) for array in outputs.values())

    for guess in candidates:
        if accepts(guess.shape, guess.dtype):
            spec = {"name": name, "shape": guess.shape} | (
                {"dtype": guess.dtype} if guess.dtype != "float32" else {}
            )
            return [spec], not (guess.other and accepts(guess.other, guess.dtype))
    raise UsageError(f"the model runs on none of the usual shapes for its first layer. {_ASK}")


def _spec(declared: dict[str, Any]) -> InputSpec:
    return InputSpec(declared["name"], np.dtype(declared.get("dtype", "float32")), tuple(declared["shape"]))
