"""params.safetensors read with NumPy alone: 8 bytes of length, a header in JSON, then the values."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from modelbuild.runtime.signature import ModelError, Tensor, refuse_unknown

_KINDS = {"F": "float", "I": "int", "U": "uint", "B": "bool"}


class ParameterFile:
    """The file's bytes, and each parameter as a view of them."""

    def __init__(self, data: np.ndarray, declared: Mapping[str, Tensor]) -> None:
        self.data, self._declared = data, declared
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        if start > data.size:
            raise ValueError("it is cut short")
        entries = json.loads(data[8:start].tobytes())
        entries.pop("__metadata__", None)
        refuse_unknown(entries, declared, "parameter")
        self.arrays: dict[str, np.ndarray] = {}
        for name, tensor in declared.items():
            if name not in entries:
                raise ValueError(f"it lacks '{name}'")
            (begin, end), dtype = entries[name]["data_offsets"], entries[name]["dtype"]
            if not 0 <= begin <= end <= data.size - start:
                raise ValueError(f"it is cut short in '{name}'")
            values = data[start + begin : start + end].view(_numpy_name(dtype))
            self.arrays[name] = tensor.accept(values.reshape(entries[name]["shape"]), "parameter")

    @staticmethod
    def read(path: Path, declared: Mapping[str, Tensor]) -> "ParameterFile":
        """A copy, so that the file may be written again while the model is in use."""
        try:
            return ParameterFile(np.fromfile(path, "uint8"), declared)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{path} does not hold this library's parameters: {error}") from None

    def with_values(self, values: Mapping[str, np.ndarray]) -> "ParameterFile":
        changed = ParameterFile(self.data.copy(), self._declared)
        for name, value in values.items():
            changed.arrays[name][...] = value
        return changed


def _numpy_name(dtype: str) -> str:
    kind, bits = dtype[:1], dtype[1:]
    if dtype != "BOOL" and not (kind in "FIU" and bits.isdecimal()):
        raise ValueError(f"it holds values of the type {dtype}")
    return _KINDS[kind] + bits * bits.isdecimal()
