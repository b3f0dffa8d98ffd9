"""manifest.json: what a library takes, gives and holds, and the machine that it is for."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from modelbuild.runtime.device import Device
from modelbuild.runtime.signature import Dimension, ModelError, Tensor
from modelbuild.runtime.triples import STATIC_FILE, TRIPLES

#: Version 1 lacks `symbol`, `link`, `arena_bytes` and `dims`, and its libraries run only in TVM.
#: Version 3 adds `_OF_STATE`. A library without state is still written as version 2.
VERSION = 3
MANIFEST_FILE = "manifest.json"
PARAMETERS_FILE = "params.safetensors"
#: What turns text and sound into a generator's inputs. Those that a model has travel with its library.
TOKENIZER_FILES = (
    "chat_template.jinja",
    "preprocessor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)

_OF_STATE = ("stateful", "context", "tokenizer_files")
_FORMAT = "modelbuild.library"
_TENSOR_LISTS = ("inputs", "outputs", "parameters", "constants")


@dataclass(frozen=True)
class Manifest:
    device: Device
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    #: `embedded` or `separate`.
    params: str
    #: The weights, by state_dict name, in the order that the library's `transform_params` takes them.
    parameters: tuple[Tensor, ...]
    #: Values that are part of the graph, and so cannot be set.
    constants: tuple[Tensor, ...]
    kernels: int
    kernels_tuned: int
    library_bytes: int
    #: The version of TVM that made it, and whose virtual machine can run it.
    tvm: str
    #: How a CUDA library holds its kernels: as a `cubin`, or as `source` that is compiled at loading.
    gpu_code: str | None = None
    #: The prefix of its C names. Without one it has no C interface, and needs TVM's runtime.
    symbol: str | None = None
    #: `shared` or `static`.
    link: str = "shared"
    arena_bytes: int | None = None
    #: In the order of the C interface's constants.
    dims: tuple[Dimension, ...] = ()
    #: Whether a run depends on those before it.
    stateful: bool = False
    #: The most tokens that it holds, if it generates.
    context: int | None = None
    tokenizer_files: tuple[str, ...] = ()

    @property
    def is_ranged(self) -> bool:
        """Whether any shape varies."""
        return any(tensor.dims for tensor in (*self.inputs, *self.outputs))

    @property
    def separate(self) -> bool:
        return self.params == "separate"

    @property
    def as_source(self) -> bool:
        return self.gpu_code == "source"

    @property
    def static(self) -> bool:
        return self.link == "static"

    @property
    def library_file(self) -> str:
        return STATIC_FILE if self.static else self.device.target.library

    @property
    def header_file(self) -> str:
        return f"{self.symbol}.h"

    @property
    def weighed_files(self) -> list[str]:
        """Those that count as the library's size."""
        return [self.library_file, *([PARAMETERS_FILE] if self.separate else [])]

    @property
    def files(self) -> list[str]:
        companions = () if self.static else self.device.target.companions
        interface = [self.header_file, *companions] if self.symbol else []
        return [*self.weighed_files, MANIFEST_FILE, *interface, *self.tokenizer_files]

    def json(self) -> dict[str, Any]:
        """A tensor whose shape is fixed has no `dims`."""
        document = {k: v for k, v in asdict(self).items() if self.stateful or k not in _OF_STATE}
        for tensor in (tensor for key in _TENSOR_LISTS for tensor in document[key] if not tensor["dims"]):
            del tensor["dims"]
        return document

    def write(self, folder: Path) -> None:
        document = {"format": _FORMAT, "version": VERSION if self.stateful else 2, **self.json()}
        (folder / MANIFEST_FILE).write_text(json.dumps(document, indent=2) + "\n", encoding="ascii")


def is_library(folder: Path) -> bool:
    """Whether `folder` holds a manifest of ours. Other tools write files of the same name."""
    try:
        return json.loads((folder / MANIFEST_FILE).read_bytes())["format"] == _FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return False


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    try:
        document = json.loads(path.read_bytes())
        kind, version = document.pop("format"), document.pop("version")
        manifest = _parse(document) if kind == _FORMAT and version in (1, 2, VERSION) else None
    except OSError as error:
        raise ModelError(
            f"cannot read {path}: {error.strerror}. Give the output folder of a tvm_library target."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is damaged, or is not a library's manifest ({error!r})") from None
    if manifest is None:
        raise ModelError(
            f"{path} is version {version} of '{kind}', and this modelbuild reads up to version {VERSION} of "
            f"'{_FORMAT}'. Load it with the modelbuild that built it."
        )
    return manifest


def _parse(document: dict[str, Any]) -> Manifest:
    for key in _TENSOR_LISTS:
        document[key] = tuple(
            Tensor(t["name"], tuple(t["shape"]), t["dtype"], tuple(t.get("dims", ()))) for t in document[key]
        )
    document["dims"] = tuple(Dimension(**dim) for dim in document.get("dims", ()))
    document["tokenizer_files"] = tuple(
        n for n in TOKENIZER_FILES if n in document.get("tokenizer_files", ())
    )
    device: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in document["device"].items()
    }
    manifest = Manifest(**{**document, "device": Device(**device)})
    if manifest.device.triple not in TRIPLES or not re.fullmatch(r"\w+", manifest.symbol or "_", re.ASCII):
        raise ValueError("its triple or symbol is not valid")
    return manifest
