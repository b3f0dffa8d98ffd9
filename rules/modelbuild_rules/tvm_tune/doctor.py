"""What `modelbuild doctor` says that this machine lacks for tuning. Nothing here imports TVM."""

from collections.abc import Mapping
from typing import Any

from modelbuild.api import Finding
from modelbuild.runtime import gpu, processor


def survey(args: Mapping[str, Any]) -> list[Finding]:
    device, here = args["device"], processor.architecture()
    foreign = not device.get("triple", here).startswith(here)
    if args["rpc"] or not (foreign or (device.get("cuda") and gpu.obstacle(device["cuda"]))):
        return []
    problem = f"this machine cannot time kernels for {device['name']}, so only stored schedules can be used"
    return [Finding(problem, f'set rpc = "HOST:PORT" in [device.{device["name"]}], or import its schedules')]
