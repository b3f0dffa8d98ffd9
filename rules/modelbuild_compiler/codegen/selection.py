"""The positions of the largest or smallest elements of each row, by insertion into a sorted list."""

from tvm import tirx

from modelbuild_compiler.codegen.writer import Expr, Writer, dot, index, least
from modelbuild_compiler.ir.kernel import Kernel, Selection
from modelbuild_compiler.target.processor import Processor


def write(writer: Writer, kernel: Kernel, processor: Processor, parallel: int) -> None:
    """Of equal elements, the earlier comes first."""
    assert isinstance(kernel.core, Selection)
    (data,), out, ahead = kernel.inputs, kernel.out, tirx.GT if kernel.core.largest else tirx.LT
    *rows, count = out.shape
    with writer.tasks(rows, bool(parallel)) as row, writer.loop(data.shape[-1]) as candidate:

        def element(position: Expr) -> Expr:
            return writer.load(data.buffer, data.offset + dot([*row, position], data.strides))

        def listed(place: Expr) -> Expr:
            return writer.load(out.buffer, dot([*row, place], out.strides))

        def put(position: Expr) -> None:
            with writer.when(place.value < count):
                writer.store(out.buffer, dot([*row, place.value], out.strides), index(position))

        place = writer.variable(index(least(candidate, count)))
        rises = ahead(element(candidate), element(listed(place.value - 1)))
        with writer.repeat(tirx.if_then_else(place.value > 0, rises, tirx.const(False, "bool"))):
            put(listed(place.value - 1))
            place.set(place.value - 1)
        put(candidate)
