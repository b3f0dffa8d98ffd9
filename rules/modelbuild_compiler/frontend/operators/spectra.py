"""Fourier transforms, as products with a table of sines and cosines. That suits audio frames."""

import numpy as np
from tvm import relax

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.node import Expr, Node, converts, dtype, shape

#: The table of a longer transform would take hundreds of megabytes.
_LONGEST = 4096


def _table(node: Node, length: int, given: int, results: int, inverse: bool = False) -> np.ndarray:
    """[given, parts, results, 2]: what the real and any imaginary part of a sample adds to each result."""
    if length > _LONGEST:
        raise CompileError(f"it transforms {length} samples, and at most {_LONGEST} are supported")
    turns = np.outer(np.arange(given), np.arange(results)) % length / length
    factors = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    parts = np.stack([factors, factors * 1j], 1)[:, : 2 if shape(node[0])[-1] == 2 else 1]
    return np.stack([parts.real, parts.imag], -1).astype(dtype(node[0]))


@converts("DFT")
def _fourier(node: Node) -> Expr:
    sizes, inverse, onesided = shape(node[0]), bool(node.get("inverse")), node.get("onesided")
    axis = int(node.scalar(2, node.get("axis", 1 if node.opset < 20 else -2))) % len(sizes)
    real = inverse and onesided
    length = int(node.scalar(1, 2 * sizes[axis] - 2 if real else sizes[axis]))
    given = min(sizes[axis], length // 2 + 1 if real else length)
    table = _table(node, length, given, length // 2 + 1 if onesided and not real else length, inverse)
    if real:
        # The frequencies that are left out are the conjugates of these.
        table = table[..., :1].copy()
        table[1 : (length + 1) // 2] *= 2
    others = [a for a in range(len(sizes) - 1) if a != axis]
    order, outer = [*others, axis, len(sizes) - 1], [sizes[a] for a in others]
    samples = relax.op.permute_dims(relax.op.strided_slice(node[0], [axis], [0], [given]), order)
    factors = relax.const(table.reshape(given * sizes[-1], -1), table.dtype.name)
    result = relax.op.matmul(relax.op.reshape(samples, [*outer, given * sizes[-1]]), factors)
    result = relax.op.reshape(result, [*outer, *table.shape[2:]])
    return relax.op.permute_dims(result, [order.index(a) for a in range(len(sizes))])


@converts("MelWeightMatrix")
def _mel_weights(node: Node) -> None:
    """One whose inputs are known has been evaluated, so this only says which is not."""
    for position in range(len(node.inputs)):
        node.known(position)


@converts("STFT")
def _short_time_fourier(node: Node) -> Expr:
    batch, samples = shape(node[0])[:2]
    length = shape(node[2])[0] if node.has(2) else int(node.scalar(3))
    step = int(node.scalar(1))
    table = _table(node, length, length, length // 2 + 1 if node.get("onesided", 1) else length)
    filters = relax.const(table.reshape(length, table.shape[1], -1).T.copy(), table.dtype.name)
    signal = relax.op.permute_dims(relax.op.reshape(node[0], [batch, samples, -1]), [0, 2, 1])
    spectra = relax.op.nn.conv1d(signal, filters * node[2] if node.has(2) else filters, [step])
    return relax.op.reshape(
        relax.op.permute_dims(spectra, [0, 2, 1]), [batch, (samples - length) // step + 1, *table.shape[2:]]
    )
