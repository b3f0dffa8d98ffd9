"""Whether a quantizer has kept each two neighbouring weights small enough to be summed in 16 bits.

The answer only picks kernels. Those check their own weights, and give the same sums for any.
Importing this module does not import TVM.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx

#: Says so among a split graph's metadata, and among the attributes of an imported `main`.
BOUNDED_PAIRS = "bounded_pairs"
#: 255 times this still fits.
MOST_OF_A_PAIR = 128

#: The position of each product's weights.
_WEIGHTS = {
    **dict.fromkeys(["Conv", "ConvInteger", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger"], 1),
    **dict.fromkeys(["DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QAttention"], 1),
    **dict.fromkeys(["QGemm", "QLinearConv", "QLinearMatMul"], 3),
}


def has_bounded_pairs(nodes: Iterable[onnx.NodeProto], stored: Mapping[str, np.ndarray]) -> bool:
    """It goes by all products together, since a single one may be bounded by chance until it is retrained."""
    codes, names = dict[str, str](), set[str]()
    for node in nodes:
        if node.op_type == "DequantizeLinear":
            codes |= dict(zip(node.output, node.input[:1], strict=False))
        elif node.op_type in _WEIGHTS:
            names.update(codes.get(name, name) for name in node.input[_WEIGHTS[node.op_type] :][:1])
    weights = [each for each in map(stored.get, names) if each is not None and each.dtype == "int8"]
    matrices = [each for each in weights if each.ndim > 1 and each.size]
    return bool(matrices) and all(_is_bounded(each) or _is_bounded(each.swapaxes(0, 1)) for each in matrices)


def _is_bounded(weights: np.ndarray) -> bool:
    """Of [N, K, taps…]."""
    rows = np.moveaxis(weights, 1, -1).reshape(len(weights), -1)
    return bool(np.abs(np.add(rows[:, 1:], rows[:, :-1], dtype="int16")).max(initial=0) <= MOST_OF_A_PAIR)
