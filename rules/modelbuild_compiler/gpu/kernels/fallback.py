"""Operators that have no rule: TVM's own loops, printed as C++.

Each nest is a launch, with a thread for each iteration of its leading independent loops.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from tvm import ir, tirx

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.extents import extent_of
from modelbuild_compiler.gpu.kernels.arithmetic import apply, convert
from modelbuild_compiler.gpu.kernels.writer import Writer, literal, stored_type, value_type
from modelbuild_compiler.gpu.nests import flattened, is_parallel, is_serial, nests_for_threads
from modelbuild_compiler.ir.kernel import FallbackKernel
from modelbuild_compiler.sizes import size_behind, upper

_INFIX = {"Add": "+", "Sub": "-", "Mul": "*", "EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">"}
_INFIX |= {"GE": ">=", "And": "&&", "Or": "||", "LShift": "<<", "RShift": ">>"}
_INFIX |= {"BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^"}
_PREFIX = {"Not": "!", "BitwiseNot": "~"}
_OPERATIONS = {"Div": "divide", "Mod": "fmod", "Min": "minimum", "Max": "maximum"}
_FLOORED = {"FloorDiv": "floor_quotient", "FloorMod": "floor_remainder"}
_LIBRARY = """acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp exp2 fabs floor fmod isnan log
    log10 log1p log2 nearbyint pow sigmoid sin sinh sqrt tan tanh trunc"""
#: A thread's own array has at most this many elements.
_LARGEST_LOCAL = 4096


def write(writer: Writer, kernel: FallbackKernel) -> bool:
    """Gives whether some loop is left to one thread."""
    function, statements = nests_for_threads(kernel.function)
    _Printer(writer, kernel, function).launch(statements)
    return any(map(is_serial, statements))


def _dtype(expression: Any) -> str:
    return str(expression.ty.dtype)


class _Printer:
    def __init__(self, writer: Writer, kernel: FallbackKernel, function: tirx.PrimFunc) -> None:
        self._writer, self._operator = writer, kernel.name
        written = range(len(writer.buffers) - len(kernel.outputs), len(writer.buffers))
        positions = [*range(len(kernel.inputs)), *written]
        self._names = {array: f"p{n}" for array, n in zip(function.params, positions, strict=True)}

    def launch(self, statements: Sequence[Any]) -> None:
        #: Values that were bound outside any loop, which each later launch computes again.
        bound: list[str] = []
        for statement in statements:
            if isinstance(statement, tirx.AllocBuffer):
                count = prod(map(extent_of, statement.buffer.shape))
                self._names[statement.buffer] = self._writer.scratch(str(statement.buffer.dtype), count)
            elif isinstance(statement, tirx.Bind | tirx.DeclBuffer):
                bound += self._statement(statement)
            elif is_parallel(statement):
                count, kind = extent_of(statement.extent), value_type(_dtype(statement.loop_var))
                start = f"const {kind} {self._define(statement.loop_var)} = {self._value(statement.min)} + i;"
                self._writer.for_each(count, [*bound, start, *self._statement(statement.body)])
            else:
                self._writer.launch([*bound, *self._statement(statement)], "1", 1)

    def _define(self, variable: ir.Var) -> str:
        return self._names.setdefault(variable, f"v{len(self._names)}")

    def _statement(self, body: Any) -> list[str]:
        lines = []
        for node in flattened(body):
            if isinstance(node, tirx.For):
                name, first = self._define(node.loop_var), self._value(node.min)
                test = f"{name} < {first} + {self._value(node.extent)}"
                step = "1" if node.step is None else self._value(node.step)
                lines.append(
                    f"for ({value_type(_dtype(node.loop_var))} {name} = {first}; {test}; {name} += {step})"
                )
                lines += self._block(node.body)
            elif isinstance(node, tirx.While):
                lines += [f"while ({self._value(node.condition)})", *self._block(node.body)]
            elif isinstance(node, tirx.IfThenElse):
                lines += [f"if ({self._value(node.condition)})", *self._block(node.then_case)]
                lines += [] if node.else_case is None else ["else", *self._block(node.else_case)]
            elif isinstance(node, tirx.BufferStore):
                lines.append(f"{self._element(node.buffer, node.indices)} = {self._value(node.value)};")
            elif isinstance(node, tirx.Bind):
                value = self._value(node.value)
                lines.append(f"const {value_type(_dtype(node.var))} {self._define(node.var)} = {value};")
            elif isinstance(node, tirx.AllocBuffer):
                count = upper(prod(map(extent_of, node.buffer.shape)))
                if count > _LARGEST_LOCAL:
                    raise self._refusal(f"it needs an array of {count} elements for each thread")
                lines.append(
                    f"{stored_type(str(node.buffer.dtype))} {self._define(node.buffer)}[{count or 1}];"
                )
            elif isinstance(node, tirx.DeclBuffer):
                self._names[node.buffer] = self._names[node.data.args[0]]
            elif not isinstance(node, tirx.Evaluate | tirx.AssertStmt):
                raise self._refusal(f"its loops hold a {type(node).__name__}")
            elif isinstance(node, tirx.Evaluate):
                lines.append(f"(void){self._value(node.value)};")
        return lines

    def _block(self, body: Any) -> list[str]:
        return ["{", *self._statement(body), "}"]

    def _element(self, array: ir.Var, indices: Any) -> str:
        (index,) = indices
        return f"{self._names[array]}[{self._value(index)}]"

    def _value(self, node: Any) -> str:
        """Cast to its type, since C++ widens small integers."""
        return f"(({value_type(_dtype(node))})({self._expression(node)}))"

    def _expression(self, node: Any) -> str:
        kind, dtype = type(node).__name__, _dtype(node)
        if isinstance(node, ir.Var):
            size = size_behind(node)
            return self._writer.wide(size) if size else self._names[node]
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return literal(node.value, dtype)
        if isinstance(node, ir.TensorLoad):
            return self._element(node.source, node.indices)
        if isinstance(node, tirx.Cast):
            return convert(self._value(node.value), _dtype(node.value), dtype)
        if isinstance(node, tirx.Select):
            return apply(
                "select", dtype, *map(self._value, (node.condition, node.true_value, node.false_value))
            )
        if isinstance(node, tirx.Let):
            value, name = self._value(node.value), self._define(node.var)
            return f"[&](auto {name}) {{ return {self._value(node.body)}; }}({value})"
        if isinstance(node, ir.Call):
            return self._call(node.op.name.rpartition(".")[2], dtype, list(map(self._value, node.args)))
        if kind in _PREFIX:
            return f"{_PREFIX[kind]}{self._value(node.a)}"
        if kind not in _INFIX | _OPERATIONS | _FLOORED:
            raise self._refusal(f"its loops hold a {kind}")
        a, b = self._value(node.a), self._value(node.b)
        if kind in _FLOORED and "float" in dtype:
            whole = apply("floor", dtype, f"{a} / {b}")
            return whole if kind == "FloorDiv" else f"{a} - {whole} * {b}"
        if kind in _FLOORED:
            return f"{_FLOORED[kind]}({a}, {b})"
        # TIR's Min and Max give their second operand when either is NaN.
        operands = (b, a) if kind in ("Min", "Max") else (a, b)
        return f"{a} {_INFIX[kind]} {b}" if kind in _INFIX else apply(_OPERATIONS[kind], dtype, *operands)

    def _call(self, name: str, dtype: str, operands: list[str]) -> str:
        if name == "likely":
            return operands[0]
        if name == "rsqrt":
            return f"1 / {apply('sqrt', dtype, *operands)}"
        if name not in (*_LIBRARY.split(), "if_then_else", "round"):
            raise self._refusal(f"it calls {name}")
        return apply("select" if name == "if_then_else" else name, dtype, *operands)

    def _refusal(self, reason: str) -> CompileError:
        return CompileError(f"cannot compile {self._operator} for CUDA: {reason}")
