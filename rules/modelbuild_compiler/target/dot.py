"""The multiply-accumulate step of a product, for floats and for each processor's 8-bit instructions.

Every integer step is exact. `pmaddubsw` saturates on two full bytes, so it serves only weights of 4 bits.
"""

from dataclasses import dataclass, replace

import numpy as np

from modelbuild_compiler.target.processor import Processor

# For each way of summing 8-bit products: the type that the data must have, and the products in one lane.
_INTEGER_DOTS = {
    "vnni": ("uint8", 4),
    "sdot": ("int8", 4),
    "pmaddwd": ("int16", 2),
    "smlal": ("int16", 1),
    "wasm_dot": ("int16", 2),
}
#: The most data that share a scale in a grouped product. Their products with 4 bits still fit in 16.
GROUPED_DATA = 32
_PLAIN = ("fma", "reduction_fma", "smlal")
_INTRINSICS = {
    ("vnni", 16): "llvm.x86.avx512.vpdpbusd.512",
    ("vnni", 8): "llvm.x86.avx512.vpdpbusd.256",
    ("sdot", 4): "llvm.aarch64.neon.sdot",
    ("pmaddwd", 16): "llvm.x86.avx512.pmaddw.d.512",
    ("pmaddwd", 8): "llvm.x86.avx2.pmadd.wd",
    ("pmaddwd", 4): "llvm.x86.sse2.pmadd.wd",
    ("pmaddubsw", 16): "llvm.x86.avx512.pmaddubs.w.512",
    ("pmaddubsw", 8): "llvm.x86.avx2.pmadd.ub.sw",
    ("wasm_dot", 4): "llvm.wasm.dot",
}


@dataclass(frozen=True)
class Dot:
    """Adds `group` products of `data` elements to each of `lanes` sums. `registers` such vectors are free."""

    name: str
    data: str
    result: str
    lanes: int
    group: int
    registers: int
    #: The instruction's one unsigned operand is the weights, and so they go first.
    unsigned_weights: bool = False

    @property
    def partial(self) -> tuple[str, int]:
        """The type and the lanes of the instruction's own result."""
        return ("int16", 2 * self.lanes) if self.name == "pmaddubsw" else (self.result, self.lanes)

    @property
    def sum_lanes(self) -> int:
        """The lanes of a register of sums. Vectorized along the reduction, one sum fills them all."""
        return self.group if self.name == "reduction_fma" else self.lanes

    @property
    def accumulates(self) -> bool:
        """Whether the instruction takes the sums too. If not, it gives only the products' share of them."""
        return self.name not in ("pmaddwd", "pmaddubsw", "wasm_dot")

    @property
    def intrinsic(self) -> str | None:
        """LLVM's name for the instruction, unless it finds that in a plain multiply-add."""
        return None if self.name in _PLAIN else _INTRINSICS[self.name, self.lanes]


def integer_dot(processor: Processor) -> Dot:
    name = processor.integer_dot
    data, group = _INTEGER_DOTS[name]
    if name == "smlal":
        # Eight weights widen to one register, and feed two registers of sums.
        return Dot(name, data, "int32", 2 * processor.lanes, group, processor.registers // 2)
    return Dot(name, data, "int32", processor.lanes, group, processor.registers - (name == "pmaddwd"))


def grouped_dot(processor: Processor, bits: int) -> Dot:
    """For weights that have a scale for each group, and signed data."""
    step = integer_dot(processor)
    if step.name == "pmaddwd" and bits == 4 and processor.lanes >= 8:
        step = replace(step, name="pmaddubsw", group=4)
    return replace(step, data="int8", unsigned_weights=True) if step.name in ("vnni", "pmaddubsw") else step


def dot_for(data: str, weights: str, processor: Processor, reduction_lanes: int = 0) -> Dot:
    """With `reduction_lanes`, vectors of floats lie along K, and each serves one column."""
    if reduction_lanes:
        return Dot("reduction_fma", data, data, 1, reduction_lanes, processor.registers)
    if weights == "int8" and "float" not in data:
        return integer_dot(processor)
    return Dot("fma", data, data, processor.vector_bytes // np.dtype(data).itemsize, 1, processor.registers)
