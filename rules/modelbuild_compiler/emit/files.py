"""What a linker has to know of the emitted code. Importing this module does not import TVM."""

from collections.abc import Sequence
from dataclasses import dataclass

KERNELS_FILE, SOURCE_FILE = "kernels.o", "library.c"
#: A CUDA library's kernels, which lie beside it for profilers and for the curious.
CUDA_FILE = "kernels.cu"
DEFAULT_SYMBOL = "model"

_C_FUNCTIONS = ("open", "run", "close", "error", "input", "output", "set_dim", "output_shape")
STATE_FUNCTIONS = ("reset",)
GENERATION_FUNCTIONS = ("start", "next", "generate", "reused_tokens")
#: TVM looks for these names, so they cannot have a prefix.
_TVM_NAMES = ("__tvm_ffi_*", "__TVMBackend*")


@dataclass(frozen=True)
class Interfaces:
    """The ways in which a library can be called."""

    #: For the C interface: the bits that it requires of the processor, as `c/processor.h` numbers them.
    #: Without them the library has no C interface, and is quicker to build.
    processor_bits: Sequence[tuple[int, int]] | None = None
    stock_tvm: bool = False
    static: bool = False
    #: The C functions that this library has beyond every other's.
    more: Sequence[str] = ()


def exported_names(symbol: str, interfaces: Interfaces) -> list[str]:
    """Names, or patterns of them."""
    functions = () if interfaces.processor_bits is None else (*_C_FUNCTIONS, *interfaces.more)
    return [*(f"{symbol}_{name}" for name in functions), *(_TVM_NAMES if interfaces.stock_tvm else ())]
