"""Writes a plan as C: the header that users include, and the tables that the files of `c/` follow."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod
from pathlib import Path
from string import Template

import numpy as np

from modelbuild_compiler.dims import SizeRange
from modelbuild_compiler.emit.c_text import identifiers, literal
from modelbuild_compiler.emit.generation import generation_source
from modelbuild_compiler.emit.plan import (
    ARENA,
    IMAGE,
    KEPT,
    NEXT,
    PREPARED,
    SIZES,
    EntryPoint,
    Invocation,
    Plan,
)
from modelbuild_compiler.emit.shapes import shapes_source
from modelbuild_compiler.feedback import Generation
from modelbuild_compiler.frontend.interface import TensorSpec
from modelbuild_compiler.target.processor import CACHE_LINE

RUNTIME = Path(__file__).with_name("c")
IMAGE_FILE = "image.bin"

_SAFETENSORS_KINDS = {"float": "F", "bfloat": "BF", "int": "I", "uint": "U", "bool": "BOOL"}


@dataclass(frozen=True)
class Declarations:
    """The names, shapes and types of a plan's tensors."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    parameters: Sequence[TensorSpec]
    #: In the order in which the inputs have them.
    dims: Mapping[str, SizeRange] = field(default_factory=dict)
    generation: Generation | None = None
    #: The most tokens that a generator holds.
    context: int = 0


def _buffer_bytes(plan: Plan) -> int:
    return max(entry.arena_bytes for entry in plan.running)


def arena_bytes(plan: Plan) -> int:
    """The buffers, the calling thread's scratch, and room to align them."""
    return _buffer_bytes(plan) + plan.routines.scratch_bytes + CACHE_LINE


def header(plan: Plan, declared: Declarations) -> str:
    upper = plan.symbol.upper()

    def positions(role: str, specs: Sequence[TensorSpec]) -> str:
        names = identifiers(f"{upper}_{role}", [spec.name for spec in specs])
        rows = [f"  {n}, /* {spec.dtype} {list(spec.shape)} */" for n, spec in zip(names, specs, strict=True)]
        return "\n".join([*rows, f"  {upper}_NUM_{role}S"])

    names = identifiers(f"{upper}_DIM", list(declared.dims))
    dims = [
        f"  {name}, /* {sizes.min} to {sizes.max}"
        + f" in multiples of {sizes.multiple_of}" * (sizes.multiple_of > 1)
        + " */"
        for name, sizes in zip(names, declared.dims.values(), strict=True)
    ]

    def filled(file: str, **values: object) -> str:
        text = (RUNTIME / file).read_text(encoding="ascii")
        return Template(text).substitute(symbol=plan.symbol, SYMBOL=upper, **values)

    more = filled("state.h.in") * plan.keeps_state + filled("cuda.h.in") * plan.on_gpu
    if declared.generation:
        more += filled("generation.h.in", context=declared.context, vocabulary=declared.generation.vocabulary)
    return filled(
        "interface.h.in",
        more=more,
        inputs=positions("INPUT", declared.inputs),
        outputs=positions("OUTPUT", declared.outputs),
        dims="\n".join([*dims, f"  {upper}_NUM_DIMS"]),
        arena_bytes=arena_bytes(plan),
    )


