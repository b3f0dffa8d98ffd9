"""The integer types that suit a device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_VNNI_FEATURES = {"avx512vnni", "avxvnni"}
_VNNI_CPUS = {"alderlake", "arrowlake", "cascadelake", "cooperlake", "emeraldrapids", "graniterapids"}
_VNNI_CPUS |= {"icelake", "lunarlake", "meteorlake", "raptorlake", "rocketlake", "sapphirerapids"}
_VNNI_CPUS |= {"sierraforest", "tigerlake", "znver4", "znver5"}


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


def arithmetic_for(device: Mapping[str, Any] | None, facts: Mapping[str, Any]) -> Arithmetic:
    """`device` is a `Device.argument()`, and `facts` are the values of its `probes()`."""
    if device is None:
        return PORTABLE
    if device.get("cuda"):
        return Arithmetic("int8", symmetric=True)
    if "triple" in device:
        architecture = device["triple"].partition("-")[0]
        features = set(_VNNI_FEATURES if device["cpu"].partition("-")[0] in _VNNI_CPUS else ())
        for signed in device.get("features", ()):
            if signed[0] == "+":
                features.add(signed[1:])
            elif signed.startswith("-avx"):
                features.clear()
    else:
        architecture, features = facts["cpu"]["architecture"], set(facts["cpu"]["features"])
    if architecture == "aarch64":
        return Arithmetic("int8")
    return Arithmetic("uint8") if features & _VNNI_FEATURES else PORTABLE
