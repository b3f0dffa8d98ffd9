"""The `Reduce` operators. Over no axes, one still does all that comes before and after its reduction."""

from collections.abc import Callable

from tvm import relax

from modelbuild_compiler.frontend.node import Expr, Node, converts, dtype, shape

_PLAIN = {
    "Sum": relax.op.sum,
    "Mean": relax.op.mean,
    "Max": relax.op.max,
    "Min": relax.op.min,
    "Prod": relax.op.prod,
}
_COMPOSITE = ("L1", "L2", "LogSum", "LogSumExp", "SumSquare")
#: Integers have no roots or logarithms, and a mean has to outlast an overflow of its sum.
_WIDER = {"L2": "float64", "LogSum": "float64", "LogSumExp": "float64", "Mean": "int64"}


@converts(*(f"Reduce{name}" for name in (*_PLAIN, *_COMPOSITE)))
def _reduction(node: Node) -> Expr:
    name, x, kind = node.proto.op_type.removeprefix("Reduce"), node[0], dtype(node[0])
    axes = node.known(1, node.get("axes")) or []
    if not axes and not node.get("noop_with_empty_axes"):
        axes = list(range(len(shape(x))))

    def over_axes(operator: Callable[..., Expr], values: Expr) -> Expr:
        return node.emit(operator(values, axes, keepdims=True) if axes else values)

    if "float" not in kind and name in _WIDER and (name, kind) != ("Mean", "uint64"):
        x = node.emit(relax.op.astype(x, _WIDER[name]))
    if name in _PLAIN:
        result = over_axes(_PLAIN[name], x)
    elif name == "LogSumExp":
        # An infinite peak is not taken out, since that would leave NaN.
        peak = over_axes(relax.op.max, x)
        peak = node.emit(relax.op.where(relax.op.isfinite(peak), peak, relax.const(0, dtype(x))))
        result = relax.op.log(over_axes(relax.op.sum, relax.op.exp(x - peak))) + peak
    elif name == "LogSum":
        result = relax.op.log(over_axes(relax.op.sum, x))
    else:
        result = over_axes(relax.op.sum, relax.op.abs(x) if name == "L1" else x * x)
        result = relax.op.sqrt(result) if name == "L2" else result
    result = relax.op.astype(result, kind)
    return relax.op.squeeze(result, axes) if axes and not node.get("keepdims", 1) else result
