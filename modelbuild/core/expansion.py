"""Admits the steps that another step added.

They come out of a cache, which others may have written to. So they can run only what the rule itself
named, with nothing that the expanding step did not have.
"""

from typing import Any

from modelbuild.core import digests
from modelbuild.core.errors import ActionError
from modelbuild.core.plans import Result, StepPlan, recipe_of


def admitted(step: Any, parent: StepPlan) -> StepPlan:
    if fault := _fault(step, parent):
        raise ActionError(f"a step that '{parent['name']}' added {fault}")
    return {**step, "expands": parent["expands"], "recipe": digests.of_value(recipe_of(step))}


def could_add(parent: StepPlan, result: Result) -> bool:
    return not any(_fault(step, parent) for step in result.get("expansion", ()))


def _fault(step: Any, parent: StepPlan) -> str | None:
    try:
        return _overreach(step, parent)
    except (TypeError, AttributeError, LookupError):
        return "is malformed"


def _overreach(step: Any, parent: StepPlan) -> str | None:
    if step["function"] not in parent.get("expands", ()) or not isinstance(step["name"], str):
        return f"runs {step['function']}, which is not in its `expands`"
    if any(source[0] not in ("output", "inherited") for source in step.get("inputs", {}).values()):
        return "has an input that is neither Output nor Inherited"
    if any(probe not in parent.get("machine", {}).values() for probe in step.get("machine", {}).values()):
        return "has a probe of its own"
    if not step.get("env", {}).items() <= parent.get("env", {}).items():
        return "has a variable of its own"
    if step.get("user_code") not in (None, parent.get("user_code")):
        return "has user code of its own"
    package = step["function"].partition(":")[0].partition(".")[0]
    if any(
        module.partition(".")[0] != package and module not in parent.get("preload", ())
        for module in step.get("preload", ())
    ):
        return f"preloads a module from outside {package}"
    return None
