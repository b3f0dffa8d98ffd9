"""The built-in devices, and those of `[device.NAME]` tables."""

import re
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field, field_validator

from modelbuild.api import BadAttribute, Planning, Section, suggest
from modelbuild.runtime.api import ARM_LINUX, HOST, OLDEST_GLIBC, TRIPLES, X86_LINUX, Device, find_triple
from modelbuild_rules.shared.contracts import from_json, to_json

_X86, _ARM = X86_LINUX.name, ARM_LINUX.name


class DeviceTable(Section):
    """A device of your own. A table that has a built-in device's name changes only what it sets."""

    section: ClassVar[str] = "device"

    triple: str | None = None
    """The architecture and system, such as `aarch64-linux-gnu` or `x86_64-linux-musl`."""
    cpu: str | None = None
    """LLVM's name for the processor, such as `cortex-a55`. The default is the architecture's baseline."""
    features: list[str] | None = None
    """LLVM features to add to the processor's or take from them, such as `["+dotprod", "-sve"]`."""
    cores: Annotated[int, Field(ge=1, le=4096)] | None = None
    """How many cores the schedules plan for."""
    glibc: str | None = None
    """The oldest glibc that the library must load with."""
    rpc: str | None = None
    """`HOST:PORT` of a TVM RPC server on such a device."""

    @field_validator("triple")
    @classmethod
    def _known_triple(cls, triple: str) -> str:
        if known := find_triple(triple):
            return known.name
        raise ValueError(f"'{triple}' is not supported. These are: {', '.join(TRIPLES)}")

    @field_validator("features")
    @classmethod
    def _signed_features(cls, features: list[str]) -> list[str]:
        for feature in features:
            if not re.fullmatch(r"[+-]?[a-z0-9][a-z0-9._-]*", feature):
                raise ValueError(f"expected one LLVM feature, such as '+dotprod', but found '{feature}'")
        return [feature if feature[0] in "+-" else f"+{feature}" for feature in features]

    @field_validator("glibc")
    @classmethod
    def _recent_glibc(cls, glibc: str) -> str:
        if not re.fullmatch(r"2\.[1-9][0-9]", glibc) or glibc < OLDEST_GLIBC:
            raise ValueError(f"expected '{OLDEST_GLIBC}', which TVM's runtime needs, or a later version")
        return glibc

    @field_validator("rpc")
    @classmethod
    def _address(cls, rpc: str) -> str:
        match = re.fullmatch(r"[^\s/]+:([0-9]{1,5})", rpc)
        if not match or not 0 < int(match[1]) < 65536:
            raise ValueError(f"expected 'HOST:PORT', but found '{rpc}'")
        return rpc


BUILT_IN = {
    device.name: device
    for device in (
        Device(HOST),
        Device("x86-64-v3", _X86, "x86-64-v3", cores=8),
        Device("x86-64-v4", _X86, "x86-64-v4", cores=8),
        Device("raspberry-pi-4", _ARM, "cortex-a72", cores=4),
        Device("raspberry-pi-5", _ARM, "cortex-a76", cores=4),
        Device("graviton3", _ARM, "neoverse-v1", cores=8),
        Device("armv7-linux", "armv7-linux-gnueabihf", "generic", ("+neon",), cores=4),
        Device("android-arm64", "aarch64-linux-android", "generic", cores=4),
        Device("apple-m1", "aarch64-apple-darwin", "apple-m1", cores=4),
        Device("windows-x86-64", "x86_64-windows-gnu", "x86-64-v3", cores=8),
        Device("wasm", "wasm32-wasi", "generic", ("+simd128",), cores=1),
        *(Device(f"cuda-sm{n}", _X86, "x86-64-v2", cores=8, cuda=f"sm_{n}") for n in (75, 80, 86, 89, 90)),
        Device("jetson-orin", _ARM, "cortex-a78", cores=6, cuda="sm_87"),
    )
}


def find_device(name: str, planning: Planning, attribute: str = "device") -> Device:
    """The device that a target's `attribute` names."""
    tables = planning.sections(DeviceTable)
    if name not in tables and name not in BUILT_IN:
        raise BadAttribute(attribute, f"unknown device '{name}'. {suggest(name, {*BUILT_IN, *tables})}")
    declared = tables[name].model_dump(exclude_none=True) if name in tables else {}
    if name == HOST:
        if declared:
            raise BadAttribute(attribute, "'host' is always this machine. Give [device.host] another name.")
        return BUILT_IN[HOST]
    device = from_json(Device, to_json(BUILT_IN.get(name, Device(name))) | declared)
    if not device.triple:
        raise BadAttribute(attribute, f'[device.{name}] needs a triple, such as triple = "{_ARM}".')
    return replace(device, cpu=device.cpu or TRIPLES[device.triple].baseline_cpu)


def find_board(device: Device, planning: Planning) -> str | None:
    """The address of a board that is such a device. It decides no code, and so is no part of `Device`."""
    table = planning.sections(DeviceTable).get(device.name)
    if table and table.rpc and not device.target.has_tvm:
        raise BadAttribute(
            "device", f"[device.{device.name}] cannot have `rpc`: TVM has no server for {device.triple}."
        )
    return table.rpc if table else None
