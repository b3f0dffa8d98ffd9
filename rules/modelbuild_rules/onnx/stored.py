"""Loads a TorchScript or `.pt2` file. Either can hold code, so only a target's `model` is ever loaded."""

from pathlib import Path

import torch

from modelbuild.api import ActionError, Context
from modelbuild_rules.onnx.construct import construct
from modelbuild_rules.onnx.declared import DeclaredModel
from modelbuild_rules.onnx.exported import Exported
from modelbuild_rules.onnx.steps import STORED, ExportArguments, LoadingResults
from modelbuild_rules.onnx.torchscript import Scripted
from modelbuild_rules.shared.checkpoints.reader import stored_model_kind
from modelbuild_rules.shared.checks.user_errors import seed_generators, users_code


def model_of(context: Context) -> tuple[DeclaredModel, LoadingResults | None]:
    """The target's model in eval mode, whether it is stored or has to be constructed."""
    if not context.has_input(STORED):
        return construct(context)
    args = ExportArguments.of(context)
    seed_generators()
    model = load_stored(context.input(STORED))
    return DeclaredModel(model, [spec.name for spec in args.inputs], args.outputs).eval(), None


def load_stored(path: Path) -> torch.nn.Module:
    if not (kind := stored_model_kind(path)):
        raise ActionError(
            f"{path.name} is neither TorchScript nor a program of torch.export, so it holds no model's "
            'code. Make it a `checkpoint`, and name the class, as in model = "net.py:Net".'
        )
    with users_code(f"{path.name} could not be loaded as {kind}"), path.open("rb") as file:
        if kind == "TorchScript":
            return Scripted(torch.jit.load(file, map_location="cpu"))
        return Exported(torch.export.load(file))
