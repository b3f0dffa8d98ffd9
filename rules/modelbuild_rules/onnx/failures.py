"""Says of a failed export which line of the model it was, why, and what to do."""

import re
import traceback
from collections.abc import Iterator

import torch

from modelbuild.api import ActionError
from modelbuild_rules.onnx.origins import frames_of
from modelbuild_rules.shared.checks.user_errors import is_model_code, log_trace, notes_of, shown_frames

_OUTSIDE = "or return what it is computed from, and do that step in the caller"
#: What the errors and their frames mention, then the cause, and the cure. The first that matches counts.
_KNOWN = (
    (
        r"No ONNX function found for \S*?\b(?P<operator>\w+\.\w+)'",
        "The exporter has no ONNX for the operator {operator}.",
        f"Write it with other operators, {_OUTSIDE}.",
    ),
    (
        r"\.numpy\(\) is not supported|__array__",
        "It hands a tensor to NumPy, and an export records only PyTorch's operators.",
        f"Write it with torch's functions, {_OUTSIDE}.",
    ),
    (
        r"Could not extract specialized integer",
        "It makes a Python number of a tensor's value, which is not known until the model runs.",
        "Keep it a tensor: index, compare or mask with it, and use no int(), range() or .item().",
    ),
    (
        r"Could not guard on data-dependent|DataDependentOutputException",
        "It decides in Python on a tensor's values, and an export records only one way through the code.",
        "Compute both sides and choose with torch.where, or use torch.cond. Remove a check such as `assert`.",
    ),
    (
        r"Cannot access data pointer|no fake impl|data is not allocated",
        "It calls compiled code that the exporter cannot see into.",
        f"Write it with torch's functions, {_OUTSIDE}.",
    ),
)
_USUAL_CURE = (
    f"The model runs in PyTorch, so it is the exporter that fails. Write this another way, {_OUTSIDE}."
)


def export_failure(error: Exception) -> ActionError:
    log_trace(error)
    causes = list(_causes(error))
    if isinstance(causes[-1], ActionError):
        return causes[-1]
    text = "\n".join(line for cause in causes for line in traceback.format_exception(cause, chain=False))
    known = ((re.search(pattern, text), why, cure) for pattern, why, cure in _KNOWN)
    found, why, cure = next((each for each in known if each[0]), (None, "", _USUAL_CURE))
    first_line = f"{type(causes[-1]).__name__}: {causes[-1]}".strip().splitlines()[0]
    lines = [*shown_frames(_frames(causes)), *notes_of(causes[-1])]
    reason = why.format_map(found.groupdict()) if found else first_line
    return ActionError("\n".join(["PyTorch cannot export the model:", *lines, reason, cure]))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _frames(causes: list[BaseException]) -> list[traceback.FrameSummary]:
    """While it traces, the exporter is inside the model. Later it is at a node, which remembers its line."""
    for cause in reversed(causes):
        frames = list(traceback.extract_tb(cause.__traceback__))
        if any(is_model_code(frame) and frame.name == "forward" for frame in frames):
            return frames
    for cause in reversed(causes):
        for frame, _ in reversed(list(traceback.walk_tb(cause.__traceback__))):
            for node in (frame.f_locals.get(name) for name in ("node", "n")):
                if isinstance(node, torch.fx.Node) and node.meta.get("stack_trace"):
                    return frames_of(node.meta["stack_trace"])
    return list(traceback.extract_tb(causes[-1].__traceback__))
