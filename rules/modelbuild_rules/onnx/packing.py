"""Packed sequences, whose shapes depend on their lengths, so that PyTorch cannot trace them.

While a model is traced, a packed sequence stays padded and carries its lengths. A recurrent layer that is
given one becomes ONNX's operator, which takes them.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils import rnn

#: For each of PyTorch's modes: ONNX's operator, its order of PyTorch's gates, and its attributes.
_CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "LSTM": ("LSTM", [0, 3, 1, 2], {}),
    "GRU": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "RNN_TANH": ("RNN", [0], {}),
    "RNN_RELU": ("RNN", [0], {}),
}
_INSTEAD = "Work on the padded tensor instead, before packing or after unpacking, with a mask of the lengths."


@dataclass(frozen=True)
class _Packed:
    #: [steps, batch, ...]
    padded: torch.Tensor
    lengths: torch.Tensor

    def __getattr__(self, name: str) -> Any:
        if name in rnn.PackedSequence._fields:
            raise ValueError(
                f"the `{name}` of what pack_padded_sequence gives cannot be exported. {_INSTEAD}"
            )
        raise AttributeError(name)

    def __getitem__(self, position: int) -> Any:
        return getattr(self, rnn.PackedSequence._fields[position])


@contextmanager
def traceable_packing() -> Iterator[None]:
    """Users import these functions by name, so they are replaced wherever a module holds them."""
    stand_ins = {id(rnn.pack_padded_sequence): _pack, id(rnn.pad_packed_sequence): _unpack}
    with ExitStack() as stack:

        def replace(owner: object, name: str, stand_in: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, stand_in)

        for module in list(sys.modules.values()):
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if id(value) in stand_ins:
                    replace(module, name, stand_ins[id(value)])
        for layer in (nn.LSTM, nn.GRU, nn.RNN):
            replace(layer, "forward", _taking_packed(layer.forward))
        yield


def _pack(
    input: torch.Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> _Packed:
    return _Packed(input.transpose(0, 1) if batch_first else input, torch.as_tensor(lengths).long())


def _unpack(
    sequence: _Packed, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    padded, lengths = sequence.padded, sequence.lengths
    steps = padded.shape[0]
    inside = torch.arange(steps)[:, None] < lengths
    padded = torch.where(inside[(..., *[None] * (padded.ndim - 2))], padded, padding_value)
    if total_length is None:
        longest: Any = lengths.max().item()
        torch._check(longest >= 1)
        torch._check(longest <= steps)
        padded = padded[:longest]
    elif total_length != steps:
        padded = nn.functional.pad(
            padded, [0, 0] * (padded.ndim - 1) + [0, total_length - steps], value=padding_value
        )
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _taking_packed(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def replacement(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
        return _recurrent(self, input, hx) if isinstance(input, _Packed) else forward(self, input, hx)

    return replacement


def _recurrent(module: nn.RNNBase, given: _Packed, first: Any) -> tuple[_Packed, Any]:
    if module.proj_size:
        raise ValueError(f"an LSTM with proj_size cannot be exported after pack_padded_sequence. {_INSTEAD}")
    (operator, gates, attributes), x, hidden = _CELLS[module.mode], given.padded, module.hidden_size
    ways, (steps, batch, _) = ["", "_reverse"][: 1 + module.bidirectional], x.shape
    attributes = attributes | {
        "hidden_size": hidden,
        "direction": ("forward", "bidirectional")[len(ways) - 1],
    }
    if module.mode == "RNN_RELU":
        attributes["activations"] = ["Relu"] * len(ways)
    count = 1 + (operator == "LSTM")
    firsts = [] if first is None else list(first) if count == 2 else [first]

    def stacked(name: str) -> torch.Tensor:
        parts = (getattr(module, name + way).split(hidden) for way in ways)
        return torch.stack([torch.cat([each[gate] for gate in gates]) for each in parts])

    lasts = []
    for layer in range(module.num_layers):
        weights = [stacked(f"weight_{side}_l{layer}") for side in ("ih", "hh")]
        biases = (
            torch.cat([stacked(f"bias_{side}_l{layer}") for side in ("ih", "hh")], 1) if module.bias else None
        )
        states = [each[layer * len(ways) : (layer + 1) * len(ways)] for each in firsts]
        x, *last = torch.onnx.ops.symbolic_multi_out(
            operator,
            [x, *weights, biases, given.lengths.int(), *states],
            attributes,
            dtypes=[x.dtype] * (1 + count),
            shapes=[[steps, len(ways), batch, hidden], *[[len(ways), batch, hidden]] * count],
        )
        x = x.transpose(1, 2).reshape(steps, batch, len(ways) * hidden)
        lasts.append(last)
    finals = tuple(torch.cat(each) for each in zip(*lasts, strict=True))
    return _Packed(x, given.lengths), finals if count == 2 else finals[0]
