"""Which steps of a plan make up each fused kernel, the nodes that it came from, and the work that it does."""

from dataclasses import dataclass
from math import prod

from modelbuild_compiler.emit.plan import Invocation, Plan
from modelbuild_compiler.ir import kernel as cores
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.formula import views_of
from modelbuild_compiler.ir.kernel import Control, FallbackKernel, Kernel
from modelbuild_compiler.ir.paired import TERMS
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Buffer
from modelbuild_compiler.ir.winograd import is_needed
from modelbuild_compiler.schedule.context import work
from modelbuild_compiler.sizes import Extent, typical


@dataclass(frozen=True)
class Layer:
    """A kernel as it was before scheduling. `parts` are those that it became, by their steps in a run."""

    kernel: Kernel | FallbackKernel
    parts: dict[int, Kernel | FallbackKernel]


@dataclass(frozen=True)
class Demand:
    """What one call of a scheduled kernel has to do. Winograd's transforms count as traffic alone."""

    multiply_adds: Extent
    is_integer: bool
    weight_bytes: Extent
    activation_bytes: Extent


def layers_of(plan: Plan) -> list[Layer]:
    """In the order that they run. A kernel that a schedule added belongs to the next that it did not."""
    assert plan.program.unscheduled
    lowered = {k.writes[0]: k for k in plan.program.unscheduled.kernels if not isinstance(k, Control)}
    layers, parts = [], {}
    for position, step in enumerate(plan.run.steps):
        if isinstance(step, Invocation):
            parts[position] = step.kernel
            if step.kernel.writes[0] in lowered:
                layers.append(Layer(lowered[step.kernel.writes[0]], parts))
                parts = {}
    return layers


def nodes_of(layer: Layer, program: Program) -> list[str]:
    """The names of the nodes that were fused into a layer. That with the most work comes first."""
    stored = set(layer.kernel.reads)
    found: dict[str, int] = {}
    pending = list(layer.kernel.writes)
    for buffer in pending:
        if buffer in program.origins:
            name, kernel = program.origins[buffer]
            found[name] = max(found.get(name, 0), work(kernel) if isinstance(kernel, Kernel) else 0)
            pending += [b for b in kernel.reads if not (b.static or b in stored or b in pending)]
    in_order = [name for name in reversed(found) if name]
    main = max(in_order, key=found.__getitem__, default=None)
    return sorted(in_order, key=lambda name: name != main)


def demand_of(kernel: Kernel | FallbackKernel) -> Demand:
    if isinstance(kernel, FallbackKernel):
        views, count, is_integer = [*kernel.inputs, *kernel.outputs], 0, False
    else:
        views = [*kernel.inputs, *views_of(kernel.formula), kernel.out]
        count, is_integer = _multiply_adds(kernel)
    touched: dict[Buffer, Extent] = {}
    for view in views:
        sizes = touched.get(view.buffer, 0) + view.distinct().size * view.itemsize
        touched[view.buffer] = min(sizes, view.buffer.size * view.itemsize, key=typical)
    if isinstance(kernel, Kernel) and isinstance(kernel.core, cores.Assembly):
        # A copy into a cache writes only a part of it.
        touched[kernel.out.buffer] = sum(view.size * view.itemsize for view in kernel.inputs)
    weights = sum(size for buffer, size in touched.items() if buffer.static)
    return Demand(count, is_integer, weights, sum(touched.values()) - weights)


def _multiply_adds(kernel: Kernel) -> tuple[Extent, bool]:
    """Also whether they are the processor's products of small integers."""
    out, inputs = kernel.out, kernel.inputs
    match kernel.core:
        case cores.Contraction() if "paired" in dict(kernel.schedule):
            return out.size * (kernel.steps - kernel.steps // TERMS), False
        case cores.Contraction() | cores.GroupedProduct():
            return out.size * kernel.steps, "int" in inputs[0].dtype
        case cores.WinogradBands(tile=tile):
            images, height, width, columns = out.shape
            tiles = prod([images, ceil_div(height, tile), ceil_div(width, tile)])
            return tiles * (tile + 2) ** 2 * inputs[1].shape[-1] * columns, "int" in inputs[1].dtype
        case cores.WinogradProduct() if "slices" in (decided := dict(kernel.schedule)):
            points, short = out.shape[0], (decided["low"], decided["narrow"])
            lasts = [point == points - 1 for point in range(points)]
            needed = sum(
                is_needed(n, i, j, *short) for n in range(decided["rows"]) for i in lasts for j in lasts
            )
            return prod(out.shape[2:]) * inputs[0].shape[-1] * needed // decided["rows"], False
        case cores.WinogradProduct() | cores.WinogradSlices():
            return out.size * inputs[0].shape[-1], "int" in inputs[0].dtype
        case cores.WinogradAxis(product=product):
            return prod(product.rows_of(inputs[0])) * product.steps * out.shape[-1], False
        case cores.WinogradPhases():
            return inputs[0].size * out.shape[-1], False
        case cores.StrassenProduct(product=product):
            return prod(product.rows_of(inputs[0])) * product.steps * out.shape[-1] // 2, False
        case cores.Chain(first=first, second=second):
            (count, is_integer), (more, _) = _multiply_adds(first), _multiply_adds(second)
            return count + more, is_integer
        case cores.Attention():
            return out.size * 2 * inputs[1].shape[2], False
        case cores.Stencil() if len(inputs) > 1:
            return out.size * kernel.steps, False
        case cores.Recurrence(stages=stages):
            return inputs[0].size * ((out.shape[0] - 1) // len(stages)) * out.shape[2], False
    return 0, False
