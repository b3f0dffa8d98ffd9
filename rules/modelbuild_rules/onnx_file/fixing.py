"""Turns the inputs that `fix` names into constants."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modelbuild.api import ActionError, suggest
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.checks.signature import InputSpec, input_spec
from modelbuild_rules.shared.graphs import walk


def fixed_values(graph: onnx.GraphProto, fix: Mapping[str, Any]) -> Feed:
    inputs = {value.name: value for value in walk.real_inputs(graph)}
    for name in sorted(fix.keys() - inputs.keys()):
        raise ActionError(f"fix: the model has no input '{name}'. {suggest(name, inputs)}")
    if fix and fix.keys() == inputs.keys():
        raise ActionError("`fix` leaves the model no input")
    return {name: _array(input_spec(inputs[name]), fix[name]) for name in sorted(fix)}


def fix_inputs(graph: onnx.GraphProto, fix: Mapping[str, Any]) -> None:
    # Nodes, since later stages offer initializers as parameters.
    constants = [
        helper.make_node("Constant", [], [name], f"{name}/Constant", value=numpy_helper.from_array(array))
        for name, array in fixed_values(graph, fix).items()
    ]
    if constants:
        walk.keep(graph.input, lambda value: value.name not in fix)
        walk.set_nodes(graph, [*constants, *graph.node])


def _array(spec: InputSpec, value: Any) -> np.ndarray:
    misfit = ActionError(f"fix: '{spec.name}' is {spec}, which cannot hold {value!r}")
    try:
        given = np.array(value)
    except ValueError:
        raise misfit from None
    if given.dtype.kind not in "biuf":
        raise misfit
    with np.errstate(all="ignore"):
        array = given.astype(spec.dtype)
    lost = np.isfinite(array) != np.isfinite(given) if spec.dtype.kind == "f" else array != given
    if not given.ndim and all(isinstance(dim, int) for dim in spec.shape):
        array = np.full([int(dim) for dim in spec.shape], array)
    fits = (isinstance(dim, str) or dim == size for dim, size in zip(spec.shape, array.shape, strict=True))
    if lost.any() or array.ndim != len(spec.shape) or not all(fits):
        raise misfit
    return array
