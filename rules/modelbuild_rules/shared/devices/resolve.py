"""Resolves a step's device with LLVM's help. Only workers that compile import it."""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm.target import Target, codegen

from modelbuild.api import UsageError, suggest
from modelbuild.runtime.manifest import Platform
from modelbuild.runtime.processor import INSTRUCTION_SETS
from modelbuild_compiler.target.machine import Machine


def resolve_device(device: Mapping[str, Any], facts: Mapping[str, Any]) -> Platform:
    """`device` is a `Device.argument()`, and `facts` are the values of its `probes()`."""
    if "triple" in device:
        triple, cpu, cores = device["triple"], device["cpu"], device["cores"]
        features = tuple(device.get("features", ()))
        _validate(device["name"], triple, cpu, features)
    else:
        host = facts["cpu"]
        triple, cpu, cores = f"{host['architecture']}-linux-gnu", codegen.llvm_get_system_cpu(), host["cores"]
        # A virtual machine may hide what the processor's name implies, and LLVM may not know a new name.
        implied, present = set(_instruction_sets(triple, cpu, ())), set(host["features"])
        features = tuple(sorted([f"+{n}" for n in present - implied] + [f"-{n}" for n in implied - present]))
    needed = _instruction_sets(triple, cpu, features)
    return Platform(device["name"], triple, cpu, features, cores, device["glibc"], needed, device.get("cuda"))


def machine_for(platform: Platform) -> Machine:
    """The platform as the compiler takes it."""
    return Machine(platform.triple, platform.cpu, platform.features, platform.cores, platform.cuda)


def _enabled(triple: str, cpu: str, features: Sequence[str]) -> set[str]:
    target = Target({"kind": "llvm", "mtriple": triple, "mcpu": cpu, "mattr": list(features)})
    return set(codegen.llvm_get_cpu_features(target))


def _instruction_sets(triple: str, cpu: str, features: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted(_enabled(triple, cpu, features) & INSTRUCTION_SETS[triple.partition("-")[0]].keys()))


def _validate(name: str, triple: str, cpu: str, features: Sequence[str]) -> None:
    """LLVM itself would only warn, and then generate slow code."""
    known = [str(name) for name in codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": triple}))]
    if not codegen.llvm_is_valid_cpu(cpu, triple):
        raise UsageError(f"[device.{name}]: LLVM has no cpu '{cpu}' for {triple}. {suggest(cpu, known)}")
    for feature in (signed[1:] for signed in features):
        if feature not in _enabled(triple, cpu, [f"+{feature}"]):
            hint = suggest(feature, INSTRUCTION_SETS[triple.partition("-")[0]])
            raise UsageError(f"[device.{name}]: LLVM has no feature '{feature}' for {triple}. {hint}")
