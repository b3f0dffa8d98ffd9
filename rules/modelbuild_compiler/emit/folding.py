"""Runs the kernels that depend on no input on this machine, for a library that embeds their results."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tvm
from tvm import IRModule, tirx
from tvm.target import Target

from modelbuild_compiler.emit.functions import function_of, generate, identity
from modelbuild_compiler.ir.kernel import FallbackKernel, Kernel
from modelbuild_compiler.ir.view import Buffer
from modelbuild_compiler.target.processor import Processor

#: Baseline instructions, so that every build machine agrees. They run once, so compiling quickly counts most.
_ANY_HOST = Processor(16, 16, 1, "", 0)


def fold(
    kernels: Sequence[Kernel | FallbackKernel], known: Mapping[Buffer, np.ndarray], wanted: Sequence[Buffer]
) -> Iterator[tuple[Buffer, np.ndarray]]:
    """The values of the `wanted` buffers. Each comes as soon as it is made, so that few are held at once."""
    yield from ((buffer, known[buffer]) for buffer in wanted if buffer in known)
    if not kernels:
        return
    module, names = _compiled(kernels)
    last_use = {buffer: n for n, kernel in enumerate(kernels) for buffer in (*kernel.reads, *kernel.writes)}
    values, results = dict(known), set(wanted)
    for position, kernel in enumerate(kernels):
        arguments = [tvm.runtime.tensor(values[buffer].reshape(-1)) for buffer in kernel.reads]
        # Zeros, so that what a kernel leaves unwritten is the same in every build.
        written = [tvm.runtime.tensor(np.zeros(buffer.size, buffer.dtype)) for buffer in kernel.writes]
        module[names[identity(kernel)]](*arguments, *written)
        values |= {buffer: tensor.numpy() for buffer, tensor in zip(kernel.writes, written, strict=True)}
        yield from ((buffer, values[buffer]) for buffer in kernel.writes if buffer in results)
        values = {buffer: array for buffer, array in values.items() if last_use.get(buffer, -1) > position}


def _compiled(kernels: Sequence[Kernel | FallbackKernel]) -> tuple[tvm.runtime.Module, dict[object, str]]:
    target = Target({"kind": "llvm", "opt-level": 1})
    distinct = {identity(kernel): kernel for kernel in kernels}
    names: dict[object, str] = {key: f"fold_{number}" for number, key in enumerate(distinct)}
    functions = {names[key]: function_of(kernel, _ANY_HOST, target) for key, kernel in distinct.items()}
    return callable_here(functions, target), names


def callable_here(functions: Mapping[str, tirx.PrimFunc], target: Target) -> tvm.runtime.Module:
    """Compiles functions of flat buffers into this process."""
    module = IRModule(
        {
            name: function.with_attr({"global_symbol": name, "target": target.with_host(target)})
            for name, function in functions.items()
        }
    )
    module = tirx.transform.LowerTVMBuiltin()(tirx.transform.MakePackedAPI()(module))
    return generate({name.name_hint: function for name, function in module.functions_items()}, target)
