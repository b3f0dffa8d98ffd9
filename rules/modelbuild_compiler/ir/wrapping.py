"""Integer arithmetic that wraps around, as NumPy's and ONNX Runtime's does.

TVM tells LLVM that arithmetic of 32 and 64 bits never overflows, signed or not. LLVM then takes `x < x + 1`
for true, and an unsigned `0 - x` for 0. That suits positions, but not a model's data.
"""

from dataclasses import replace

from modelbuild_compiler.ir.formula import Formula, Term
from modelbuild_compiler.ir.kernel import Kernel, Reduction

#: Before an operation's name, it asks for the one that wraps.
WRAPPING = "wrapping_"
_OPERATIONS = ("add", "subtract", "multiply", "negative", "abs")


def wrapping(kernel: Kernel) -> Kernel:
    """It is applied as code is emitted, so that tuning records name the same code with it as without."""
    core = kernel.core
    if isinstance(core, Reduction):
        core = replace(core, body=_wrapping(core.body))
    return replace(kernel, core=core, formula=_wrapping(kernel.formula))


def _wrapping(formula: Formula) -> Formula:
    return tuple(replace(term, op=WRAPPING + term.op) if _may_overflow(term) else term for term in formula)


def _may_overflow(term: Term) -> bool:
    return term.op in _OPERATIONS and term.dtype.endswith(("int32", "int64"))
