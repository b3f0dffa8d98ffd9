"""A `transformers` encoder, followed by the modules that `sentence-transformers` lists for it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from modelbuild.api import ActionError, suggest

Stage = Callable[[torch.Tensor], torch.Tensor]


def sentence_encoder(
    config: Any, pooling: Sequence[str], stages: Sequence[Mapping[str, Any]] = (), **args: Any
) -> nn.Module:
    """The encoder itself, so that its tensors and outputs keep their names, with one more output."""
    import transformers

    for mode in set(pooling) - _POOLING.keys():
        raise ActionError(f"there is no pooling '{mode}'. {suggest(mode, _POOLING)}")
    # Of a T5 or a BART, only the encoder is used.
    has_decoder = config.is_encoder_decoder or "T5EncoderModel" in str(config.architectures)
    factory = transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel
    config.use_cache = args.pop("use_cache", False)
    encoder = factory.from_config(config, trust_remote_code=False, dtype=torch.float32, **args)
    signature = inspect.signature(encoder.forward)
    functions = [_stage(encoder, **stage) for stage in stages]

    def embed(_: nn.Module, args: Any, kwargs: Any, outputs: Any) -> dict[str, Any]:
        tokens, mask = outputs[0], signature.bind(*args, **kwargs).arguments.get("attention_mask")
        mask = torch.ones_like(tokens[..., :1]) if mask is None else mask.unsqueeze(-1).to(tokens.dtype)
        embedding = torch.cat([_POOLING[mode](tokens, mask) for mode in pooling], -1)
        for function in functions:
            embedding = function(embedding)
        return {**outputs, "sentence_embedding": embedding}

    encoder.register_forward_hook(embed, with_kwargs=True)
    return encoder


def _weighted(tokens: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def _ranked(tokens: torch.Tensor, mask: torch.Tensor, rank: Any) -> torch.Tensor:
    """The token of this rank among those that are no padding, on whichever side that is."""
    return (tokens * mask * (mask.cumsum(1) == rank)).sum(1)


#: Of tokens [batch, sequence, width] and their mask [batch, sequence, 1].
_POOLING: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": lambda tokens, mask: _ranked(tokens, mask, 1),
    "lasttoken": lambda tokens, mask: _ranked(tokens, mask, mask.sum(1, keepdim=True)),
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1),
    "mean": _weighted,
    "mean_sqrt_len_tokens": lambda tokens, mask: _weighted(tokens, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda tokens, mask: _weighted(tokens, mask * mask.cumsum(1)),
}


def _stage(encoder: nn.Module, type: str, name: str = "", **settings: Any) -> Stage:
    """One that has tensors becomes the encoder's module `name`."""
    match type:
        case "Normalize":
            return lambda x: nn.functional.normalize(x, dim=-1)
        case "Truncate":
            return lambda x: x[:, : settings["dimension"]]
        case "Dense":
            module: nn.Module = _Dense(**settings)
        case "LayerNorm":
            module = nn.Sequential()
            module.norm = nn.LayerNorm(settings["dimension"])
        case _:
            raise ActionError(f"a stage is Dense, LayerNorm, Normalize or Truncate, and not '{type}'")
    encoder.add_module(name, module)
    return module


class _Dense(nn.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: str,
        bias: bool = True,
        use_residual: bool = False,
    ) -> None:
        super().__init__()
        # The name comes from a model's files, which must not choose any other callable.
        if activation not in (*nn.modules.activation.__all__, "Identity"):
            raise ActionError(f"torch.nn has no activation '{activation}'")
        self.linear, self.activation = nn.Linear(in_features, out_features, bias), getattr(nn, activation)()
        self.residual = None
        if use_residual:
            is_square = in_features == out_features
            self.residual = nn.Identity() if is_square else nn.Linear(in_features, out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = self.activation(self.linear(x))
        return result if self.residual is None else result + self.residual(x)
