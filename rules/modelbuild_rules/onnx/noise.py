"""Measures how far rounding alone moves a PyTorch model's outputs, as `checks.noise` does for a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from modelbuild_rules.onnx.declared import DeclaredModel
from modelbuild_rules.shared.checks.noise import SUM_EPSILONS
from modelbuild_rules.shared.checks.samples import Feed

_SUMS = {"addmm", "addmv", "baddbmm", "bmm", "convolution", "dot", "mean", "mkldnn_rnn_layer", "mm", "mv"}
_SUMS |= {"_scaled_dot_product_flash_attention_for_cpu", "native_group_norm", "native_layer_norm"}
_PERIODIC = {"cos", "sin", "tan"}


def rerun(model: DeclaredModel, feeds: Sequence[Feed]) -> list[Feed]:
    with _Disturbance():
        return [model.run(feed) for feed in feeds]


class _Disturbance(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if name in _PERIODIC and torch.is_tensor(args[0]):
            args = (
                self._disturb(args[0].clone() if args[0].is_floating_point() else args[0].float(), 1),
                *args[1:],
            )
        result = function(*args, **(kwargs or {}))
        if name in _SUMS:
            self._disturb(result[0] if isinstance(result, tuple) else result, SUM_EPSILONS)
        return result

    def _disturb(self, value: torch.Tensor, epsilons: int) -> torch.Tensor:
        if value.is_floating_point():
            bound, size = epsilons * torch.finfo(value.dtype).eps, value.abs()
            value += (size + size.mean()) * torch.empty_like(value).uniform_(
                -bound, bound, generator=self._random
            )
        return value
