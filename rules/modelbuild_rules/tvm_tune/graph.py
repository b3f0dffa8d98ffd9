"""The step that takes the weights out of a model, so that tuning outlives retraining."""

from modelbuild.api import ActionError, Context
from modelbuild_compiler.feedback import Feedback
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_rules.shared.graphs.files import MODEL
from modelbuild_rules.shared.libraries.parts import GRAPH_FILE, compiler_errors


def extract(context: Context) -> None:
    with compiler_errors():
        graph = split_model(context.input("model") / MODEL).graph
        if Feedback.of(graph).generation:
            raise ActionError(
                'a model with task = "generate" cannot be tuned. Its library needs no `schedules`.'
            )
    # State changes no kernel, and a model is timed without it.
    del graph.metadata_props[:]
    (context.out / GRAPH_FILE).write_bytes(graph.SerializeToString(deterministic=True))
