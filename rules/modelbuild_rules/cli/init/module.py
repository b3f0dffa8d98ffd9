"""The step that constructs a PyTorch model, and finds inputs on which it runs."""

import inspect
import json
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from modelbuild.api import ActionError, Context, UsageError
from modelbuild_rules.cli.init import guesses, pretrained
from modelbuild_rules.cli.init.sizes import choose_dims, feed_at
from modelbuild_rules.cli.init.steps import ModuleArguments, ModuleResults
from modelbuild_rules.onnx.construct import from_config, unwrapped
from modelbuild_rules.onnx.declared import DeclaredModel
from modelbuild_rules.shared.checkpoints.layout import CONFIG
from modelbuild_rules.shared.checks.signature import InputSpec
from modelbuild_rules.shared.checks.user_errors import users_code

_ASK = "Declare each input, such as --input image=batch,3,224,224 or --input ids=batch,sequence:int64."


def probe(context: Context) -> None:
    given = ModuleArguments.of(context)
    args, notes = dict(given.args), []
    model, takes_config = _construct(context, given)
    drop: list[str] = []
    if pretrained.is_pretrained(model):
        args = pretrained.export_args(model) | args
        if drop := pretrained.unused(model, given.shapes):
            notes.append(f"{type(model).__name__} has no use for some tensors, which `drop` lists.")

    inputs = given.inputs or pretrained.named_inputs(model, given.preprocessor)
    if not inputs:
        inputs, is_certain = _search(model)
        if not is_certain:
            notes.append(
                "The model runs at other input sizes too. Set `shape` to the size it was trained at."
            )
    if not given.inputs:
        notes.insert(0, f"Inputs: {', '.join(f'{spec.name} {spec}' for spec in map(_spec, inputs))}.")
    declared = DeclaredModel(model, [spec["name"] for spec in inputs], None).eval()
    ranges = pretrained.ranges(model, given.preprocessor)
    # The lowest ids are special, and padding takes up no position.
    specs = [
        replace(s, range=(3, 4)) if ranges and s.name.endswith("input_ids") else s for s in map(_spec, inputs)
    ]
    sizes = choose_dims(given.dims, specs, declared.run, ranges)
    ModuleResults(
        dims=sizes.dims,
        sample_dims=sizes.sample_dims,
        notes=notes + sizes.notes,
        args=args,
        drop=drop,
        inputs=inputs,
        takes_config=takes_config,
    ).report(context)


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


def _search(model: torch.nn.Module) -> tuple[list[dict[str, Any]], bool]:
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

    for guess in guesses.for_first_layer(model):
        if accepts(guess.shape, guess.dtype):
            spec = {"name": name, "shape": guess.shape} | (
                {"dtype": guess.dtype} if guess.dtype != "float32" else {}
            )
            return [spec], not (guess.other and accepts(guess.other, guess.dtype))
    raise UsageError(f"the model runs on none of the usual shapes for its first layer. {_ASK}")


def _spec(declared: dict[str, Any]) -> InputSpec:
    return InputSpec(declared["name"], np.dtype(declared.get("dtype", "float32")), tuple(declared["shape"]))
