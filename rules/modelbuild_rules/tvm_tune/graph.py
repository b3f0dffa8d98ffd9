"""The step that takes the weights out of a model, so that tuning outlives retraining."""

from modelbuild.api import Context
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_rules.shared.graphs.files import MODEL
from modelbuild_rules.shared.libraries.parts import GRAPH_FILE, compiler_errors


def extract(context: Context) -> None:
    with compiler_errors():
        graph = split_model(context.input("model") / MODEL).graph
    (context.out / GRAPH_FILE).write_bytes(graph.SerializeToString(deterministic=True))
