"""Lowers the `main` of an imported module to a program of fused kernels, not yet scheduled."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import tvm_ffi
from tvm import IRModule, ir, relax, tirx

from modelbuild_compiler.errors import UnsupportedNode, UnsupportedOperators
from modelbuild_compiler.frontend.bounded import BOUNDED_PAIRS
from modelbuild_compiler.frontend.extents import extent_of
from modelbuild_compiler.frontend.halves import HALF_WEIGHTS
from modelbuild_compiler.frontend.interface import NOTHING_CARRIED, Carried
from modelbuild_compiler.frontend.operators.recurrent import RECURRENCE
from modelbuild_compiler.frontend.primitives import PREFIX
from modelbuild_compiler.ir.fusion import fuse
from modelbuild_compiler.ir.kernel import FallbackKernel, symbols_in
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Shape, View
from modelbuild_compiler.lowering import (  # noqa: F401
    attention,
    counted,
    elementwise,
    movement,
    products,
    reductions,
    resampling,
    state,
    windows,
)
from modelbuild_compiler.lowering.context import RULES, Call, Lowering
from modelbuild_compiler.lowering.recurrent import Cell, recurrence
from modelbuild_compiler.sizes import size_behind, variable, varies
from modelbuild_compiler.target.processor import Processor


def lower(
    module: IRModule,
    processor: Processor,
    carried: Carried = NOTHING_CARRIED,
    nodes: Mapping[ir.Var, str] | None = None,
) -> Program:
    """`nodes` are those of an `ImportedModel`."""
    module = relax.transform.LegalizeOps(skip_ops=sorted(name for name in RULES if PREFIX not in name))(
        module
    )
    main, program = module["main"], Program()
    lowering = Lowering(program, processor, bool(main.attrs[BOUNDED_PAIRS]))
    values: dict[ir.Var, Any] = {}
    for position, given in enumerate(main.params):
        static = position >= int(main.attrs["num_input"])
        if carried.generates and position in carried.pairs:
            values[given] = state.cache(lowering, *_tensors(given.ty)[0])
            continue
        values[given] = program.allocate(*_tensors(given.ty)[0], static)
        (program.parameters if static else program.inputs).append(values[given])
    if processor.multiplies_halves:
        lowering.half_weights = {values[main.params[int(n)]].buffer for n in main.attrs[HALF_WEIGHTS]}

    def value_of(expr: ir.Expr) -> Any:
        if isinstance(expr, ir.Var):
            return size_behind(expr) or values[expr]
        if isinstance(expr, ir.GenericConst):
            return program.constant(expr.value.numpy())
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return expr.value
        if isinstance(expr, ir.Tuple):
            return tuple(map(value_of, expr.fields))
        if isinstance(expr, ir.TupleGetItem):
            return value_of(expr.tuple_value)[expr.index]
        if isinstance(expr, relax.ShapeExpr):
            return tuple(map(extent_of, expr.values))
        if ir.is_prim_expr(expr):
            return extent_of(expr)
        if expr.op.name == "relax.call_tir":
            return _fallback(program, module, expr, value_of(expr.args[1]))
        if expr.op.name == "relax.call_dps_packed" and expr.args[0].global_symbol.startswith(PREFIX):
            name, _, attributes = expr.args[0].global_symbol.partition(" ")
            call = Call(json.loads(attributes), *_tensors(expr.ty)[0])
            return RULES[f"relax.{name}"](lowering, call, *value_of(expr.args[1]))
        if expr.op.name == "relax.call_dps_packed":
            cell = Cell(**json.loads(expr.args[0].global_symbol.removeprefix(RECURRENCE)))
            return recurrence(lowering, cell, *value_of(expr.args[1]))
        if expr.op.name not in RULES:
            raise UnsupportedOperators(
                [UnsupportedNode(expr.op.name, "one that TVM imports but cannot lower")]
            )
        call, arguments = Call(expr.attrs, *_tensors(expr.ty)[0]), tuple(map(value_of, expr.args))
        result = RULES[expr.op.name](lowering, call, *arguments)
        if isinstance(result, View) and result not in (each for each in arguments if isinstance(each, View)):
            lowering.origins.setdefault(result, (expr.op.name.removeprefix("relax."), call, arguments))
        return result

    named = 0
    for block in main.body.blocks:
        for binding in block.bindings:
            value = value_of(binding.value)
            if isinstance(binding, relax.MatchCast):
                # It gives the same sizes by other formulas.
                value = lowering.rearrange(value, partial(replace, shape=_tensors(binding.var.ty)[0][0]))
            values[binding.var] = value
            if nodes and binding.var in nodes:
                program.origins |= {k.writes[0]: (nodes[binding.var], k) for k in program.kernels[named:]}
                named = len(program.kernels)
    result = value_of(main.body.body)
    inputs = [values[given] for given in main.params]
    state.declare_results(program, inputs, result if isinstance(result, tuple) else [result], carried)
    program.origins |= {kernel.writes[0]: ("", kernel) for kernel in program.kernels[named:]}
    fuse(program)
    return program


def _fallback(
    program: Program, module: IRModule, call: ir.Call, arguments: tuple[View, ...]
) -> View | tuple[View, ...]:
    static = all(view.buffer.static for view in arguments) and not symbols_in(
        arguments, [n for shape, _ in _tensors(call.ty) for n in shape]
    )
    inputs = tuple(map(program.dense, arguments))
    outputs = tuple(program.allocate(shape, dtype, static) for shape, dtype in _tensors(call.ty))
    name = call.args[0].name_hint.rstrip("0123456789_")
    function = _in_our_sizes(module[call.args[0]], [*inputs, *outputs])
    program.kernels.append(FallbackKernel(name, function, inputs, outputs))
    return outputs if isinstance(call.ty, ir.TupleType) else outputs[0]


def _in_our_sizes(function: tirx.PrimFunc, views: list[View]) -> tirx.PrimFunc:
    """TVM gives each function variables of its own for the extents that vary."""
    arrays = [array for array in function.params if tirx.is_buffer_var(array)]
    pairs = (
        pair
        for array, view in zip(arrays, views, strict=True)
        for pair in zip(array.shape, view.shape, strict=True)
    )
    ours = {
        theirs: variable(extent) for theirs, extent in pairs if isinstance(theirs, ir.Var) and varies(extent)
    }
    return tvm_ffi.structural_map(function, (ir.Var, lambda each: ours.get(each, each))) if ours else function


def _tensors(kind: ir.Type) -> list[tuple[Shape, str]]:
    fields = kind.fields if isinstance(kind, ir.TupleType) else [kind]
    return [(tuple(map(extent_of, field.shape.values)), str(field.dtype)) for field in fields]
