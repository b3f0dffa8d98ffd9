"""Functions that are left to the C library, one lane at a time. TVM's formulas for them lose digits."""

from tvm import tirx

from modelbuild_compiler.codegen.writer import Expr, Writer, element, lanes_of

FUNCTIONS = frozenset(
    ["acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "erf", "fmod", "sinh", "tan", "tanh"]
)


def call(writer: Writer, function: str, *operands: Expr) -> Expr:
    dtype, lanes = element(operands[0]), lanes_of(operands[0])
    name = f"{function}f" if dtype == "float32" else function
    if lanes == 1:
        return tirx.call_pure_extern(dtype, name, *operands)
    arrays = [writer.scratch(dtype, lanes) for _ in operands]
    for array, operand in zip(arrays, operands, strict=True):
        writer.store(array, 0, operand, lanes)
    with writer.loop(lanes) as lane:
        arguments = (writer.load(array, lane) for array in arrays)
        writer.store(arrays[0], lane, tirx.call_pure_extern(dtype, name, *arguments))
    return writer.let(writer.load(arrays[0], 0, lanes))
