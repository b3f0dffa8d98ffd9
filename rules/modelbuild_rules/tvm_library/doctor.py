"""What `modelbuild doctor` says that this machine lacks for a library. Nothing here imports TVM."""

import socket
from collections.abc import Mapping
from typing import Any

from modelbuild.api import Finding
from modelbuild.runtime import gpu, processor
from modelbuild_rules.shared.toolchain import emulator, tvm_runtime

_PATIENCE_SECONDS = 3


def check(args: Mapping[str, Any]) -> list[Finding]:
    device = args["device"]
    if "board" in args:
        return _board(device["name"], args["board"])
    unverified = f'libraries for {device["name"]} get verified = "no"'
    if "cuda" in device:
        obstacle = _obstacle(device)
        return [Finding(f"{unverified}: {obstacle}", _use_a_board(device), fatal=False)] if obstacle else []
    if not (architecture := _foreign_architecture(device)):
        return []
    if emulator.find(architecture) is None:
        problem = f"no emulator for {architecture}: {unverified}"
        return [Finding(problem, emulator.install_command(architecture), fatal=False)]
    if not tvm_runtime.is_fetched(architecture):
        problem = f"TVM's runtime for {architecture} is not fetched yet"
        return [Finding(problem, "build once with a package index in pip's reach (100 MB)", fatal=False)]
    return []


def latency(args: Mapping[str, Any]) -> list[Finding]:
    device = args["device"]
    if "board" in args or not (obstacle := _obstacle(device)):
        return []
    problem = f"check.max_latency_ms cannot be measured for {device['name']}: {obstacle}"
    return [Finding(problem, f"{_use_a_board(device)}, or remove the limit")]


def _foreign_architecture(device: Mapping[str, Any]) -> str | None:
    architecture = device.get("triple", processor.architecture()).partition("-")[0]
    return None if architecture == processor.architecture() else architecture


def _obstacle(device: Mapping[str, Any]) -> str | None:
    if architecture := _foreign_architecture(device):
        return f"it is for {architecture}, and this machine is {processor.architecture()}"
    return gpu.obstacle(device["cuda"]) if "cuda" in device else None


def _use_a_board(device: Mapping[str, Any]) -> str:
    return f"build on such a device, or give [device.{device['name']}] the `rpc` address of one"


def _board(name: str, address: str) -> list[Finding]:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _PATIENCE_SECONDS).close()
    except OSError as error:
        fix = f"start TVM's RPC server on it, or remove `rpc` from [device.{name}]"
        return [Finding(f"the board of {name} does not answer at {address}: {error.strerror or error}", fix)]
    return []
