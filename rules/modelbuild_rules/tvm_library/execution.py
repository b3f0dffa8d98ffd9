"""The ways in which this machine can run a library, and the choice among them."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from modelbuild.api import ActionError, MachineError
from modelbuild.runtime import ModelError, load
from modelbuild.runtime.api import Device
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.toolchain import emulator, program


@dataclass(frozen=True)
class Runner:
    #: What the `verified` metric calls it.
    name: str
    #: Runs the library in a folder once for each feed.
    run: Callable[[Path, Sequence[Feed]], list[Feed]]


def _run_natively(library: Path, feeds: Sequence[Feed]) -> list[Feed]:
    try:
        model = load(library)
        return [model(**feed) for feed in feeds]
    except (ModelError, RuntimeError) as error:
        raise ActionError(f"model.so failed: {error}") from None


def _run_emulated(library: Path, feeds: Sequence[Feed]) -> list[Feed]:
    with tempfile.TemporaryDirectory() as scratch:
        return program.run_emulated(library, feeds, Path(scratch))


def _run_on_board(address: str, library: Path, feeds: Sequence[Feed]) -> list[Feed]:
    from modelbuild_rules.tvm_library.remote import open_remote  # It imports all of TVM.

    with open_remote(library, address) as model:
        return [model(feed) for feed in feeds]


NATIVE = Runner("native", _run_natively)
EMULATED = Runner("emulated", _run_emulated)


def runner_for(device: Device, board: str | None) -> Runner:
    """The most faithful way that there is. `MachineError` says what this machine lacks if there is none."""
    if board:
        return Runner("device", partial(_run_on_board, board))
    obstacle = device.obstacle()
    if obstacle is None:
        return NATIVE
    if device.cuda:
        raise MachineError(f"{obstacle}.")
    if not emulator.can_emulate(device.instruction_sets):
        raise MachineError(f"{obstacle}. The emulator lacks its instructions too.")
    if emulator.find(device.architecture) is None:
        raise MachineError(f"{obstacle}. To emulate it: {emulator.install_command(device.architecture)}")
    return EMULATED
