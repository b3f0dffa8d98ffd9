"""Up to which lengths a generator's trace holds. Past a branch on a length, the graph is another model."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import torch

from modelbuild.api import Context
from modelbuild_compiler.feedback import PAST, SOURCE, TOKENS, Generation
from modelbuild_rules.onnx.export import traced_sizes
from modelbuild_rules.shared.checks.signature import InputSpec

_LONGEST = 2**20


def within_guards(
    context: Context, generation: Generation, program: torch.onnx.ONNXProgram, inputs: tuple[InputSpec, ...]
) -> Generation:
    """Tracing takes every size to be above 1. The check, which runs such sizes, covers those."""
    sizes = [
        (dim, size.node) for dim, size in traced_sizes(program, inputs) if isinstance(size, torch.SymInt)
    ]
    traced, shapes = {dim: node.hint for dim, node in sizes}, sizes[0][1].shape_env
    conditions = [guard.expr for guard in shapes.guards]
    conditions += [each.expr for listed in shapes.deferred_runtime_asserts.values() for each in listed]

    def fails(**lengths: int) -> bool:
        values = {node._expr: (traced | lengths)[dim] for dim, node in sizes}
        return any(condition.subs(values) == False for condition in conditions)  # noqa: E712

    def longest(name: str, declared: int | None, failing: Callable[[int], bool]) -> int | None:
        # A guard that a length is not the greatest only tells a slice from the whole.
        lengths = range(traced[PAST] + traced[TOKENS], declared or _LONGEST)
        if not lengths or not failing(lengths[-1]):
            return declared
        most = lengths[bisect_left(lengths, True, key=failing)] - 1
        context.warn(f"the model computes otherwise past {most} tokens, so that is the most for dims.{name}")
        return most

    def fails_in_all(total: int) -> bool:
        return any(fails(**{TOKENS: n, PAST: total - n}) for n in (traced[TOKENS], total - traced[PAST]))

    generation = replace(generation, positions=longest("context", generation.positions, fails_in_all))
    if not generation.source_positions:
        return generation
    sources = longest(SOURCE, generation.source_positions, lambda length: fails(**{SOURCE: length}))
    return replace(generation, source_positions=sources)
