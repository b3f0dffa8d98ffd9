"""Modules that stand in for those of a model that is stored as a graph, so that its names survive export."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from modelbuild.api import ActionError


class Holder(torch.nn.Module):
    """Holds a stored module's tensors. The exporter names an operation after the module that calls it."""

    def forward(self, operation: Callable[[], Any]) -> Any:
        return operation()


def holder_at(root: torch.nn.Module, path: str) -> torch.nn.Module:
    for name in filter(None, path.split(".")):
        root = root._modules.setdefault(name, Holder())
    return root


def adopt_tensors(root: torch.nn.Module, stored: torch.nn.Module) -> None:
    """Gives `root` the parameters and buffers of `stored` under the same names, sharing their memory."""
    persistent = stored.state_dict().keys()
    for key, tensor in stored.named_parameters(remove_duplicate=False):
        path, _, name = key.rpartition(".")
        holder_at(root, path)._parameters[name] = torch.nn.Parameter(tensor.detach(), requires_grad=False)
    for key, tensor in stored.named_buffers(remove_duplicate=False):
        path, _, name = key.rpartition(".")
        holder_at(root, path).register_buffer(name, tensor, persistent=key in persistent)


def refuse_training(operator: str, arguments: Mapping[str, Any]) -> None:
    """A trace has its mode written into each operation, where `eval()` cannot reach it."""
    is_training = arguments.get("train") is True or arguments.get("training") is True
    if is_training and (arguments.get("p") or arguments.get("running_mean") is not None):
        raise ActionError(
            f"the stored model runs {operator} in training mode. "
            "Call model.eval() before tracing or exporting it, and save it again."
        )
