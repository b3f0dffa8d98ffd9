"""What a step for a device is keyed on, and what equipment it holds."""

from modelbuild.api import Probe
from modelbuild.runtime.api import Device

_PROBES = "modelbuild_rules.shared.devices.probes"

#: For `Step.machine` of a step whose result depends on this machine's processor.
HOST_PROBES = {"cpu": Probe(f"{_PROBES}:host")}


def code_probes(device: Device) -> dict[str, Probe]:
    """For `Step.machine` of a step that calls `resolve_device`."""
    return dict(HOST_PROBES) if device.is_host else {}


def runner_probes(device: Device, board: str | None) -> dict[str, Probe]:
    """For `Step.machine` of a step that runs a library: how this machine can do that."""
    if board or device.is_host:
        return {}
    probes = {"runner": Probe(f"{_PROBES}:runner", (device.triple,))}
    if device.cuda:
        probes["gpu"] = Probe(f"{_PROBES}:graphics", (device.cuda,))
    return probes


def equipment(device: Device, board: str | None) -> list[str]:
    """For `Step.resources` of a step that runs code on the device."""
    return [f"board:{device.name}"] if board else ["gpu"] if device.cuda else []
