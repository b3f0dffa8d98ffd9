"""Turns formulas into straight-line C++."""

from collections.abc import Sequence

from modelbuild_compiler.gpu.kernels.writer import Writer, literal, stored_type, value_type
from modelbuild_compiler.ir.formula import Formula, Term
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.sizes import lower, varies

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "bitwise_and": "&", "bitwise_xor": "^"}
_INFIX |= {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_INFIX |= {"logical_and": "&&", "logical_or": "||"}
_FORMS = {op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()}
_FORMS |= {"negative": "-{0}", "logical_not": "!{0}", "isnan": "{0} != {0}", "select": "{0} ? {1} : {2}"}
_FORMS |= {
    op: f"{op}<{{T}}>({{0}}, {{1}})" for op in ("maximum", "minimum", "strict_maximum", "strict_minimum")
}
_FORMS |= {"sigmoid": "1 / (1 + exp{f}(-{0}))"}
_OF_INTEGERS = {"divide": "quotient<{T}>({0}, {1})", "fmod": "remainder_of<{T}>({0}, {1})"}
_OF_INTEGERS |= {"abs": "{0} < 0 ? -{0} : {0}", "round": "{0}", "floor": "{0}", "ceil": "{0}"}
#: Any other operation has the name of its function in C's library.
_RENAMED = {"abs": "fabs", "round": "rint", "power": "pow"}


def apply(op: str, dtype: str, *operands: str) -> str:
    """The operands are names, or in brackets."""
    suffix = "" if dtype == "float64" else "f"
    form = ("float" not in dtype and _OF_INTEGERS.get(op)) or _FORMS.get(op)
    if form:
        return form.format(*operands, T=value_type(dtype), f=suffix)
    return f"{_RENAMED.get(op, op)}{suffix}({', '.join(operands)})"


def convert(value: str, source: str, dtype: str) -> str:
    if dtype == "float16":
        return f"(float)half((float){value})"
    if "float" in source and dtype.endswith(("int8", "int16")):
        value = f"(int){value}"
    return f"({value_type(dtype)}){value}"


def evaluate(
    writer: Writer, formula: Formula, position: Sequence[str], cores: Sequence[str], name: str = "t"
) -> tuple[list[str], str]:
    """The statements, and the name of their result."""
    lines = []
    for number, term in enumerate(formula):
        operands = [f"{name}{arg}" for arg in term.args]
        if term.view is not None and term.op == "store":
            lines.append(f"{writer.element(term.view, position)} = {(value := operands[0])};")
        elif term.view is not None:
            value = _fetch(writer, term, position, operands)
        elif term.op == "core":
            value = cores[int(term.value[0])]
        elif term.op == "constant":
            (given,) = term.value
            value = writer.wide(given) if varies(given) else literal(given, term.dtype)
        elif term.op == "cast":
            value = convert(operands[0], formula[term.args[0]].dtype, term.dtype)
        elif term.op == "reinterpret":
            source = stored_type(formula[term.args[0]].dtype)
            value = f"bits_as<{stored_type(term.dtype)}>(({source}){operands[0]})"
        else:
            value = apply(term.op, term.dtype, *operands)
        lines.append(f"const {value_type(term.dtype)} {name}{number} = {value};")
    return lines, f"{name}{len(formula) - 1}"


def finish(writer: Writer, kernel: Kernel, position: Sequence[str], *cores: str) -> list[str]:
    """Stores the kernel's formula of one of its core's results."""
    lines, result = evaluate(writer, kernel.formula, position, cores)
    return [*lines, f"{writer.element(kernel.out, position)} = {result};"]


def _fetch(writer: Writer, term: Term, position: Sequence[str], operands: Sequence[str]) -> str:
    assert term.view is not None
    if term.op == "position":
        return writer.offset(term.view, position, wide=True)
    if term.op == "load":
        return writer.load(term.view, position)
    pitch, extent = map(writer.wide, term.value)
    offset = f"{writer.offset(term.view, position)} + clamped({operands[0]}, {extent}) * {pitch}"
    value = f"({value_type(term.dtype)}){writer.pointer(term.view.buffer)}[{offset}]"
    # An empty axis has no element to clamp to.
    return value if lower(term.value[1]) else f"{extent} ? {value} : 0"
