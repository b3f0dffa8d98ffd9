"""A program for TVM's virtual machine that calls a library's entries, so that stock TVM can run it.

`transform_params(parameters...)` gives a tuple, and `main(inputs..., that tuple...)` the outputs.
"""

from collections.abc import Sequence

import tvm
from tvm import ir, relax
from tvm.target import Target

from modelbuild_compiler.emit.plan import ARENA, PREPARED, EntryPoint, Plan
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.sizes import upper, varies


def tvm_source(plan: Plan) -> str:
    """C that holds the program, and the functions that it calls."""
    builder, functions = relax.BlockBuilder(), []
    parameters = dict(zip(plan.parameters, map(_type, plan.program.parameters), strict=False))
    inputs = dict(zip(plan.inputs, map(_given, plan.program.inputs), strict=True))
    outputs = dict(zip(plan.outputs, map(_type, plan.program.outputs), strict=True))
    results = dict(zip(plan.outputs, plan.program.outputs, strict=True))

    def define(
        name: str, entry: str, given: dict[int, ir.Type], made: dict[int, ir.Type], returned: Sequence[int]
    ) -> None:
        point: EntryPoint = getattr(plan, entry)
        made = {**made, ARENA: _bytes(point.arena_bytes)}
        # An output whose shape varies has a second tensor, past the last base, that receives the shape.
        varying = {base: view for base, view in results.items() if base in returned and varies(*view.shape)}
        made |= {
            base + len(outputs): relax.TensorType([view.rank], "int64") for base, view in varying.items()
        }
        values = {base: relax.Var(f"x{base}", kind) for base, kind in given.items()}
        with builder.function(name, list(values.values())):
            for base, kind in made.items():
                values[base] = builder.emit(relax.op.builtin.alloc_tensor(kind.shape, str(kind.dtype), 0))
            callee = relax.ExternFunc(f"{plan.symbol}_{entry}")
            builder.emit(relax.Call(callee, list(values.values()), ty_args=[relax.TupleType([])]))
            for base, view in varying.items():
                values[base] = _cut(builder, values[base], view, values[base + len(outputs)])
            chosen = [values[base] for base in returned]
            builder.emit_func_output(
                chosen[0] if len(chosen) == 1 and name == "main" else relax.Tuple(chosen)
            )
        functions.append(
            f"MB_PUBLIC int __tvm_ffi_{plan.symbol}_{entry}("
            "void *self, const TVMFFIAny *tensors, int32_t count, TVMFFIAny *result) {\n"
            f"  static const size_t bases[] = {{{', '.join(map(str, values))}}};\n"
            f"  return (void)self, (void)result, mb_tvm_call(&mb_{entry}_entry, bases, tensors, count);\n}}"
        )

    transformed: dict[int, ir.Type] = {}
    if plan.prepare:
        prepared = {PREPARED: _bytes(plan.prepared_bytes)}
        transformed = prepared | {base: kind for base, kind in parameters.items() if plan.run.uses(base)}
        define("transform_params", "prepare", parameters, prepared, list(transformed))
    define("main", "run", inputs | transformed, outputs, list(outputs))

    passes = [relax.transform.VMShapeLower(), relax.transform.AttachGlobalSymbol()]
    passes = [relax.transform.LowerAllocTensor(), relax.transform.LowerRuntimeBuiltin(), *passes]
    module = builder.get()
    for name, function in module.functions_items():
        module[name] = function.with_attr("relax.force_pure", True)
    executable = relax.build(module, Target("llvm"), relax_pipeline=tvm.transform.Sequential(passes))
    program = tvm.get_global_func("runtime.ModulePackImportsToC")(executable.mod, False, "")
    exported = "MB_PUBLIC extern const unsigned char __tvm_ffi__library_bin[];"
    return "\n".join(['#include "stock_tvm.h"', *functions, exported, program])


def _type(view: View) -> relax.TensorType:
    return relax.TensorType([upper(extent) for extent in view.shape], view.dtype)


def _given(view: View) -> relax.TensorType:
    """The C checks a shape that varies."""
    return relax.TensorType(ndim=view.rank, dtype=view.dtype) if varies(*view.shape) else _type(view)


def _cut(builder: relax.BlockBuilder, room: ir.Expr, view: View, extents: ir.Expr) -> ir.Expr:
    """An output, with the shape that it turned out to have."""

    def call(function: str, kind: ir.Type, *arguments: ir.Expr) -> ir.Expr:
        return builder.emit(relax.Call(relax.ExternFunc(function), arguments, ty_args=[kind]))

    shape = call("vm.builtin.tensor_to_shape", relax.ShapeType(ndim=view.rank), extents)
    return call("vm.builtin.reshape", _given(view), room, shape)


def _bytes(count: int) -> relax.TensorType:
    return relax.TensorType([max(count, 1)], "uint8")
