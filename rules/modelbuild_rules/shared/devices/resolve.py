"""Resolves a step's device with LLVM's help. It imports TVM, so only workers import it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from modelbuild.api import UsageError, suggest
from modelbuild.runtime.api import INSTRUCTION_SETS, Device, linux_on, without_torch
from modelbuild_compiler.target.machine import Machine

with without_torch():
    from modelbuild_compiler.target import llvm


def resolve_device(device: Device, facts: Mapping[str, Any]) -> Device:
    """The device with all that its build file left open. `facts` are the values of its `code_probes`."""
    if device.is_host:
        host = facts["cpu"]
        triple = linux_on(host["architecture"]).name
        device = replace(device, triple=triple, cpu=llvm.host_cpu(), cores=host["cores"])
        # A virtual machine may hide what the processor's name implies, and LLVM may not know a new name.
        implied, present = set(_instruction_sets(replace(device, features=()))), set(host["features"])
        features = [f"+{name}" for name in present - implied] + [f"-{name}" for name in implied - present]
        device = replace(device, features=tuple(sorted(features)))
    else:
        _validate(device)
    return replace(device, instruction_sets=_instruction_sets(device))


def machine_for(device: Device) -> Machine:
    """A resolved device as the compiler takes it."""
    return Machine(device.target.llvm, device.cpu, device.features, device.cores, device.cuda)


def _enabled(device: Device) -> set[str]:
    return llvm.enabled_features(machine_for(device))


def _instruction_sets(device: Device) -> tuple[str, ...]:
    return tuple(sorted(_enabled(device) & INSTRUCTION_SETS[device.architecture].keys()))


def _validate(device: Device) -> None:
    """LLVM itself would only warn, and then generate slow code."""
    name, triple, cpu = device.name, device.triple, device.cpu
    if not llvm.is_known_cpu(cpu, device.target.llvm):
        hint = suggest(cpu, llvm.known_cpus(device.target.llvm))
        raise UsageError(f"[device.{name}]: LLVM has no cpu '{cpu}' for {triple}. {hint}")
    for feature in (signed[1:] for signed in device.features):
        if feature not in _enabled(replace(device, features=(f"+{feature}",))):
            hint = suggest(feature, INSTRUCTION_SETS[device.architecture])
            raise UsageError(f"[device.{name}]: LLVM has no feature '{feature}' for {triple}. {hint}")
