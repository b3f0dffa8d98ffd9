"""The line of the model behind each node. They stay out of the graph, so moving one recompiles nothing."""

import re
import traceback

import onnx

from modelbuild_rules.shared.checks.user_errors import shown_frames
from modelbuild_rules.shared.graphs import walk

_STACK = "pkg.torch.onnx.stack_trace"


def frames_of(stack: str) -> list[traceback.FrameSummary]:
    """Of a stack that the exporter recorded as text."""
    found = re.findall(r'File "(.+)", line (\d+), in (\S+)', stack)
    return [traceback.FrameSummary(file, int(line), name) for file, line, name in found]


def origins_of(graph: onnx.GraphProto) -> dict[str, str]:
    """By the names of nodes."""
    stacks = {
        node.name: entry.value
        for node in walk.all_nodes(graph)
        for entry in node.metadata_props
        if entry.key == _STACK and node.op_type != "Constant"
    }
    lines = {stack: "\n".join(shown_frames(frames_of(stack), 1)) for stack in set(stacks.values())}
    return {name: lines[stack] for name, stack in stacks.items() if lines[stack]}
