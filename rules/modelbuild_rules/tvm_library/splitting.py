"""The step that parts a model into its graph and its parameters, so that compiling outlives retraining."""

from modelbuild.api import Context
from modelbuild_compiler.errors import UnsupportedOperators
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.frontend.support import unsupported_nodes
from modelbuild_rules.shared.graphs.files import MODEL
from modelbuild_rules.shared.libraries.parts import GRAPH_FILE, compiler_errors, write_parameters


def split(context: Context) -> None:
    with compiler_errors():
        parts = split_model(context.input("model") / MODEL)
        if unsupported := unsupported_nodes(parts.graph):
            raise UnsupportedOperators(unsupported)
    (context.out / GRAPH_FILE).write_bytes(parts.graph.SerializeToString(deterministic=True))
    write_parameters(parts.values, context.out)
