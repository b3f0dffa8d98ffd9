"""A generating model as a function: tokens and caches in, the last logits and longer caches out."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer
from transformers.masking_utils import sdpa_mask

from modelbuild.api import ActionError
from modelbuild_rules.shared.checks.user_errors import users_code

#: Attention as the one ONNX operator, for the models that let their caller supply it.
FUSED, EAGER = "modelbuild", "eager"


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    mask = attention_mask
    if position_bias is not None:
        mask = position_bias if mask is None else torch.where(mask, position_bias, -torch.inf)
    result = torch.onnx.ops.attention(query, key, value, mask, scale=scaling, softcap=softcap or 0.0)[0]
    return result.transpose(1, 2), None


def _mask(**options: Any) -> torch.Tensor | None:
    return sdpa_mask(**{**options, "allow_is_causal_skip": False})


AttentionInterface.register(FUSED, _attention)
AttentionMaskInterface.register(FUSED, _mask)


class _LastPosition(torch.nn.Module):
    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden[:, -1:]


class Decoder(torch.nn.Module):
    """`forward` takes any source, then the tokens, then each layer's keys and values."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        if not hasattr(model, "can_generate") or not model.can_generate():
            raise ActionError(
                f'task = "generate" needs a `transformers` model with a language-model head, and '
                f"{type(model).__name__} is none. Set `model` to transformers:AutoModelForCausalLM, "
                "AutoModelForSeq2SeqLM or AutoModelForSpeechSeq2Seq."
            )
        self.model = model
        self.source: str | None = model.main_input_name if model.config.is_encoder_decoder else None
        self.tokens = "decoder_input_ids" if self.source else "input_ids"
        self._cache = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        model.last_position = _LastPosition()
        self.use_attention(EAGER)

    def use_attention(self, name: str) -> None:
        for module in self.model.modules():
            if hasattr(getattr(module, "config", None), "_attn_implementation"):
                module.config._attn_implementation = name

    def whole(self, *inputs: torch.Tensor) -> torch.Tensor:
        """The logits after every token, with no cache."""
        with users_code("the model fails in PyTorch"), torch.no_grad():
            return self.model(**self._named(inputs), use_cache=False).logits

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        named = self._named(inputs)
        past, cache = inputs[len(named) :], DynamicCache()
        for keys, values in zip(past[::2], past[1::2], strict=True):
            for each in keys, values:
                torch._check(each.shape[2] == past[0].shape[2])
            cache.layers.append(layer := DynamicLayer())
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        named[self._cache] = EncoderDecoderCache(cache, DynamicCache()) if self.source else cache
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, given: self.model.last_position(given[0])):
            logits = self.model(**named, use_cache=True).logits
        if not cache.layers or not all(getattr(layer.keys, "ndim", 0) == 4 for layer in cache.layers):
            raise ActionError(
                f"{type(self.model).__name__} keeps something other than keys and values between tokens, "
                "and only attention's caches are supported"
            )
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    def _named(self, inputs: Sequence[torch.Tensor]) -> dict[str, Any]:
        return dict(zip(filter(None, (self.source, self.tokens)), inputs, strict=False))
