"""The fake quantizers of quantization-aware training, exported as QuantizeLinear and DequantizeLinear."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

_OPSET = 18


def freeze_fake_quantizers(model: torch.nn.Module) -> None:
    """`eval()` leaves observers on, and then every call would move the scales that were learned."""
    for module in filter(_is_fake_quantizer, model.modules()):
        for switch in ("observer_enabled", "static_enabled"):
            getattr(module, switch, torch.zeros(1)).zero_()
        module.forward = partial(_forward, module, module.forward, bool(module.fake_quant_enabled))


def resized_on_loading(model: torch.nn.Module) -> set[str]:
    """The keys of buffers that take their shapes from the checkpoint, as per-channel scales do."""
    return {
        key
        for name, module in model.named_modules(remove_duplicate=False)
        if _is_fake_quantizer(module)
        for key, _ in module.named_buffers(name)
    }


def advice(unexpected: Collection[str]) -> str | None:
    """For weights that do not fit, if it is because the model lacks their quantizers."""
    if not any(key.endswith("fake_quant_enabled") for key in unexpected):
        return None
    return (
        "The checkpoint is from quantization-aware training. To keep its scales, let `model` return the "
        "model as it was trained: fused, with the same qconfig, and after prepare_qat."
    )


def _is_fake_quantizer(module: torch.nn.Module) -> bool:
    """By what it holds, since torch and torchao each have their classes."""
    parts = ("fake_quant_enabled", "scale", "zero_point", "quant_min", "quant_max")
    return all(hasattr(module, name) for name in parts) and not getattr(module, "is_dynamic", False)


def _forward(module: Any, own: Callable[..., torch.Tensor], is_on: bool, x: torch.Tensor) -> torch.Tensor:
    if not torch.compiler.is_exporting():
        return own(x)
    if not is_on:
        return x
    low, high, is_per_channel = module.quant_min, module.quant_max, module.scale.numel() > 1
    shape = [-1 if axis == module.ch_axis else 1 for axis in range(x.dim())] if is_per_channel else []
    scale, zero = (
        module.scale.reshape(shape),
        module.zero_point.float().round().clamp(low, high).reshape(shape),
    )
    dtype = torch.int8 if low < 0 else torch.uint8
    limits = torch.iinfo(dtype)
    if low < limits.min or high > limits.max:
        return ((x / scale).round() + zero).clamp(low, high).sub(zero) * scale
    if (low, high) != (limits.min, limits.max):
        x = torch.minimum(torch.maximum(x, (low - zero) * scale), (high - zero) * scale)
    grid = [part.flatten() if is_per_channel else part for part in (scale, zero.to(dtype))]
    along = {"axis": module.ch_axis} if is_per_channel else {}
    node = partial(torch.onnx.ops.symbolic, attrs=along, shape=x.shape, version=_OPSET)
    return node("DequantizeLinear", [node("QuantizeLinear", [x, *grid], dtype=dtype), *grid], dtype=x.dtype)
