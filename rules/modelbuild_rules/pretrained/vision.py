"""torchvision's models that stand on a backbone."""

from typing import Any

import torch


def torchvision_model(name: str, **args: Any) -> torch.nn.Module:
    """Left to itself, the builder would download a backbone's weights, and a build file cannot say None."""
    import torchvision

    return torchvision.models.get_model(name, weights_backbone=None, **args)
