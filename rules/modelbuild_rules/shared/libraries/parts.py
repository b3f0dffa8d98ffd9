"""A model parted into its graph and its parameters, which is how the compiler takes it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy

from modelbuild.api import ActionError, Context, suggest
from modelbuild.runtime.api import PARAMETERS_FILE
from modelbuild_compiler.dims import Dims
from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.parameters import all_nodes
from modelbuild_rules.shared.checks.user_errors import log_trace

GRAPH_FILE = "graph.onnx"


def write_parameters(values: Mapping[str, np.ndarray], folder: Path) -> None:
    safetensors.numpy.save_file(dict(values), folder / PARAMETERS_FILE)


def warn_of_unused_dims(context: Context, graph: onnx.ModelProto, dims: Dims) -> None:
    """A size for a dimension that the model has fixed would otherwise be passed over in silence."""
    declared = (*graph.graph.input, *graph.graph.output)
    dynamic = {dim.dim_param for value in declared for dim in value.type.tensor_type.shape.dim} - {""}
    # A length that depends on values may also be bounded under the name of the value that has it.
    results = {name for node in all_nodes(graph.graph) for name in node.output}
    for name in sorted(dims.keys() - dynamic - results):
        hint = suggest(name, dynamic) if dynamic else "The shapes of its inputs are fixed."
        context.warn(f"dims.{name} has no effect, since the model has no such dynamic dimension. {hint}")


@contextmanager
def compiler_errors() -> Iterator[None]:
    """Turns what the compiler says about a model into the step's failure."""
    try:
        yield
    except CompileError as error:
        log_trace(error)
        raise ActionError("\n".join(filter(None, [str(error), error.advice]))) from None
