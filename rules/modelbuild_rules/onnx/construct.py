"""Builds the user's model, loads its weights and wraps it in the declared inputs and outputs."""

import inspect
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from modelbuild.api import ActionError, Context
from modelbuild_rules.onnx.config import CONFIG
from modelbuild_rules.onnx.declared import DeclaredModel
from modelbuild_rules.onnx.loading import load_weights
from modelbuild_rules.onnx.steps import ExportArguments, LoadingResults
from modelbuild_rules.shared.checks.user_errors import seed_generators, users_code


def construct(context: Context) -> tuple[DeclaredModel, LoadingResults]:
    """The model in eval mode, and what had to be reconciled to load its weights."""
    args = ExportArguments.of(context)
    model, notes = with_weights(context)
    declared = DeclaredModel(model, [spec.name for spec in args.inputs], args.outputs)
    with users_code(f"{args.model} could not be put in eval mode"):
        declared.eval()
    return declared, notes


def with_weights(context: Context) -> tuple[torch.nn.Module, LoadingResults]:
    args = ExportArguments.of(context)
    reference = args.model
    # The fused path of nn.Transformer zeroes padded positions; the ordinary one, which is exported, does not.
    torch.backends.mha.set_fastpath_enabled(False)
    seed_generators()
    with users_code(f"{reference} could not be imported"):
        factory = context.load(reference)
    seed_generators()
    with users_code(f"{reference} could not be constructed"):
        if isinstance(factory, torch.nn.Module):
            model = factory
        elif context.has_input("config"):
            model = from_config(factory, context.input("config") / CONFIG, args.args)
        elif hasattr(factory, "config_class") and "config" in inspect.signature(factory).parameters:
            raise ActionError(f'{reference} needs its config.json: add config = ":checkpoint", or a path')
        else:
            model = factory(**args.args)
    if not isinstance(model, torch.nn.Module):
        raise ActionError(f"{reference} returned {type(model).__name__}, not a torch.nn.Module")
    model = unwrapped(model).cpu()
    if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters()):
        model.float()
    notes = load_weights(model, safetensors.torch.load_file(context.input("weights") / "weights.safetensors"))
    return model, notes


def from_config(factory: Any, path: Path, args: dict[str, Any]) -> Any:
    """For a `transformers` class, `args` override the config, as they do in `from_pretrained`."""
    import transformers

    if config_class := getattr(factory, "config_class", None):
        config, rest = config_class.from_pretrained(path.parent, return_unused_kwargs=True, **args)
        return factory(config, **rest)
    if factory.__module__.startswith("transformers.") and hasattr(factory, "from_config"):
        config, rest = transformers.AutoConfig.from_pretrained(
            path.parent, return_unused_kwargs=True, trust_remote_code=False, **args
        )
        # Weights that were stored in half precision are still exported in float32.
        return factory.from_config(config, trust_remote_code=False, dtype=torch.float32, **rest)
    return factory(
        config=transformers.AutoConfig.from_pretrained(path.parent, trust_remote_code=False), **args
    )


def unwrapped(module: torch.nn.Module, is_root: bool = True) -> torch.nn.Module:
    """Without the wrappers whose prefixes the `weights` rule strips."""
    children = dict(module.named_children())
    for wrapped in ("_orig_mod", "_checkpoint_wrapped_module"):
        if wrapped in children:
            return unwrapped(children[wrapped], is_root)
    if is_root and isinstance(module, torch.nn.DataParallel):
        return unwrapped(module.module)
    for name, child in children.items():
        if (inner := unwrapped(child, is_root=False)) is not child:
            setattr(module, name, inner)
    return module
