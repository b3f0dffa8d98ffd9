"""Whatever graph a test builds for a CPU, NVRTC compiles for a GPU too."""

from compiler.graphs import compile_model, machine_for, platform
from modelbuild_compiler.feedback import Feedback

_compiled = set()


def compile_for_cuda(graph, dims):
    """Once for each graph of a `SplitModel`. Generators are refused."""
    if (key := hash(graph.SerializeToString())) not in _compiled and not Feedback.of(graph).generation:
        _compiled.add(key)
        compile_model(graph, machine_for(platform("cuda-sm80")), dims)
