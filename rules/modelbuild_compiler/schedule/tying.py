"""Stores a weight once when it is both a table and a product's operand, as tied embeddings are.

The product needs it packed, and reads all of it. A look-up reads a few rows, so it finds them in the panels.
"""

from dataclasses import replace

import numpy as np

from modelbuild_compiler.ir.formula import Term
from modelbuild_compiler.ir.kernel import Kernel, Step
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import View


def look_up_in_panels(program: Program) -> None:
    """For a scheduled program. It changes a table's readers only if none is left that needs its own copy."""
    for matrix, packed in program.packed.items():
        readers = {
            position: kernel
            for position, kernel in enumerate(program.kernels)
            if matrix.buffer in kernel.reads and not kernel.writes[0].static
        }
        if packed.buffer != matrix.buffer and all(_only_looks_up(k, matrix) for k in readers.values()):
            for position, kernel in readers.items():
                assert isinstance(kernel, Kernel)
                program.kernels[position] = _redirected(program, kernel, matrix, packed)


def _only_looks_up(kernel: Step, matrix: View) -> bool:
    if not isinstance(kernel, Kernel) or any(view.buffer == matrix.buffer for view in kernel.inputs):
        return False
    terms = [term for term in kernel.formula if term.view and term.view.buffer == matrix.buffer]
    return all(_chosen_axis(term, matrix) is not None for term in terms)


def _chosen_axis(term: Term, matrix: View) -> int | None:
    """The axis of the matrix that a `take` chooses along, if it takes whole rows or columns."""
    assert term.view
    moving = [(stride, n) for stride, n in zip(term.view.strides, term.view.shape, strict=True) if stride]
    axes = list(zip(matrix.strides, matrix.shape, strict=True))
    if term.op != "take" or term.view.offset != matrix.offset:
        return None
    return next((axis for axis in (0, 1) if [term.value, *moving] == [axes[axis], axes[1 - axis]]), None)


def _redirected(program: Program, kernel: Kernel, matrix: View, packed: View) -> Kernel:
    dtype = "int32" if packed.buffer.size < 2**31 else "int64"
    (_, _, width, group), strides = packed.shape, packed.strides
    rows, columns = (np.arange(extent, dtype=dtype) for extent in matrix.shape)
    # An element lies at the sum of its row's offset and its column's.
    offsets = [
        program.constant(rows // group * strides[1] + rows % group * strides[3]),
        program.constant(columns // width * strides[0] + columns % width * strides[2]),
    ]
    terms: list[Term] = []
    moved: list[int] = []
    for term in kernel.formula:
        term = replace(term, args=tuple(moved[arg] for arg in term.args))
        if term.view and term.view.buffer == matrix.buffer:
            axis, shape, start = _chosen_axis(term, matrix), term.view.shape, len(terms)
            assert axis is not None
            chosen, other = offsets[axis], offsets[1 - axis]
            nowhere, along = (0,) * len(shape), tuple(int(bool(stride)) for stride in term.view.strides)
            terms += [
                Term("take", dtype, term.args, View(chosen.buffer, shape, nowhere), (1, chosen.size)),
                Term("load", dtype, view=View(other.buffer, shape, along)),
                Term("add", dtype, (start, start + 1)),
            ]
            view = View(packed.buffer, shape, nowhere)
            term = Term("take", term.dtype, (start + 2,), view, (1, packed.buffer.size))
        moved.append(len(terms))
        terms.append(term)
    return replace(kernel, formula=tuple(terms))
