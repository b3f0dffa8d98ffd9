"""The integer types that suit a device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from modelbuild.runtime.api import ARM_LINUX, Device

_VNNI = {"avx512vnni", "avxvnni"}


@dataclass(frozen=True)
class Arithmetic:
    #: The type of statically quantized activations.
    activations: str
    #: Whether neighbouring weights must add up to at most 128. x86 without VNNI sums each two products of
    #: u8 x s8 in 16 bits, and saturates beyond that. Halving all weights would cure it too, but costs far
    #: more where one weight stands out, as in transformers.
    bounded_pairs: bool = False
    #: Whether activations have a zero point of 0.
    symmetric: bool = False


PORTABLE = Arithmetic("uint8", bounded_pairs=True)


def arithmetic_for(device: Device | None, facts: Mapping[str, Any]) -> Arithmetic:
    """`facts` are the values of the device's `code_probes`."""
    if device is None:
        return PORTABLE
    if device.cuda:
        return Arithmetic("int8", symmetric=True)
    if device.architecture == ARM_LINUX.architecture:
        return Arithmetic("int8")
    if device.is_host:
        instruction_sets = facts["cpu"]["features"]
    else:
        from modelbuild_rules.shared.devices.resolve import resolve_device  # It imports all of TVM.

        instruction_sets = resolve_device(device, facts).instruction_sets
    return Arithmetic("uint8") if _VNNI.intersection(instruction_sets) else PORTABLE
