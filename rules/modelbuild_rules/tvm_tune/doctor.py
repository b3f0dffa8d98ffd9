"""What `modelbuild doctor` says that this machine lacks for tuning. Nothing here imports TVM."""

from collections.abc import Mapping
from typing import Any

from modelbuild.api import Finding
from modelbuild.runtime.api import Device
from modelbuild_rules.shared.contracts import from_json


def survey(args: Mapping[str, Any]) -> list[Finding]:
    device = from_json(Device, args["device"])
    if args["rpc"] or not device.obstacle():
        return []
    problem = f"this machine cannot time kernels for {device.name}, so only stored schedules can be used"
    return [Finding(problem, f'set rpc = "HOST:PORT" in [device.{device.name}], or import its schedules')]
