"""Finds what a model's `forward` carries from one call to the next, which a graph would freeze."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import torch

from modelbuild.api import ActionError, Context
from modelbuild_rules.onnx.declared import DeclaredModel
from modelbuild_rules.shared.checks.samples import Feed


@dataclass(frozen=True)
class _Held:
    #: `parameter`, `buffer`, `tensor` or `number`.
    kind: str
    name: str


class CarriedState:
    """Runs one feed, another, and the first again. What then differs depends on more than the input.

    So a cache that the first call fills does not count, and nor does a buffer that each call overwrites.
    """

    def __init__(self, model: DeclaredModel, feed: Feed, results: Feed, other: Feed) -> None:
        """`model` has just given `results` for `feed`."""
        self._carried: list[_Held] = []
        first = _snapshot(model)
        try:
            model.run(other)
        except ActionError:
            model.run(feed)
        if (second := _snapshot(model)) != first:
            again = model.run(feed)
            is_repeatable = all(
                np.array_equal(results[name], again[name], equal_nan=True) for name in results
            )
            later = [_snapshot(model)] + [second] * (not is_repeatable)
            self._carried = [held for held in first if any(each.get(held) != first[held] for each in later)]

    def judge(self, context: Context, graph: onnx.GraphProto) -> list[str]:
        """The tensors that have to be state. `graph` holds just those that its outputs depend on."""
        read = {tensor.name for tensor in graph.initializer}
        if frozen := [held for held in self._carried if held.name in read]:
            if parameters := [f"'{held.name}'" for held in frozen if held.kind == "parameter"]:
                raise ActionError(
                    f"forward changes the parameter {', '.join(parameters[:8])}, which its outputs read. "
                    "Only buffers can be state: register it as one, or leave it alone in eval mode."
                )
            return [held.name for held in self._carried if held.kind in ("buffer", "tensor")]
        if numbers := [f"'{held.name}'" for held in self._carried if held.kind == "number"]:
            context.warn(
                f"forward changes {', '.join(numbers[:8])}. If its outputs depend on that, the export is "
                "wrong after the first calls, since it keeps the present value."
            )
        return []


def _snapshot(model: DeclaredModel) -> dict[_Held, object]:
    return {held: _digest(value) if torch.is_tensor(value) else repr(value) for held, value in _values(model)}


def _values(model: DeclaredModel) -> Iterator[tuple[_Held, object]]:
    yield from ((_Held("parameter", name), value) for name, value in model.model.named_parameters())
    yield from ((_Held("buffer", n), value) for n, value in model.model.named_buffers(remove_duplicate=False))
    for prefix, module in model.model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor | int | float):
                kind = "tensor" if torch.is_tensor(value) else "number"
                yield _Held(kind, f"{prefix}.{name}".lstrip(".")), value


def _digest(tensor: torch.Tensor) -> object:
    """Of the values: a tensor's version misses what is written through `.data`."""
    if (
        tensor.is_meta
        or tensor.is_quantized
        or tensor.layout != torch.strided
        or torch.nn.parameter.is_lazy(tensor)
    ):
        return None
    if not tensor.numel():
        return tensor.shape
    flat = tensor.detach().resolve_conj().contiguous().flatten()
    return tensor.shape, zlib.crc32(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy())
