"""Loads a library and calls it by its declared names."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from modelbuild.runtime import processor
from modelbuild.runtime.manifest import PARAMETERS_FILE, Manifest, read_manifest
from modelbuild.runtime.native import NativeLibrary
from modelbuild.runtime.parameters import ParameterFile
from modelbuild.runtime.request import Request, request_for
from modelbuild.runtime.signature import ModelError, Tensor, bind, refuse_unknown
from modelbuild.runtime.triples import LIBRARY_FILES


class Backend(Protocol):
    def open(self, parameters: ParameterFile | None) -> None:
        """Gets ready to run, with these separate parameters. After an error, nothing has changed."""

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]: ...


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> "Model":
    """Loads the output folder of a `tvm_library` target, or the library in one.

    The model runs on every core that this process may use, or on `threads` of them.
    """
    folder = Path(path).parent if Path(path).name in LIBRARY_FILES else Path(path)
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise ModelError(f"threads must be a whole number, at least 1, but is {threads!r}")
    manifest = read_manifest(folder)
    library = folder / manifest.library_file
    if obstacle := manifest.device.obstacle(manifest.as_source):
        raise ModelError(
            f"{library} was built for the device '{manifest.device.name}' and cannot run here: {obstacle}. "
            'Build it with device = "host" to run it on this machine.'
        )
    if manifest.static:
        raise ModelError(
            f'{library} is for linking into a program. For Python, build it with link = "shared".'
        )
    # Loading a library that was cut short would kill the process.
    if not library.is_file() or library.stat().st_size != manifest.library_bytes:
        raise ModelError(f"{library} is missing, cut short or from another build. Build or copy it again.")
    return Model(folder, manifest, threads or _default_threads())


def _default_threads() -> int:
    for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        if os.environ.get(name, "").isdecimal():
            return max(1, int(os.environ[name]))
    return processor.cores()


def _backend(library: Path, manifest: Manifest, threads: int) -> Backend:
    if manifest.symbol:
        return NativeLibrary(library, manifest, threads)
    try:
        from modelbuild.runtime.virtual_machine import VirtualMachine
    except ImportError as error:
        raise ModelError(
            f"{library} needs apache-tvm {manifest.tvm}, which cannot be imported: {error}"
        ) from None
    return VirtualMachine(library, manifest, threads)


class Model:
    """A loaded library; see `load`. Threads may share it, and their calls take turns."""

    def __init__(self, folder: Path, manifest: Manifest, threads: int) -> None:
        self._manifest = manifest
        self._lock = threading.RLock()
        #: The generation that the cache is in the middle of.
        self._request: Request | None = None
        self._reused = 0
        self._declared = {tensor.name: tensor for tensor in manifest.parameters}
        self._backend = _backend(folder / manifest.library_file, manifest, threads)
        #: Folding mixes parameters, so setting one needs the others as they were given.
        self._parameters = (
            ParameterFile.read(folder / PARAMETERS_FILE, self._declared) if manifest.separate else None
        )
        self._backend.open(self._parameters)

    @property
    def input_names(self) -> list[str]:
        return [tensor.name for tensor in self._manifest.inputs]

    @property
    def output_names(self) -> list[str]:
        return [tensor.name for tensor in self._manifest.outputs]

    @property
    def param_names(self) -> list[str]:
        """The names that `set_params` takes: none when the parameters are embedded."""
        return list(self._declared) if self._parameters else []

    def __call__(self, /, *positional: ArrayLike, **named: ArrayLike) -> dict[str, np.ndarray]:
        """Runs the model. Give a name that is no Python identifier as `model(**{"input.0": x})`."""
        values = bind(self.input_names, positional, named)
        arrays = [
            tensor.accept(value, "input") for tensor, value in zip(self._manifest.inputs, values, strict=True)
        ]
        with self._lock:
            self._request = None
            return dict(zip(self.output_names, self._backend.run(arrays), strict=True))

    def reset(self) -> None:
        """Puts any state back as it was after `load`."""
        with self._lock:
            self._request = None
            if self._manifest.stateful:
                assert isinstance(self._backend, NativeLibrary)
                self._backend.reset()

    @property
    def reused_tokens(self) -> int:
        """How many of the last prompt's tokens were in the cache, and so were not computed again."""
        return self._reused

    def generate(self, **arguments: Any) -> np.ndarray:
        """All that `stream` gives for the same arguments, as int64 [1, n]."""
        with self._lock:
            return np.array([list(self.stream(**arguments))], np.int64)

    def stream(
        self,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
        **inputs: ArrayLike,
    ) -> Iterator[int]:
        """The tokens that follow a prompt, up to and with a stop token. `()` for those never stops early.

        Each is the likeliest, unless `temperature`, `top_k` or `top_p` is given.
        """
        request = request_for(
            self._manifest, inputs, max_new_tokens, temperature, top_k, top_p, seed, stop_tokens
        )
        if max_new_tokens == 0:
            return iter(())
        assert isinstance(self._backend, NativeLibrary)
        with self._lock:
            self._request = None
            self._reused, self._request = self._backend.start(request), request
        return self._tokens(self._backend, request)

    def _tokens(self, library: NativeLibrary, request: Request) -> Iterator[int]:
        while True:
            with self._lock:
                if self._request is not request:
                    raise ModelError(
                        "the model was used in the middle of this stream. Load one for each stream."
                    )
                token = library.next_token()
            if token is None:
                return
            yield token

    def set_params(self, values: Mapping[str, ArrayLike]) -> None:
        """Replaces some or all parameters, by state_dict name. After an error, nothing has changed."""
        if not self._parameters:
            raise ModelError(
                "this library's parameters are embedded in its code and cannot be set. "
                'Build it with params = "separate".'
            )
        if not isinstance(values, Mapping):
            raise ModelError(f"set_params takes a dict of arrays by name, not {type(values).__name__}")
        for constant in self._manifest.constants:
            if constant.name in values:
                raise ModelError(f"'{constant.name}' is a constant of the graph: changing it needs a rebuild")
        values = {name: value for name, value in values.items() if not self._is_batch_counter(name)}
        refuse_unknown(values, self._declared, "parameter")
        replaced = {name: _accepted(value, self._declared[name]) for name, value in values.items()}
        with self._lock:
            parameters = self._parameters.with_values(replaced)
            self._backend.open(parameters)
            self._parameters, self._request = parameters, None

    def _is_batch_counter(self, name: str) -> bool:
        """A batch norm's counter is in every state_dict, and inference does not read it in PyTorch either."""
        layer = str(name).removesuffix("num_batches_tracked")
        return layer != name and f"{layer}running_mean" in self._declared


def _accepted(value: ArrayLike, parameter: Tensor) -> np.ndarray:
    return parameter.accept(_narrowed(value, parameter), "parameter")


def _narrowed(value: ArrayLike, parameter: Tensor) -> np.ndarray:
    """The state_dict of an fp16 model is float32, and is rounded here as the build rounds it."""
    array = np.asarray(value)
    if (array.dtype, parameter.dtype) != (np.float32, "float16"):
        return array
    try:
        with np.errstate(over="raise"):
            return array.astype(np.float16)
    except FloatingPointError:
        raise ModelError(f"the parameter '{parameter.name}' has values beyond the range of float16") from None
