"""Shapes that a model's input might have, judged by its first layer."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

#: By the number of spatial axes, the most common first.
_SIDES = {
    1: (128, 256, 512, 1024, 16000, 64, 32, 100, 1000),
    2: (224, 32, 28, 64, 96, 128, 256, 299, 48, 112, 160, 384, 512, 16, 8),
    3: (32, 64, 96, 16, 128, 8),
}


@dataclass(frozen=True)
class Guess:
    shape: list[int | str]
    dtype: str = "float32"
    #: A shape that a model would also accept if its layers did not fix the size.
    other: list[int | str] | None = None


def required_parameters(model: nn.Module) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    return [
        p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def for_first_weights(model: nn.Module) -> Iterator[Guess]:
    """For a model that is stored as a graph, and has tensors but no layers."""
    firsts = {weight.dim(): weight for weight in reversed([*model.parameters()])}
    for weight in (each for each in model.parameters() if each.dim() > 1 and firsts[each.dim()] is each):
        if weight.dim() == 2:
            yield from _for_layer(nn.Linear(weight.shape[1], 1))
            yield from _for_layer(nn.Embedding(1, 1))
        elif weight.dim() <= 5:
            yield from _for_layer((nn.Conv1d, nn.Conv2d, nn.Conv3d)[weight.dim() - 3](weight.shape[1], 1, 1))
    # A frozen one has not even those.
    for channels in (3, 1) if not firsts else ():
        yield from _for_layer(nn.Conv2d(channels, 1, 1))


def for_first_layer(model: nn.Module) -> Iterator[Guess]:
    """Layers are usually declared in the order that they run, but not always, so each kind gets a turn."""
    seen: set[type] = set()
    for layer in model.modules():
        if type(layer) not in seen:
            seen.add(type(layer))
            yield from _for_layer(layer)


def _for_layer(layer: nn.Module) -> Iterator[Guess]:
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        axes, front = len(layer.kernel_size), ["batch", layer.in_channels]
        for side in _SIDES[axes]:
            yield Guess([*front, *[side] * axes], other=[*front, *[side * 2] * axes])
    elif isinstance(layer, nn.Embedding):
        yield Guess(["batch", "sequence"], "int64")
    elif isinstance(layer, nn.RNNBase):
        yield Guess(["batch", 16, layer.input_size], other=["batch", 32, layer.input_size])
    elif isinstance(layer, nn.Linear):
        yield Guess(["batch", layer.in_features])
        yield Guess(["batch", 16, layer.in_features], other=["batch", 32, layer.in_features])
