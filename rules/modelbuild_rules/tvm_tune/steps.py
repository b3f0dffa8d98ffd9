"""What all steps that measure have in common. The rule plans the first, and that one plans the rest."""

from collections.abc import Mapping
from typing import Any

from modelbuild.api import Input, Probe, Step

_HOST = {"cpu": Probe("modelbuild_rules.shared.devices.probes:host")}


def measuring_step(
    name: str, function: str, args: Mapping[str, Any], inputs: Mapping[str, Input], **options: Any
) -> Step:
    device = args["device"]
    equipment = [f"board:{device['name']}"] if args["rpc"] else ["gpu"] if device.get("cuda") else []
    return Step(
        name,
        f"modelbuild_rules.tvm_tune.actions:{function}",
        args=args,
        inputs=inputs,
        tools=("apache-tvm", "apache-tvm-ffi", "numpy", "onnx", "ziglang"),
        code=("modelbuild_compiler", "modelbuild.runtime"),
        machine=_HOST if device["name"] == "host" else {},
        preload=("modelbuild_rules.tvm_tune.actions",),
        resources=equipment,
        # A board's timings do not depend on what this machine does meanwhile.
        **{"exclusive": not args["rpc"], "measured": True, "publish": False, **options},
    )
