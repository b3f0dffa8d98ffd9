"""The ways in which this machine can run a library, and the choice among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from modelbuild.api import ActionError, MachineError
from modelbuild.runtime import ModelError
from modelbuild.runtime.api import Device
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.libraries import guest
from modelbuild_rules.shared.libraries.loading import load_here
from modelbuild_rules.shared.toolchain import emulator


@dataclass(frozen=True)
class Runner:
    #: What the `verified` metric calls it.
    name: str
    #: Runs the library in a folder once for each feed.
    run: Callable[[Path, Sequence[Feed]], list[Feed]]


@dataclass(frozen=True)
class Unrunnable:
    """Why this machine cannot run a device's libraries, and any command that would let it."""

    reason: str
    install: str | None = None

    def __str__(self) -> str:
        return f"{self.reason}. To run it here: {self.install}" if self.install else f"{self.reason}."


def _run_natively(library: Path, feeds: Sequence[Feed]) -> list[Feed]:
    try:
        model = load_here(library)
        return [model(**feed) for feed in feeds]
    except (ModelError, RuntimeError) as error:
        raise ActionError(f"the library failed: {error}") from None


def _run_on_board(address: str, library: Path, feeds: Sequence[Feed]) -> list[Feed]:
    from modelbuild_rules.tvm_library.remote import open_remote  # It imports all of TVM.

    with open_remote(library, address) as model:
        return [model(feed) for feed in feeds]


NATIVE = Runner("native", _run_natively)
EMULATED = Runner("emulated", guest.run_as_guest)
#: An Android library runs, but with glibc in the place of Bionic, which shows nothing of a phone's loader.
ON_GLIBC = Runner("no", guest.run_as_guest)


def unrunnable(device: Device, as_source: bool = False) -> Unrunnable | None:
    if not (obstacle := device.obstacle(as_source)):
        return None
    program = guest.guest_of(device)
    if device.cuda:
        return Unrunnable(obstacle)
    if not guest.needs_emulator(program):
        return None
    if program.target.system == "macOS":
        return Unrunnable(f"{obstacle}. No emulator runs macOS's libraries")
    if program.target.system == "Windows" and (lack := sibling_of(device).obstacle()):
        return Unrunnable(lack)
    if not emulator.can_emulate(device.instruction_sets) and device.lacking_instructions():
        return Unrunnable(f"{obstacle}. The emulator lacks its instructions too")
    return (
        None
        if emulator.find(program.target)
        else Unrunnable(obstacle, emulator.install_command(program.target))
    )


def runner_for(device: Device, board: str | None) -> Runner:
    """The most faithful way that there is. `MachineError` says what this machine lacks if there is none."""
    if board:
        return Runner("device", partial(_run_on_board, board))
    if lack := unrunnable(device):
        raise MachineError(str(lack))
    if not device.obstacle():
        return NATIVE
    if guest.guest_of(device) != device:
        return ON_GLIBC
    return EMULATED if guest.needs_emulator(device) else replace(EMULATED, name=NATIVE.name)


def sibling_of(device: Device) -> Device:
    """The same processor under Linux with glibc, where there is such a thing. It has the same kernels."""
    return replace(device, triple=(emulator.sibling(device.target) or device.target).name)
