"""The runtime's public API for rules: devices, manifests, and facts about this machine.

The built-in rules import only this and `modelbuild.runtime` itself. Names load on first use, so that a probe
imports neither NumPy nor TVM.
"""

import importlib
from typing import TYPE_CHECKING, Any

from modelbuild.runtime import gpu, processor

if TYPE_CHECKING:
    from modelbuild.runtime.device import HOST, OLDEST_GLIBC, Device
    from modelbuild.runtime.instructions import INSTRUCTION_SETS, required_bits
    from modelbuild.runtime.manifest import (
        MANIFEST_FILE,
        PARAMETERS_FILE,
        TOKENIZER_FILES,
        Manifest,
        is_library,
        read_manifest,
    )
    from modelbuild.runtime.signature import Dimension, Tensor, sizes_of
    from modelbuild.runtime.torchless import without_torch
    from modelbuild.runtime.triples import (
        ARM_LINUX,
        LIBRARY_FILES,
        STATIC_FILE,
        TRIPLES,
        X86_LINUX,
        Triple,
        find_triple,
        linux_on,
    )
    from modelbuild.runtime.virtual_machine import enable_cuda, initialization

__all__ = [
    "ARM_LINUX",
    "HOST",
    "INSTRUCTION_SETS",
    "LIBRARY_FILES",
    "MANIFEST_FILE",
    "OLDEST_GLIBC",
    "PARAMETERS_FILE",
    "STATIC_FILE",
    "TOKENIZER_FILES",
    "TRIPLES",
    "X86_LINUX",
    "Device",
    "Dimension",
    "Manifest",
    "Tensor",
    "Triple",
    "enable_cuda",
    "find_triple",
    "gpu",
    "initialization",
    "is_library",
    "linux_on",
    "processor",
    "read_manifest",
    "required_bits",
    "sizes_of",
    "without_torch",
]

_LIGHTEST_FIRST = (
    "triples",
    "instructions",
    "torchless",
    "device",
    "signature",
    "manifest",
    "virtual_machine",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _LIGHTEST_FIRST:
            module = importlib.import_module(f"modelbuild.runtime.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'modelbuild.runtime.api' has no attribute '{name}'")
