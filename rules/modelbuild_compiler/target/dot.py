"""The multiply-accumulate step of a product, for floats and for each processor's 8-bit instructions.

Every integer step is exact. `pmaddubsw` saturates on two full bytes, so it serves weights of 4 bits, and
those whose neighbours a quantizer has bounded.
"""

from dataclasses import dataclass, replace

import numpy as np

from modelbuild_compiler.target.processor import Processor

# For each way of summing 8-bit products: the type that the data must have, and the products in one lane.
_INTEGER_DOTS = {
    "vnni": ("uint8", 4),
    "sdot": ("int8", 4),
    "smmla": ("int8", 8),
    "pmaddwd": ("int16", 2),
    "smlal": ("int16", 1),
    "wasm_dot": ("int16", 2),
}
#: The most data that share a scale in a grouped product. Their products with 4 bits still fit in 16.
GROUPED_DATA = 32
#: About the most products that are summed in float16. The error grows as the root of their number.
HALF_STEPS = 64
_PLAIN = ("fma", "half_fma", "reduction_fma", "paired_fma", "smlal")
_INTRINSICS = {
    ("vnni", 16): "llvm.x86.avx512.vpdpbusd.512",
    ("vnni", 8): "llvm.x86.avx512.vpdpbusd.256",
    ("sdot", 4): "llvm.aarch64.neon.sdot",
    ("smmla", 4): "llvm.aarch64.neon.smmla",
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
    #: A row's data is loaded a register at a time, and the instruction picks each step's out of that.
    by_element: bool = False

    @property
    def run(self) -> int:
        """The steps that one load of a row's data serves."""
        return 16 // (self.group * np.dtype(self.data).itemsize) if self.by_element else 1

    def most_rows(self, vectors: int) -> int:
        """Of a tile that is `vectors` wide, and stays in registers."""
        if self.name == "paired_fma":
            # Beside a step's weights and one row's data, two registers hold the factors of a pair.
            return (self.registers - self.group * (vectors + 1) - 2) // vectors
        if not self.by_element:
            return (self.registers - vectors - 1) // vectors
        # Each row keeps its data in a register. The weights pass through a few, as LLVM loads them ahead.
        wide, weights = 2 if self.name == "smlal" else 1, 2 if self.name in ("smlal", "smmla") else 4
        rows = (self.registers * wide - weights) // (vectors * wide + 1)
        # An element of float16 has to lie in the lower half of the registers.
        return min(rows, 8) if self.name == "half_fma" else rows - rows % self.rows

    @property
    def rows(self) -> int:
        """That one instruction serves."""
        return 2 if self.name == "smmla" else 1

    @property
    def row_cost(self) -> float:
        """Of bringing a row's data for one step, in multiplications. `smmla` has to interleave it too."""
        return 0.3 / self.run + 0.5 * (self.rows > 1)

    @property
    def partial(self) -> tuple[str, int]:
        """The type and the lanes of the instruction's own result."""
        if self.name == "half_fma":
            return self.data, self.lanes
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
    return replace(_integer_dot(processor.integer_dot, processor), by_element=processor.by_element)


def _integer_dot(name: str, processor: Processor) -> Dot:
    data, group = _INTEGER_DOTS[name]
    if name == "smlal":
        # Eight weights widen to one register, and feed two registers of sums.
        return Dot(name, data, "int32", 2 * processor.lanes, group, processor.registers // 2)
    return Dot(name, data, "int32", processor.lanes, group, processor.registers - (name == "pmaddwd"))


def paired_dot(processor: Processor) -> Dot:
    """Three terms in two multiplications and two additions."""
    return Dot("paired_fma", "float32", "float32", processor.lanes, 3, processor.registers)


def grouped_dot(processor: Processor, bits: int) -> Dot:
    """For weights that have a scale for each group, and signed data."""
    step = integer_dot(processor)
    if step.name == "smmla":
        # Generating multiplies one row at a time, and would leave half of it idle.
        step = replace(step, name="sdot", group=4)
    if step.name == "pmaddwd" and bits == 4 and processor.lanes >= 8:
        step = replace(step, name="pmaddubsw", group=4)
    return replace(step, data="int8", unsigned_weights=True) if step.name in ("vnni", "pmaddubsw") else step


def dot_for(data: str, weights: str, processor: Processor, reduction_lanes: int = 0) -> Dot:
    """With `reduction_lanes`, vectors of floats lie along K, and each serves one column."""
    if reduction_lanes:
        return Dot("reduction_fma", data, data, 1, reduction_lanes, processor.registers)
    if (data, weights) == ("uint8", "int8") and processor.sums_byte_pairs:
        # One register holds the ones with which pairs are added to pairs, and one their sums.
        return Dot("pmaddubsw", data, "int32", processor.lanes, 4, processor.registers - 2)
    if weights == "int8" and "float" not in data:
        return integer_dot(processor)
    name, result = ("half_fma", "float32") if data == "float16" else ("fma", data)
    lanes, by_element = (
        processor.vector_bytes // np.dtype(data).itemsize,
        processor.by_element and "float" in data,
    )
    return Dot(name, data, result, lanes, 1, processor.registers, by_element=by_element)
