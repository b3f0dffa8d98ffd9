"""What `modelbuild doctor` says that this machine lacks for tuning. Nothing here imports TVM."""

from collections.abc import Mapping
from typing import Any

from modelbuild.api import Finding
from modelbuild_rules.tvm_tune.steps import SurveyArguments


def survey(args: Mapping[str, Any]) -> list[Finding]:
    given = SurveyArguments.parse(args)
    device = given.device
    if given.rpc or not device.obstacle():
        return []
    problem = f"this machine cannot time kernels for {device.name}, so only stored schedules can be used"
    return [Finding(problem, f'set rpc = "HOST:PORT" in [device.{device.name}], or import its schedules')]
