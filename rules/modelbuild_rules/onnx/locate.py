"""Finds the first node of an exported graph whose value PyTorch never computes.

Values are matched by content, since PyTorch's eager operations have no names. The exporter splits some
operations into several nodes, so a value without a match is astray only if nothing after it matches again.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from modelbuild_rules.onnx.declared import DeclaredModel
from modelbuild_rules.shared.checks.divergence import parting
from modelbuild_rules.shared.checks.reference import intermediates
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.checks.tolerance import FP32, Difference
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel

_KEPT_VALUES = 2**16


def first_stray_node(source: DeclaredModel, model: OnnxModel, feed: Feed) -> str | None:
    with _Recorder() as recorder:
        source.run(feed)
    values, graph = intermediates(model, feed), model.proto.graph
    sound: set[str] = set()
    stray = None
    for node in reversed(graph.node):
        for name in filter(values.__contains__, node.output):
            if name not in sound and recorder.has_seen(values[name]):
                sound.add(name)
        if sound.intersection(node.output):
            sound.update(walk.reads(node))
        elif any(name in values for name in node.output):
            stray = node
    return parting(stray, "PyTorch computes nothing like its result") if stray else None


class _Recorder(TorchDispatchMode):
    """Keeps an excerpt of every floating-point result of PyTorch's operations."""

    def __init__(self) -> None:
        super().__init__()
        self._by_size: dict[int, list[np.ndarray]] = defaultdict(list)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if torch.is_tensor(tensor) and tensor.is_floating_point() and not tensor.is_nested:
                self._by_size[tensor.numel()].append(_excerpt(tensor.float().numpy(force=True)))
        return result

    def has_seen(self, array: np.ndarray) -> bool:
        excerpt = _excerpt(array)
        # A constant, such as zeros_like(x), matches whatever went wrong before it.
        if excerpt.size > 1 and (excerpt == excerpt[0]).all():
            return False
        return any(not Difference(seen, excerpt).outside(FP32) for seen in self._by_size[array.size])


def _excerpt(array: np.ndarray) -> np.ndarray:
    return array.ravel()[:: (array.size // _KEPT_VALUES) | 1].copy()
