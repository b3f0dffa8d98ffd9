"""Stores a weight once when it is both a table and a product's operand, as tied embeddings are.

The product needs it in a form of its own, and reads all of it. A look-up reads a few rows, so it finds them
in that form.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.formula import Term, Value
from modelbuild_compiler.ir.kernel import Kernel, Step
from modelbuild_compiler.ir.program import LookUp, Program
from modelbuild_compiler.ir.view import View


def look_up_in_copies(program: Program) -> None:
    """For a scheduled program. It changes a table's readers only if none is left that needs its own copy."""
    for matrix, look_up in program.copies.items():
        readers = {
            position: kernel
            for position, kernel in enumerate(program.kernels)
            if matrix.buffer in kernel.reads and not kernel.writes[0].static
        }
        if all(_only_looks_up(kernel, matrix) for kernel in readers.values()):
            for position, kernel in readers.items():
                assert isinstance(kernel, Kernel)
                redirected = formula.rewritten(kernel.formula, partial(_redirected, matrix, look_up))
                program.kernels[position] = replace(kernel, formula=redirected)


def in_panels(program: Program, matrix: View, packed: View, along: View, chosen: Value, axis: int) -> Value:
    """A `LookUp` in [N / width, K / group, width, group]."""
    dtype = "int32" if packed.buffer.size < 2**31 else "int64"
    (_, _, width, group), strides = packed.shape, packed.strides
    rows, columns = (np.arange(extent, dtype=dtype) for extent in matrix.shape)
    # An element lies at the sum of its row's offset and its column's.
    offsets = [
        program.constant(rows // group * strides[1] + rows % group * strides[3]),
        program.constant(columns // width * strides[0] + columns % width * strides[2]),
    ]
    nowhere = replace(along, strides=(0,) * along.rank)
    start = formula.take(replace(nowhere, buffer=offsets[axis].buffer), chosen, 1, offsets[axis].size)
    place = start + formula.load(replace(along, buffer=offsets[1 - axis].buffer))
    return formula.take(replace(nowhere, buffer=packed.buffer), place, 1, packed.buffer.size)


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


def _redirected(matrix: View, look_up: LookUp, value: Value) -> Value:
    view = value.term.view
    if not view or view.buffer != matrix.buffer:
        return value
    axis = _chosen_axis(value.term, matrix)
    assert axis is not None
    along = View(view.buffer, view.shape, tuple(int(bool(stride)) for stride in view.strides))
    return look_up(along, value.operands[0], axis)
