"""What `init --task generate` needs of a model, and the sizes of its libraries."""

from collections.abc import Mapping
from typing import Any

import torch

from modelbuild.api import UsageError, suggest
from modelbuild_compiler.feedback import CONTEXT, SOURCE, TOKENS
from modelbuild_rules.cli.init import pretrained
from modelbuild_rules.cli.init.steps import ModuleResults


def sized(model: torch.nn.Module, dims: Mapping[str, int]) -> ModuleResults:
    """The rule finds the inputs itself, so nothing has to be run."""
    if not pretrained.is_pretrained(model) or not model.can_generate():
        raise UsageError(
            f"{type(model).__name__} does not generate. Leave out --task, or name a class of `transformers` "
            "that has a language-model head, such as --model transformers:AutoModelForCausalLM."
        )
    ranges = pretrained.ranges(model, {}, None)
    has_encoder = model.config.is_encoder_decoder
    sizes: dict[str, Any] = {CONTEXT: ranges["decoder_sequence"].max}
    if has_encoder and model.main_input_name == "input_ids":
        sizes[SOURCE] = ranges["sequence"].max
    for name in dims.keys() - {*sizes, TOKENS}:
        raise UsageError(
            f"--dim: this generator has no dimension '{name}'. {suggest(name, [*sizes, TOKENS])}"
        )
    sizes |= dims
    held = "what it writes" if has_encoder else "a prompt and what follows it"
    source = f", and {sizes[SOURCE]} for what it reads" if SOURCE in sizes else ""
    note = (
        f"A library has room for {sizes[CONTEXT]} tokens of {held}{source}. To change that, edit its `dims`."
    )
    return ModuleResults(
        dims=sizes, sample_dims={}, notes=[note], inputs=[], main_input=model.main_input_name
    )
