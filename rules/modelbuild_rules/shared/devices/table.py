"""The built-in devices, `[device.NAME]` tables, and how a step names the one that it is for."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from modelbuild.api import BadAttribute, Planning, Probe, Section, suggest

HOST = "host"
_X86, _ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"
#: TVM's own runtime libraries need this much.
_OLDEST_GLIBC = "2.28"


class DeviceTable(Section):
    """A device of your own. A table that has a built-in device's name changes only what it sets."""

    section: ClassVar[str] = "device"

    triple: str | None = None
    """`aarch64-linux-gnu` or `x86_64-linux-gnu`."""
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
        if match := re.fullmatch(r"(aarch64|x86_64)(-unknown|-pc|-none)?-linux(-gnu)?", triple):
            return f"{match[1]}-linux-gnu"
        raise ValueError(f"'{triple}' is not supported: a device runs 64-bit Linux, as '{_ARM}' or '{_X86}'")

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
        if not re.fullmatch(r"2\.[1-9][0-9]", glibc) or glibc < _OLDEST_GLIBC:
            raise ValueError(f"expected '{_OLDEST_GLIBC}', which TVM's runtime needs, or a later version")
        return glibc

    @field_validator("rpc")
    @classmethod
    def _address(cls, rpc: str) -> str:
        match = re.fullmatch(r"[^\s/]+:([0-9]{1,5})", rpc)
        if not match or not 0 < int(match[1]) < 65536:
            raise ValueError(f"expected 'HOST:PORT', but found '{rpc}'")
        return rpc


BUILT_IN: dict[str, dict[str, Any]] = {
    HOST: {},
    "x86-64-v3": {"triple": _X86, "cpu": "x86-64-v3", "cores": 8},
    "x86-64-v4": {"triple": _X86, "cpu": "x86-64-v4", "cores": 8},
    "raspberry-pi-4": {"triple": _ARM, "cpu": "cortex-a72", "cores": 4},
    "raspberry-pi-5": {"triple": _ARM, "cpu": "cortex-a76", "cores": 4},
    "graviton3": {"triple": _ARM, "cpu": "neoverse-v1", "cores": 8},
    "cuda-sm80": {"triple": _X86, "cpu": "x86-64-v2", "cores": 8, "cuda": "sm_80"},
    "cuda-sm90": {"triple": _X86, "cpu": "x86-64-v2", "cores": 8, "cuda": "sm_90"},
}


@dataclass(frozen=True)
class Device:
    """A device as far as build files describe it. Only a worker can resolve `host`, which has no triple."""

    name: str
    triple: str | None = None
    cpu: str | None = None
    features: tuple[str, ...] = ()
    cores: int = 4
    glibc: str = _OLDEST_GLIBC
    #: The GPU's architecture, such as `sm_80`.
    cuda: str | None = None
    rpc: str | None = None

    @property
    def architecture(self) -> str | None:
        return self.triple and self.triple.partition("-")[0]

    def argument(self) -> dict[str, Any]:
        """For `Step.args["device"]`: all that decides generated code, and so not a board's address."""
        if self.name == HOST:
            return {"name": HOST, "glibc": self.glibc}
        return {name: value for name, value in vars(self).items() if value and name != "rpc"}

    def probes(self) -> dict[str, Probe]:
        """For `Step.machine`."""
        return {"cpu": Probe("modelbuild_rules.shared.devices.probes:host")} if self.name == HOST else {}

    def runner_probes(self) -> dict[str, Probe]:
        """For `Step.machine` of a step that runs a library: how this machine can do that."""
        if self.rpc or not self.architecture:
            return {}
        probes = {"runner": Probe("modelbuild_rules.shared.devices.probes:runner", (self.architecture,))}
        if self.cuda:
            probes["gpu"] = Probe("modelbuild_rules.shared.devices.probes:graphics", (self.cuda,))
        return probes

    def equipment(self) -> list[str]:
        """For `Step.resources` of a step that runs code on the device."""
        return [f"board:{self.name}"] if self.rpc else ["gpu"] if self.cuda else []


def find_device(name: str, planning: Planning, attribute: str = "device") -> Device:
    """The device that a target's `attribute` names."""
    tables = planning.sections(DeviceTable)
    if name not in tables and name not in BUILT_IN:
        raise BadAttribute(attribute, f"unknown device '{name}'. {suggest(name, {*BUILT_IN, *tables})}")
    declared = tables[name].model_dump(exclude_none=True) if name in tables else {}
    if name == HOST and declared:
        raise BadAttribute(attribute, "'host' is always this machine. Give [device.host] another name.")
    fields = {**BUILT_IN.get(name, {}), **declared}
    if name != HOST:
        if "triple" not in fields:
            raise BadAttribute(attribute, f'[device.{name}] needs a triple, such as triple = "{_ARM}".')
        fields.setdefault("cpu", "x86-64" if fields["triple"] == _X86 else "generic")
    return Device(name, **{**fields, "features": tuple(fields.get("features", ()))})
