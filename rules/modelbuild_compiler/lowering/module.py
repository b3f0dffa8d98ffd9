"""Lowers the `main` of an imported module to a program of fused kernels, not yet scheduled."""

import json
from typing import Any

from tvm import IRModule, ir, relax, tirx

from modelbuild_compiler.errors import UnsupportedNode, UnsupportedOperators
from modelbuild_compiler.frontend.operators.recurrent import RECURRENCE
from modelbuild_compiler.ir.fusion import fuse
from modelbuild_compiler.ir.kernel import FallbackKernel
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Shape, View
from modelbuild_compiler.lowering import elementwise, movement, products, reductions, windows  # noqa: F401
from modelbuild_compiler.lowering.context import RULES, Call, Lowering
from modelbuild_compiler.lowering.recurrent import Cell, recurrence
from modelbuild_compiler.target.processor import Processor


def lower(module: IRModule, processor: Processor) -> Program:
    module = relax.transform.LegalizeOps(skip_ops=sorted(RULES))(module)
    main, program = module["main"], Program()
    lowering = Lowering(program, processor)
    values: dict[ir.Var, Any] = {}
    for position, variable in enumerate(main.params):
        static = position >= int(main.attrs["num_input"])
        values[variable] = program.allocate(*_tensors(variable.ty)[0], static)
        (program.parameters if static else program.inputs).append(values[variable])

    def value_of(expr: ir.Expr) -> Any:
        if isinstance(expr, ir.Var):
            return values[expr]
        if isinstance(expr, ir.GenericConst):
            return program.constant(expr.value.numpy())
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return expr.value
        if isinstance(expr, ir.Tuple):
            return tuple(map(value_of, expr.fields))
        if isinstance(expr, ir.TupleGetItem):
            return value_of(expr.tuple_value)[expr.index]
        if isinstance(expr, relax.ShapeExpr):
            return tuple(map(int, expr.values))
        if expr.op.name == "relax.call_tir":
            return _fallback(program, module, expr, value_of(expr.args[1]))
        if expr.op.name == "relax.call_dps_packed":
            cell = Cell(**json.loads(expr.args[0].global_symbol.removeprefix(RECURRENCE)))
            return recurrence(lowering, cell, *value_of(expr.args[1]))
        if expr.op.name not in RULES:
            raise UnsupportedOperators(
                [UnsupportedNode(expr.op.name, "one that TVM imports but cannot lower")]
            )
        return RULES[expr.op.name](
            lowering, Call(expr.attrs, *_tensors(expr.ty)[0]), *map(value_of, expr.args)
        )

    for block in main.body.blocks:
        for binding in block.bindings:
            values[binding.var] = value_of(binding.value)
    result = value_of(main.body.body)
    for view in result if isinstance(result, tuple) else [result]:
        program.output(view)
    fuse(program)
    return program


def _fallback(
    program: Program, module: IRModule, call: ir.Call, arguments: tuple[View, ...]
) -> View | tuple[View, ...]:
    static = all(view.buffer.static for view in arguments)
    inputs = tuple(map(program.dense, arguments))
    outputs = tuple(program.allocate(shape, dtype, static) for shape, dtype in _tensors(call.ty))
    name = call.args[0].name_hint.rstrip("0123456789_")
    program.kernels.append(FallbackKernel(name, module[call.args[0]], inputs, outputs))
    return outputs if isinstance(call.ty, ir.TupleType) else outputs[0]


def _tensors(kind: ir.Type) -> list[tuple[Shape, str]]:
    fields = kind.fields if isinstance(kind, ir.TupleType) else [kind]
    return [(tuple(map(int, field.shape.values)), str(field.dtype)) for field in fields]
