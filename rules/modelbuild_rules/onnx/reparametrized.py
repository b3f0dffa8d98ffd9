"""Computes a plain layer's weight from what weight normalization, spectral normalization or pruning saved."""

import re
from collections.abc import Collection

import torch

Weights = dict[str, torch.Tensor]

_SIGN = re.compile(r"(^|\.)parametrizations\.|(weight|bias)\w*_(orig|g)$")
_TRANSPOSED = (torch.nn.ConvTranspose1d, torch.nn.ConvTranspose2d, torch.nn.ConvTranspose3d)


def fold(model: torch.nn.Module, weights: Weights, wanted: Weights) -> list[str]:
    """Replaces, in `weights`, the parts of each tensor that the model holds whole. Returns those tensors."""
    folded = []
    for key in sorted(wanted.keys() - weights.keys()):
        module, dot, leaf = key.rpartition(".")
        new = f"{module}{dot}parametrizations.{leaf}."
        spare = {name for name in weights if name.startswith((new, f"{key}_")) and name not in wanted}
        for compute, parts in (
            (_normalized, [f"{key}_g", f"{key}_v"]),
            (_normalized, [f"{new}original0", f"{new}original1"]),
            (_spectral, [f"{key}_orig", f"{key}_u", f"{key}_v"]),
            (_spectral, [f"{new}original", f"{new}0._u", f"{new}0._v"]),
            (_pruned, [f"{key}_orig", f"{key}_mask"]),
        ):
            if spare >= set(parts):
                value = compute(model.get_submodule(module), *(weights[name].double() for name in parts))
                if value is not None:
                    weights[key] = value.to(wanted[key].dtype)
                    folded.append(key)
                    for name in parts:
                        del weights[name]
                break
    return folded


def advice(missing: Collection[str], unexpected: Collection[str]) -> str | None:
    """For weights that still do not fit, if a reparametrization is why."""
    if saved := next(filter(_SIGN.search, unexpected), None):
        return (
            f"'{saved}' was saved from a reparametrized layer, and the weight that it stands for is not "
            "known here. Apply the same parametrization in the model, or save the checkpoint after "
            "torch.nn.utils.parametrize.remove_parametrizations."
        )
    if expected := next(filter(_SIGN.search, missing), None):
        return (
            f"'{expected}' belongs to a reparametrized layer, and the weights were saved from a plain one. "
            "Construct the model without weight_norm, spectral_norm or pruning."
        )
    return None


def _normalized(layer: torch.nn.Module, norm: torch.Tensor, direction: torch.Tensor) -> torch.Tensor | None:
    kept = [axis for axis, size in enumerate(norm.shape) if size > 1]
    if norm.dim() not in (0, direction.dim()) or len(kept) > 1:
        return None
    if kept and norm.numel() != direction.shape[kept[0]]:
        return None
    return direction * norm / torch.norm_except_dim(direction, 2, kept[0] if kept else -1)


def _spectral(
    layer: torch.nn.Module, weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor
) -> torch.Tensor | None:
    """In eval mode the saved singular vectors are used as they are."""
    for axis in (int(isinstance(layer, _TRANSPOSED)), *range(weight.dim())):
        if left.shape == weight.shape[axis : axis + 1] and left.numel() * right.numel() == weight.numel():
            return weight / (left @ weight.movedim(axis, 0).reshape(len(left), -1) @ right.flatten())
    return None


def _pruned(layer: torch.nn.Module, weight: torch.Tensor, mask: torch.Tensor) -> torch.Tensor | None:
    return weight * mask if weight.shape == mask.shape else None
