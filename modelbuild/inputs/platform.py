"""A step's platform: the code, packages, programs and probed facts of the machine that its key covers."""

import sys
from typing import Any

from modelbuild.core.plans import StepPlan
from modelbuild.inputs.observer import Observer

#: The parts of a manifest that `platform_of` gives.
PLATFORM_PARTS = ("code", "tools", "programs", "machine")
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def platform_of(step: StepPlan, observer: Observer) -> dict[str, Any]:
    """The part of a manifest that describes the machine. Any machine that gives the same may run the step."""
    observe, function = observer.observe, step["function"]
    own = () if ".py:" in function else (function.partition(":")[0].partition(".")[0],)
    parts: dict[str, Any] = {
        "code": {name: observe(f"code:{name}") for name in (*own, *step.get("code", ()))}
    }
    if "tools" in step or "user_code" in step:
        parts["tools"] = {
            "python": PYTHON,
            **{name: observe(f"package:{name}") for name in step.get("tools", ())},
        }
    if "programs" in step:
        parts["programs"] = {name: observe(f"program:{name}") for name in step["programs"]}
    if "machine" in step:
        parts["machine"] = {name: observer.probe(call) for name, call in step["machine"].items()}
    return parts