def tables(plan: Plan, declared: Declarations) -> str:
    """All that the files of `c/` need to know of one model."""
    symbol, routines = plan.symbol, plan.routines
    entries = plan.entries
    calls = [call for entry in entries.values() for call in entry.calls]
    tensors = [*declared.inputs, *declared.outputs]
    bases = {"IMAGE": IMAGE, "ARENA": ARENA, "PREPARED": PREPARED, "SIZES": SIZES, "KEPT": KEPT, "NEXT": NEXT}
    bases["PARAMETERS"] = plan.parameters.start
    bases |= {"INPUTS": plan.inputs.start, "OUTPUTS": plan.outputs.start, "BASES": plan.outputs.stop}
    lines = [
        header(plan, declared),
        f"#define MB_NAME(name) {symbol}_##name",
        f"#define MB_CODE(name) {symbol.upper()}_##name",
        f"#define MB_GPU {int(plan.on_gpu)}",
        f"#define MB_SEPARATE {int(plan.prepare is not None)}",
        f"#define MB_MOST_ARGUMENTS {max((len(call.arguments) for call in calls), default=1)}",
        f"#define MB_SCRATCH_BYTES ((size_t){routines.scratch_bytes}u)",
        f"#define MB_PREPARED_BYTES ((size_t){plan.prepared_bytes}u)",
        f"#define MB_BUFFER_BYTES ((size_t){_buffer_bytes(plan)}u)",
        f"#define MB_KEPT_BYTES ((size_t){plan.kept_bytes}u)",
        f"#define MB_PARALLEL {int(any(c.routine.parallel for e in plan.running for c in e.calls))}",
        f"#define MB_STATEFUL {int(bool(plan.program.state))}",
        f"#define MB_GENERATES {int(bool(declared.generation))}",
        f"#define MB_SYMBOLS {len(plan.symbols)}",
        f"#define MB_EXTENTS {sum(len(spec.shape) for spec in tensors)}",
        f"#define MB_IMAGE_FILE {literal(IMAGE_FILE)}",
        f"enum {{ {', '.join(f'MB_{name} = {base}' for name, base in bases.items())} }};",
        '#include "plan.h"',
        *(f"mb_kernel {name};" for name in dict.fromkeys(call.routine.name for call in calls)),
        *(f"mb_task {name};" for name in routines.tasks),
        _array("mb_task *const mb_tasks", [*routines.tasks, "NULL"]),
        *(line for name, entry in entries.items() for line in _entry(name, entry)),
        *shapes_source(plan),
        _array(f"const {symbol}_tensor mb_tensors", _tensors(declared)),
        _array("const size_t mb_alignments", [str(np.dtype(spec.dtype).itemsize) for spec in tensors]),
    ]
    if declared.generation:
        lines += generation_source(plan, declared.generation)
    if plan.prepare:
        lines.append(
            _array("const mb_parameter mb_parameters", [*map(_parameter, declared.parameters), "{0}"])
        )
    return "\n".join([*lines, '#include "image.h"', '#include "share.h"', ""])


def _entry(name: str, entry: EntryPoint) -> Iterator[str]:
    steps, places, first = [], [], 0
    for step in entry.steps:
        if isinstance(step, Invocation):
            kernel, kind, arguments, target = step.routine.name, "MB_CALL", step.arguments, 0
        else:
            action = "MB_FAIL" if step.target is None else "MB_JUMP"
            kind = f"{action}_{'UNLESS' if step.when else 'IF'}_ZERO"
            kernel, arguments, target = "NULL", (step.size,), step.target or 0
        steps.append(f"{{{kernel}, {kind}, {first}, {len(arguments)}, {target}}}")
        places.append(", ".join(f"{{{p.base}, {p.offset}u}}" for p in arguments))
        first += len(arguments)
    yield _array(f"const mb_step mb_{name}_steps", [*steps, "{0}"])
    yield _array(f"const mb_place mb_{name}_places", [*places, "{0}"])
    fields = f"mb_{name}_steps, {len(steps)}, mb_{name}_places, {entry.arena_bytes}u"
    yield f"static const mb_entry mb_{name}_entry = {{{fields}}};"


def _array(declaration: str, rows: Sequence[str]) -> str:
    return f"static {declaration}[] = {{\n" + "".join(f"  {row},\n" for row in rows) + "};"


def _tensors(declared: Declarations) -> list[str]:
    starts = accumulate((len(spec.shape) for spec in declared.inputs), initial=0)
    dims = [f"mb_input_dims + {start}" for start, _ in zip(starts, declared.inputs, strict=False)]
    rows = zip([*declared.inputs, *declared.outputs], dims + ["NULL"] * len(declared.outputs), strict=True)
    return [f"{{{literal(s.name)}, {literal(s.dtype)}, {_extents(s)}, {own}}}" for s, own in rows]


def _parameter(spec: TensorSpec) -> str:
    name, kind = json.dumps(spec.name, ensure_ascii=False)[1:-1], spec.dtype.rstrip("0123456789")
    dtype = _SAFETENSORS_KINDS.get(kind, kind) + spec.dtype.removeprefix(kind)
    return f"{{{literal(name)}, {literal(dtype)}, {_extents(spec)}, {np.dtype(spec.dtype).itemsize}}}"


def _extents(spec: TensorSpec) -> str:
    """Its shape, rank and bytes."""
    shape = f"(const int64_t[]){{{', '.join(map(str, spec.shape))}}}" if spec.shape else "NULL"
    return f"{shape}, {len(spec.shape)}, {prod(spec.shape) * np.dtype(spec.dtype).itemsize}u"
