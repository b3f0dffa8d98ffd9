"""What `modelbuild doctor` says that this machine lacks for a library. Nothing here imports TVM."""

import socket
from collections.abc import Mapping
from typing import Any

from modelbuild.api import Finding
from modelbuild.runtime.api import Device
from modelbuild_rules.tvm_library.execution import unrunnable
from modelbuild_rules.tvm_library.steps import RunArguments

_PATIENCE_SECONDS = 3


def check(args: Mapping[str, Any]) -> list[Finding]:
    run = RunArguments.parse(args)
    device = run.device
    if run.board:
        return _board(device.name, run.board)
    lack = unrunnable(device, run.gpu_code == "source")
    if not lack or not (lack.install or device.cuda):
        return []
    problem = f'libraries for {device.name} get verified = "no": {lack.reason}'
    return [Finding(problem, lack.install or _use_a_board(device), fatal=False)]


def latency(args: Mapping[str, Any]) -> list[Finding]:
    run = RunArguments.parse(args)
    if run.board or not (obstacle := run.device.obstacle(run.gpu_code == "source")):
        return []
    problem = f"check.max_latency_ms cannot be measured for {run.device.name}: {obstacle}"
    return [Finding(problem, f"{_use_a_board(run.device)}, or remove the limit")]


def _use_a_board(device: Device) -> str:
    return f"build on such a device, or give [device.{device.name}] the `rpc` address of one"


def _board(name: str, address: str) -> list[Finding]:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _PATIENCE_SECONDS).close()
    except OSError as error:
        fix = f"start TVM's RPC server on it, or remove `rpc` from [device.{name}]"
        return [Finding(f"the board of {name} does not answer at {address}: {error.strerror or error}", fix)]
    return []
