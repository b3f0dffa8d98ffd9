"""Runs a library on a real board, over TVM RPC."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open

from modelbuild.api import ActionError
from modelbuild.runtime.api import (
    PARAMETERS_FILE,
    Manifest,
    initialization,
    read_manifest,
    sizes_of,
    without_torch,
)
from modelbuild_rules.shared.checks.samples import Feed

with without_torch():
    import tvm

    from modelbuild_rules.shared.devices import board


class RemoteModel:
    """Tuples cannot cross the connection, so calls leave their results in the board's virtual machine."""

    def __init__(self, session: Any, library: Path, manifest: Manifest) -> None:
        if manifest.stateful:
            raise ActionError(
                "a library with state cannot run over `rpc`, since TVM's virtual machine keeps none. "
                "Remove the address to check it under emulation, and run a bundle's self-test on the board."
            )
        self._manifest = manifest
        self._device = session.cuda() if manifest.device.cuda else session.cpu()
        self._library = board.load(session, library / manifest.library_file, manifest.device)
        self._machine = self._library["vm_load_executable"]()
        self._machine["vm_initialization"](*initialization(bool(manifest.device.cuda)))
        self._transformed: list[Any] = []
        if manifest.separate:
            with safe_open(library / PARAMETERS_FILE, "numpy") as file:
                given = [
                    tvm.runtime.tensor(file.get_tensor(p.name), self._device) for p in manifest.parameters
                ]
            self._transformed = self._call("transform_params", given)

    def __call__(self, feed: Feed) -> Feed:
        arrays = [tensor.accept(feed[tensor.name], "input") for tensor in self._manifest.inputs]
        sizes_of(self._manifest.dims, self._manifest.inputs, arrays)
        self._inputs = [tvm.runtime.tensor(array, self._device) for array in arrays]
        results = self._call("main", self._inputs + self._transformed)
        return {t.name: result.numpy() for t, result in zip(self._manifest.outputs, results, strict=True)}

    def seconds(self) -> float:
        """Repeats the last inference and times it by the board's clock, so the network does not count."""
        timer = self._machine.time_evaluator("invoke_stateful", self._device, number=1, repeat=1)
        return float(timer("main").mean)

    def _call(self, function: str, arguments: list[Any]) -> list[Any]:
        self._machine["set_input"](function, *arguments)
        self._machine["invoke_stateful"](function)
        count, output = self._machine["get_output_arity"](function), self._machine["get_output"]
        return [output(function)] if count < 0 else [output(function, index) for index in range(count)]


@contextmanager
def open_remote(library: Path, address: str) -> Iterator[RemoteModel]:
    """The library in the folder `library`, loaded on the board at `address`."""
    manifest = read_manifest(library)
    with board.connect(address, manifest.device) as session:
        try:
            yield RemoteModel(session, library, manifest)
        except RuntimeError as error:
            raise ActionError(
                f"model.so failed on the board at {address}: {board.last_line(error)}"
            ) from None
