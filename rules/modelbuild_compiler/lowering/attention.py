"""Attention, with its operands laid out as its one kernel reads them."""

from dataclasses import replace

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.kernel import Attention
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.lowering.context import Call, Lowering, lowers
from modelbuild_compiler.sizes import lower, symbols_of, upper

#: The kernel reads whole tiles of queries, so this many elements may follow the bias's last.
_WIDEST_TILE = 64


@lowers("own.attention")
def _attention(lowering: Lowering, call: Call, queries: View, keys: View, values: View, *bias: View) -> View:
    """Of [batch, heads, positions, size]. Consecutive heads of the queries share one of the keys."""
    program, (batch, heads, count, _), shared = lowering.program, call.shape, keys.shape[1]
    # What an encoder gives is read again for each token, a head at a time.
    is_kept = lower(count) == 1 and not set(symbols_of(count)) & set(symbols_of(keys.shape[2]))
    arranged = program.dense if is_kept and program.caches else program.rows
    inputs = [program.rows(queries).split(1, shared, heads // shared), arranged(keys), arranged(values)]
    for view in bias:
        if program.known(view) != 0:
            view = _queries_innermost(program, view.broadcast((batch, heads, count, keys.shape[2])))
            inputs.append(view.split(1, shared, heads // shared))
    core = Attention(float(call.attrs["scale"]), float(call.attrs["softcap"]))
    shape = (batch, shared, heads // shared, *call.shape[2:])
    result = program.run(core, inputs, formula.core("float32").formula(), shape, (0, 3, 1, 2, 4))
    return program.reshape(result, call.shape)


def _queries_innermost(program: Program, bias: View) -> View:
    if not bias.strides[2] or upper(bias.shape[2]) == 1:
        return bias
    copy = program.copy(bias.distinct(), (0, 1, 3, 2))
    flat = View.dense(copy.buffer, [copy.size])
    roomy = program.pad(flat, [(0, _WIDEST_TILE)], program.scalar(0, bias.dtype))
    return replace(copy, buffer=roomy.buffer).broadcast(bias.shape)
