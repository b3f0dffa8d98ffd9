"""What all steps that measure have in common. The rule plans the first, and that one plans the rest."""

from collections.abc import Mapping
from typing import Any

from modelbuild.api import Input, Step
from modelbuild.runtime.api import Device
from modelbuild_rules.shared.contracts import from_json
from modelbuild_rules.shared.devices.needs import code_probes, equipment


def measuring_step(
    name: str, function: str, args: Mapping[str, Any], inputs: Mapping[str, Input], **options: Any
) -> Step:
    device = from_json(Device, args["device"])
    return Step(
        name,
        f"modelbuild_rules.tvm_tune.actions:{function}",
        args=args,
        inputs=inputs,
        tools=("apache-tvm", "apache-tvm-ffi", "numpy", "onnx", "ziglang"),
        code=("modelbuild_compiler", "modelbuild.runtime"),
        machine=code_probes(device),
        preload=("modelbuild_rules.tvm_tune.actions",),
        resources=equipment(device, args["rpc"]),
        # A board's timings do not depend on what this machine does meanwhile.
        **{"exclusive": not args["rpc"], "measured": True, "publish": False, **options},
    )
