"""Constructors for models that their own libraries assemble while loading. `modelbuild init` names them.

Public: the names in `__all__`, as an `onnx` target's `model`, and their arguments.
"""

from modelbuild_rules.pretrained.sentences import sentence_encoder
from modelbuild_rules.pretrained.vision import torchvision_model

__all__ = ["sentence_encoder", "torchvision_model"]
