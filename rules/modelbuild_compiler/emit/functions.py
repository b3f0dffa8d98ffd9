"""The TIR of any kernel as plain loops over flat buffers, and LLVM's code for a set of functions."""

from collections.abc import Hashable, Mapping

import tvm
import tvm_ffi
from tvm import IRModule, ir, s_tir, tirx
from tvm.target import Target

from modelbuild_compiler.codegen.arm_bounds import with_arm_bounds
from modelbuild_compiler.codegen.extents import with_sizes
from modelbuild_compiler.codegen.function import write_function
from modelbuild_compiler.ir.kernel import FallbackKernel, Kernel
from modelbuild_compiler.ir.wrapping import wrapping
from modelbuild_compiler.schedule.fallback import schedule_fallback
from modelbuild_compiler.target.processor import Processor

#: Those of TVM's own pipeline that apply to a CPU. `StorageRewrite` is left out, as it makes buffers overlap.
_FALLBACK_PASSES = (
    s_tir.transform.CanonicalizeLoop(),
    s_tir.transform.LowerInitBlock(),
    s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
    s_tir.transform.ConvertBlocksToOpaque(),
    s_tir.transform.CompactBufferAllocation(),
    s_tir.transform.LowerMatchBuffer(),
    s_tir.transform.StmtSimplify(),
    s_tir.transform.LowerOpaqueBlock(),
    tirx.transform.FlattenBuffer(),
    tirx.transform.NarrowDataType(32),
    tirx.transform.VectorizeLoop(),
    s_tir.transform.HoistIfThenElse(),
    tirx.transform.UnrollLoop(),
    s_tir.transform.RenormalizeSplitPattern(),
    tirx.transform.StmtSimplify(),
    tirx.transform.RemoveNoOp(),
    s_tir.transform.RewriteUnsafeSelect(),
)
_UNSIGNED = ("int64", "uint64")


def identity(kernel: Kernel | FallbackKernel) -> Hashable:
    """Equal for kernels that one function can serve."""
    return kernel.anonymous() if isinstance(kernel, Kernel) else (hash(kernel.function), *kernel.symbols)


def function_of(kernel: Kernel | FallbackKernel, processor: Processor, target: Target) -> tirx.PrimFunc:
    """It takes the buffers that the kernel reads, then those that it writes."""
    if isinstance(kernel, Kernel):
        return write_function(wrapping(kernel.anonymous()), processor)
    function = plain_loops(schedule_fallback(kernel.function, processor.cores), target)
    if not kernel.symbols:
        return function
    sizes = {symbol: tirx.decl_buffer((1,), "int64", "size", layout=None) for symbol in kernel.symbols}
    arrays, given = list(function.params), len(kernel.inputs)
    body = with_sizes(function.body, sizes)
    return tirx.PrimFunc([*arrays[:given], *sizes.values(), *arrays[given:]], body)


def plain_loops(function: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """One of TVM's own operators, without blocks and over flat buffers."""
    function = function.with_attr("target", target)
    # TVM's hand-written operators leave open where in its memory a buffer starts.
    whole = {
        buffer: tirx.decl_buffer(buffer.shape, buffer.dtype, buffer.name, layout=None)
        for buffer in function.params
        if not isinstance(buffer.elem_offset, tirx.IntImm)
    }
    function = function.specialize(whole) if whole else function
    return tvm.transform.Sequential(_FALLBACK_PASSES)(IRModule({"main": function}))["main"]


def generate(functions: Mapping[str, tirx.PrimFunc], target: Target) -> tvm.runtime.Module:
    """For functions that are in their final form."""
    if target.attrs.get("mtriple", "").startswith("aarch64"):
        functions = {name: with_arm_bounds(function) for name, function in functions.items()}
    module = IRModule({name: function.with_attr("target", target) for name, function in functions.items()})
    module = IRModule(
        {name: tvm_ffi.structural_map(f, (tirx.LT, _signed)) for name, f in module.functions_items()}
    )
    passes = [tirx.transform.SkipAssert(), tirx.transform.LowerIntrin()]
    return tvm.get_global_func("target.build.llvm")(tvm.transform.Sequential(passes)(module), target)


def _signed(test: tirx.LT) -> ir.Expr:
    """Bounds are tested on unsigned positions, and TVM refuses one that it finds to be negative.

    LLVM joins the two comparisons again. Kernels keep the first form, since tuning records name their code.
    """
    if not isinstance(test.a, tirx.Cast) or (str(test.a.value.ty.dtype), str(test.a.ty.dtype)) != _UNSIGNED:
        return test
    if isinstance(test.b, tirx.IntImm) and test.b.value < 2**63:
        return tirx.And(test.a.value >= 0, test.a.value < tirx.IntImm("int64", test.b.value))
    return test
