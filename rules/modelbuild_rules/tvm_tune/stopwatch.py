"""Times libraries against each other on the real device: this machine, its GPU, or a board."""

import contextlib
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modelbuild.api import ActionError, MachineError
from modelbuild.runtime.api import Device, enable_cuda, processor, without_torch
from modelbuild_rules.shared.devices import board
from modelbuild_rules.shared.toolchain import zig
from modelbuild_rules.shared.toolchain.linking import link_for_tvm
from modelbuild_rules.tvm_tune.isolation import LONGEST_SECONDS, Failure, isolated

with without_torch():
    import tvm
    import tvm_ffi.libinfo

#: How long one library runs before the next has its turn.
_TURN_SECONDS = 0.003
#: A turn is timed in pieces this long and counts as its fastest, since few pieces are interrupted.
_PIECE_SECONDS = 0.0001
_MOST_COPIES = 48
_POOLED_ALLOCATOR = 2
_SHARE_THESE_CORES = -3


@dataclass(frozen=True)
class Workload:
    inputs: Sequence[np.ndarray]
    parameters: Sequence[np.ndarray]
    #: The bytes of weights that a model reads between two calls of this code.
    footprint: int = 0


@dataclass(frozen=True)
class Run:
    outputs: list[np.ndarray]
    #: The time of one call, in each round.
    seconds: list[float]

    def over(self, other: "Run") -> float:
        """This run's time over the other's. Comparing round by round cancels what slowed both."""
        return statistics.median(a / b for a, b in zip(self.seconds, other.seconds, strict=True))

    def beats(self, other: "Run", margin: float) -> bool:
        """By the margin, and in three rounds of four, which chance rarely gives."""
        wins = sum(a < b for a, b in zip(self.seconds, other.seconds, strict=True))
        return self.over(other) < 1 - margin and wins >= 0.75 * len(self.seconds)


class Stopwatch:
    """Raises `MachineError` if the device's code would have to be emulated."""

    def __init__(self, device: Device, address: str | None, folder: Path) -> None:
        self._device, self._address, self._folder = device, address, folder
        self._built = 0
        if address is None:
            isolated([partial(_require_local, device)], LONGEST_SECONDS)
        self._rotation = folder / "rotate.so"
        headers = (tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path())
        source = Path(__file__).with_name("rotate.c")
        arguments = ["-shared", "-o", str(self._rotation), str(source), *(f"-I{path}" for path in headers)]
        zig.cc(arguments, device, folder)

    def build(self, compilers: Sequence[Callable[[], Any]]) -> list[Path | Failure]:
        """Compiles and links executables at once, as a library is linked."""

        def job(compiler: Callable[[], Any], path: Path) -> Path:
            link_for_tvm(compiler(), self._device, path)
            return path

        first, self._built = self._built, self._built + len(compilers)
        jobs = [partial(job, c, self._folder / f"{n}.so") for n, c in enumerate(compilers, first)]
        return isolated(jobs, LONGEST_SECONDS)

    def race(self, libraries: Sequence[Path], workload: Workload, rounds: int) -> list[Run] | Failure:
        """Runs the libraries in turns, in a fresh process."""
        return isolated([partial(self._race, libraries, workload, rounds)], LONGEST_SECONDS)[0]

    def _race(self, libraries: Sequence[Path], workload: Workload, rounds: int) -> list[Run]:
        with self._site() as site:
            timer = partial(site.load(self._rotation).time_evaluator, "next_turn", site.device)
            inputs = [tvm.runtime.tensor(array, site.device) for array in workload.inputs]
            parameters = [tvm.runtime.tensor(array, site.device) for array in workload.parameters]
            weights = sum(array.nbytes for array in workload.parameters)
            copies = max(1, min(_MOST_COPIES, round(workload.footprint / weights))) if weights else 1
            runs, turns = [], []
            for path in libraries:
                machine = site.start(path)
                packed = _call(machine, "transform_params", parameters)
                runs.append(Run([out.numpy() for out in _call(machine, "main", inputs + packed)], []))
                for turn in range(copies):
                    own = [tensor.copyto(site.device) for tensor in packed] if turn else packed
                    machine["save_function"]("main", f"turn{turn}", False, *inputs, *own)
                once = timer(number=1, repeat=3)(machine, copies).min
                calls = max(1, round(_PIECE_SECONDS / once))
                pieces = max(1, round(_TURN_SECONDS / (calls * once)))
                turns.append(partial(timer(number=calls, repeat=pieces), machine, copies))
            order = list(zip(runs, turns, strict=True))
            for _ in range(rounds):
                for run, take_turn in order:
                    run.seconds.append(float(take_turn().min))
                order.reverse()
            return runs

    @contextlib.contextmanager
    def _site(self) -> Iterator["_Site"]:
        kind = "cuda" if self._device.cuda else "cpu"
        if self._address:
            with board.connect(self._address, self._device) as session:
                yield _Site(session.device(kind), partial(board.load, session, device=self._device))
            return
        if self._device.cuda:
            enable_cuda()
        cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
        threads = min(self._device.cores, processor.cores())
        tvm.get_global_func("runtime.config_threadpool")(_SHARE_THESE_CORES, threads, cores)
        yield _Site(tvm.runtime.device(kind), lambda path: tvm.runtime.load_module(str(path)))


@dataclass(frozen=True)
class _Site:
    device: Any
    load: Callable[[Path], Any]

    def start(self, library: Path) -> Any:
        """A Relax VM for the library. It computes shapes on the CPU, so that comes last among its devices."""
        machine = self.load(library)["vm_load_executable"]()
        kinds = dict.fromkeys([self.device.dlpack_device_type() % tvm.rpc.base.RPC_SESS_MASK, 1])
        machine["vm_initialization"](*(n for kind in kinds for n in (kind, 0, _POOLED_ALLOCATOR)))
        return machine


def required(result: Any, what: str) -> Any:
    """For work that is no experiment, and so must not fail."""
    if isinstance(result, Failure):
        raise ActionError(f"cannot time {what}: {result.reason}")
    return result


def _call(machine: Any, function: str, arguments: list[Any]) -> list[Any]:
    """The VM's stateful calls, since a tuple cannot cross an RPC connection."""
    machine["set_input"](function, *arguments)
    machine["invoke_stateful"](function)
    arity = machine["get_output_arity"](function)
    if arity < 0:
        return [machine["get_output"](function)]
    return [machine["get_output"](function, index) for index in range(arity)]


def _require_local(device: Device) -> None:
    if obstacle := device.obstacle(as_source=True):
        raise MachineError(
            f"cannot tune for '{device.name}' here: {obstacle}. Tuning needs real timings, and emulated "
            'ones say nothing about a device. Name a board with rpc = "HOST:PORT" in '
            f"[device.{device.name}], or tune on such a machine and use the file from "
            "`modelbuild schedules export`."
        )
