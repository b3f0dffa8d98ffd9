"""What `modelbuild doctor` says that this machine lacks for a library. Nothing here imports TVM."""

import socket
from collections.abc import Mapping
from typing import Any

from modelbuild.api import Finding
from modelbuild.runtime.api import Device
from modelbuild_rules.shared.toolchain import emulator, tvm_runtime
from modelbuild_rules.tvm_library.steps import RunArguments

_PATIENCE_SECONDS = 3


def check(args: Mapping[str, Any]) -> list[Finding]:
    run = RunArguments.parse(args)
    device, architecture = run.device, run.device.architecture
    if run.board:
        return _board(device.name, run.board)
    unverified = f'libraries for {device.name} get verified = "no"'
    if device.cuda:
        obstacle = device.obstacle()
        return [Finding(f"{unverified}: {obstacle}", _use_a_board(device), fatal=False)] if obstacle else []
    if not device.is_foreign:
        return []
    if emulator.find(architecture) is None:
        problem = f"no emulator for {architecture}: {unverified}"
        return [Finding(problem, emulator.install_command(architecture), fatal=False)]
    if not tvm_runtime.is_fetched(architecture):
        problem = f"TVM's runtime for {architecture} is not fetched yet"
        return [Finding(problem, "build once with a package index in pip's reach (100 MB)", fatal=False)]
    return []


def latency(args: Mapping[str, Any]) -> list[Finding]:
    run = RunArguments.parse(args)
    if run.board or not (obstacle := run.device.obstacle()):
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
