"""Facts about this machine that join steps' keys. They are read on every build, so imports stay light."""

from modelbuild.runtime.api import TRIPLES, gpu, processor
from modelbuild_rules.shared.toolchain import emulator


def host() -> dict[str, object]:
    """All that decides the code generated for the device `host`."""
    return {
        "architecture": processor.architecture(),
        "model": processor.model(),
        "features": sorted(processor.features()),
        "cores": processor.cores(),
    }


def runner(triple: str) -> dict[str, object]:
    """All that decides how this machine can run a library for `triple`, or else its sibling for Linux."""
    target = TRIPLES[triple]
    ways = (target, emulator.sibling(target) or target)
    facts: dict[str, object] = {"emulator": [emulator.find(way) is not None for way in ways]}
    if target.architecture == processor.architecture():
        facts["features"] = sorted(processor.features())
        facts["loader"] = emulator.runs_natively(target)
    return facts


def graphics(architecture: str) -> dict[str, object]:
    """All that decides whether, and on what, this machine runs a library for a GPU of `architecture`."""
    usable = [gpu.obstacle(architecture, as_source) is None for as_source in (False, True)]
    return {"gpu": gpu.architecture(), "usable": usable}
