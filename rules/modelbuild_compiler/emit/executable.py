"""Turns a scheduled program into Relax functions that call TIR, and those into an executable.

`transform_params(parameters...)` runs the kernels that depend on no input: it folds, transforms and packs.
`main(inputs..., transformed...)` runs the rest.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import tvm
from tvm import IRModule, ir, relax, tirx
from tvm.relax.backend.cpu_generic import pipeline as relax_passes
from tvm.s_tir.pipeline import default_s_tir_pipeline
from tvm.target import Target

from modelbuild_compiler.codegen.function import write_function
from modelbuild_compiler.ir.identity import kernel_id, kind_of
from modelbuild_compiler.ir.kernel import FallbackKernel, Kernel
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Buffer, View
from modelbuild_compiler.schedule.fallback import schedule_fallback
from modelbuild_compiler.target.processor import Processor

_TIR_PIPELINE = "modelbuild"


class Emitter:
    def __init__(self, program: Program, processor: Processor) -> None:
        self._program, self._processor = program, processor
        self._builder = relax.BlockBuilder()
        self._functions: dict[Kernel, ir.GlobalVar] = {}
        self._static = [kernel for kernel in program.kernels if kernel.writes[0].static]
        self._dynamic = [kernel for kernel in program.kernels if not kernel.writes[0].static]
        read = dict.fromkeys(buffer for kernel in self._dynamic for buffer in kernel.reads)
        #: What `transform_params` hands to `main`.
        self.transformed = [View.dense(b, [b.size]) for b in read if b.static and b not in program.constants]

    def add_transform(self) -> None:
        self._add(
            "transform_params", self._program.parameters, {}, self._static, self.transformed, as_tuple=True
        )

    def add_main(self, embedded: Sequence[np.ndarray] | None = None) -> None:
        """With `embedded`, the results of `transform_params`, it takes only the inputs."""
        arguments, known = self._program.inputs + self.transformed, {}
        if embedded is not None:
            arguments = self._program.inputs
            known = {view.buffer: array for view, array in zip(self.transformed, embedded, strict=True)}
        outputs = self._program.outputs
        self._add("main", arguments, known, self._dynamic, outputs, as_tuple=len(outputs) != 1)

    def build(self, target: Target) -> relax.VMExecutable:
        passes = relax_passes.dataflow_lower_passes(target)[1:] + relax_passes.finalize_passes(target)
        # The virtual machine checks the arguments of `main`, and everything after that has a fixed shape.
        with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
            pipeline = tvm.transform.Sequential(passes)
            return relax.build(
                self._builder.get(), target, relax_pipeline=pipeline, tir_pipeline=_TIR_PIPELINE
            )

    def _add(
        self,
        name: str,
        arguments: Sequence[View],
        known: Mapping[Buffer, np.ndarray],
        kernels: Sequence[Kernel | FallbackKernel],
        results: Sequence[View],
        as_tuple: bool,
    ) -> None:
        builder, arrays = self._builder, {**self._program.constants, **known}
        variables = [relax.Var(f"x{n}", _type(view)) for n, view in enumerate(arguments)]
        tensors = {
            view.buffer: (variable, view.shape) for view, variable in zip(arguments, variables, strict=True)
        }

        def tensor(view: View) -> ir.Expr:
            if not view.size:
                return builder.emit(relax.op.builtin.alloc_tensor(relax.ShapeExpr(view.shape), view.dtype, 0))
            if view.buffer not in tensors:
                tensors[view.buffer] = relax.const(arrays[view.buffer], view.dtype), (view.buffer.size,)
            value, shape = tensors[view.buffer]
            return value if shape == view.shape else builder.emit(relax.op.reshape(value, view.shape))

        with builder.function(name, variables):
            with builder.dataflow():
                for kernel in kernels:
                    if isinstance(kernel, FallbackKernel):
                        inputs, outputs = kernel.inputs, kernel.outputs
                    else:
                        inputs, outputs = (
                            tuple(View.dense(b, [b.size]) for b in side)
                            for side in (kernel.reads, kernel.writes)
                        )
                    call = relax.call_tir(
                        self._function(kernel), list(map(tensor, inputs)), list(map(_type, outputs))
                    )
                    value = builder.emit(call)
                    for position, view in enumerate(outputs):
                        part = (
                            value if len(outputs) == 1 else builder.emit(relax.TupleGetItem(value, position))
                        )
                        tensors[view.buffer] = part, view.shape
                values = list(map(tensor, results))
                result = builder.emit_output(relax.Tuple(values) if as_tuple else values[0])
            builder.emit_func_output(result)

    def _function(self, kernel: Kernel | FallbackKernel) -> ir.GlobalVar:
        if isinstance(kernel, FallbackKernel):
            return self._builder.add_func(
                schedule_fallback(kernel.function, self._processor.cores), f"fallback_{kernel.name}"
            )
        kernel = kernel.anonymous()
        if kernel not in self._functions:
            function = write_function(kernel, self._processor).with_attr("modelbuild.scheduled", True)
            self._functions[kernel] = self._builder.add_func(
                function, f"{kind_of(kernel)}_{kernel_id(kernel)[:8]}"
            )
        return self._functions[kernel]


def _type(view: View) -> relax.TensorType:
    return relax.TensorType(view.shape, view.dtype)


def _tir_pipeline() -> tuple:
    """Scheduled kernels are already in their final form, so only the others go through TVM's lowering."""
    standard, *finalizers = default_s_tir_pipeline()

    def lower(module: IRModule) -> IRModule:
        scheduled = tirx.transform.Filter(lambda function: "modelbuild.scheduled" in function.attrs)(module)
        others = tirx.transform.Filter(lambda function: "modelbuild.scheduled" not in function.attrs)(module)
        result = tirx.transform.MakePackedAPI()(scheduled)
        result.update(standard(others))
        return result

    return lower, *finalizers


tirx.register_tir_pipeline(_TIR_PIPELINE, _tir_pipeline)
