"""Attention, with its operands laid out as its one kernel reads them."""

from dataclasses import replace

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.kernel import Attention
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Shape, View
from modelbuild_compiler.lowering.context import Call, Lowering, lowers
from modelbuild_compiler.lowering.scores import under_softmax
from modelbuild_compiler.sizes import lower, symbols_of, upper, varies

#: The kernel reads whole tiles of queries, so this many elements may follow the bias's last.
_WIDEST_TILE = 64


@lowers("own.attention")
def _attention(lowering: Lowering, call: Call, queries: View, keys: View, values: View, *bias: View) -> View:
    core = Attention(float(call.attrs["scale"]), float(call.attrs["softcap"]), "zeros")
    return _attend(lowering.program, core, queries, keys, values, *bias)


def spelled_out(lowering: Lowering, weights: View, values: View, shape: Shape) -> View | None:
    """The product of `weights` and `values`, if it ends an attention that the kernel is good at."""
    if len(shape) > 4 or values.rank < 2 or values.dtype != "float32" or weights.buffer.static:
        return None
    if weights.shape[:-1] != shape[:-1] or not (found := under_softmax(lowering, weights)):
        return None
    scores, guarded = found
    operands = [scores.queries, scores.keys.move(-1, -2), values]
    if any(lowering.encoded(view).is_8_bit for view in (scores.queries, scores.keys, values)):
        return None
    if any(varies(view.shape[-1]) or view.shape[-1] % lowering.processor.lanes for view in operands):
        return None
    if not lower(values.shape[-2]) or 0 in shape:
        return None
    outer = (1,) * (4 - len(shape)) + shape[:-2]
    operands = [view.broadcast((*outer, *view.shape[-2:])) for view in operands]
    core = Attention(scores.scale, 0.0, "guarded" if guarded else "nan")
    result = _attend(lowering.program, core, *operands, *filter(None, [scores.bias]))
    return result.splice(0, 4 - len(shape))


def _attend(program: Program, core: Attention, queries: View, keys: View, values: View, *bias: View) -> View:
    """Of [batch, heads, positions, size]. Consecutive heads of the queries share one of the keys."""
    (batch, heads, count, _), shared, width = queries.shape, keys.shape[1], values.shape[3]
    group = 1 if heads == shared else heads // shared
    # What an encoder gives is read again for each token, a head at a time.
    is_kept = lower(count) == 1 and not set(symbols_of(count)) & set(symbols_of(keys.shape[2]))
    arranged = program.dense if is_kept and program.generates else program.rows
    inputs = [program.rows(queries).split(1, shared, group), arranged(keys), arranged(values)]
    for view in bias:
        if program.known(view) != 0:
            view = _queries_innermost(program, view.broadcast((batch, heads, count, keys.shape[2])))
            inputs.append(view.split(1, shared, group))
    shape = (batch, shared, group, count, width)
    result = program.run(core, inputs, formula.core("float32").formula(), shape, (0, 3, 1, 2, 4))
    return program.reshape(result, (batch, heads, count, width))


def _queries_innermost(program: Program, bias: View) -> View:
    if not bias.strides[2] or upper(bias.shape[2]) == 1:
        return bias
    copy = program.copy(bias.distinct(), (0, 1, 3, 2))
    flat = View.dense(copy.buffer, [copy.size])
    roomy = program.pad(flat, [(0, _WIDEST_TILE)], program.scalar(0, bias.dtype))
    return replace(copy, buffer=roomy.buffer).broadcast(bias.shape)
