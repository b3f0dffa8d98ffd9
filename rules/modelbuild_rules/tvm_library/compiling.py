"""The step that compiles a graph and links its library."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from modelbuild.api import ActionError, Context
from modelbuild.runtime.api import STATIC_FILE, Device, Dimension, Manifest, Tensor, without_torch
from modelbuild_compiler.dims import Dims
from modelbuild_compiler.emit.files import DEFAULT_SYMBOL
from modelbuild_compiler.feedback import Feedback
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_rules.shared.contracts import Count
from modelbuild_rules.shared.devices.resolve import machine_for, resolve_device
from modelbuild_rules.shared.graphs.files import MODEL
from modelbuild_rules.shared.graphs.generators import stored_files
from modelbuild_rules.shared.libraries.parts import (
    GRAPH_FILE,
    compiler_errors,
    warn_of_unused_dims,
    write_parameters,
)
from modelbuild_rules.shared.schedules.schedules_file import records_for
from modelbuild_rules.shared.toolchain import linking
from modelbuild_rules.tvm_library.steps import CompileArguments, CompileResults

with without_torch():
    from modelbuild_compiler.compile import TensorSpec, compile_model

#: Code reaches its data by 32-bit offsets, and packing can double the weights.
EMBEDDING_LIMIT = 1_000_000_000


@dataclass(frozen=True)
class Recipe:
    """All that decides a library, beside its graph and weights."""

    device: Device
    dims: Dims
    schedules: Mapping[str, Any] | None = None
    symbol: str = DEFAULT_SYMBOL
    link: str = "shared"
    #: Whether a CUDA library holds source and not a cubin.
    as_source: bool = False

    def build(
        self, graph: onnx.ModelProto, embedded: Mapping[str, np.ndarray] | None, folder: Path
    ) -> tuple[Manifest, list[str]]:
        """Writes the library and its manifest, and returns the manifest and the compiler's warnings."""
        with compiler_errors():
            machine = machine_for(self.device)
            compiled = compile_model(
                graph, machine, self.dims, embedded, self.schedules, self.symbol, self.as_source
            )
        static, as_source = self.link == "static", self.as_source
        library = folder / (STATIC_FILE if static else self.device.target.library)
        if as_source:
            linking.link_for_tvm(compiled.code, self.device, library)
        else:
            linking.link_library(compiled.code, self.device, folder, static=static)
        files = stored_files(graph)
        for name, text in files.items():
            (folder / name).write_text(text, "utf-8")
        manifest = Manifest(
            device=self.device,
            inputs=_tensors(compiled.inputs),
            outputs=_tensors(compiled.outputs),
            params="separate" if embedded is None else "embedded",
            parameters=_tensors(compiled.parameters),
            constants=_tensors(compiled.constants),
            kernels=compiled.kernels,
            kernels_tuned=compiled.tuned_kernels,
            library_bytes=library.stat().st_size,
            tvm=metadata.version("apache-tvm"),
            gpu_code=self.device.cuda and ("source" if as_source else "cubin"),
            symbol=None if as_source else self.symbol,
            link=self.link,
            arena_bytes=None if as_source else compiled.code.arena_bytes,
            dims=tuple(Dimension(name, **asdict(sizes)) for name, sizes in compiled.dims.items()),
            stateful=not as_source and compiled.code.plan.keeps_state,
            context=compiled.context or None,
            tokenizer_files=tuple(files),
        )
        manifest.write(folder)
        return manifest, compiled.warnings


def compile_library(context: Context) -> None:
    args = CompileArguments.of(context)
    device = resolve_device(args.device, context.machine)
    schedules, about_schedules = given_schedules(context, device)
    recipe = Recipe(device, args.dims, schedules, args.symbol, args.link, args.gpu_code == "source")
    graph, embedded = _graph_and_embedded(context, args)
    with compiler_errors():
        feedback = Feedback.of(graph).with_state(args.state or {})
        feedback.store(graph)
        warn_of_unused_dims(context, graph, feedback.dims(args.dims))
    manifest, warnings = recipe.build(graph, embedded, context.out)
    for warning in about_schedules + warnings:
        context.warn(warning)
    if schedules and not manifest.kernels_tuned:
        context.warn(
            f"none of the library's {manifest.kernels} kernels uses a record from `schedules`. "
            "Records apply only to the kernels, device and dims that they were tuned for."
        )
    CompileResults(compiled=Count(1), kernels=manifest.kernels, kernels_tuned=manifest.kernels_tuned).report(
        context
    )


def given_schedules(context: Context, device: Device) -> tuple[Mapping[str, Any] | None, list[str]]:
    """The device's records among those that `schedules` names, by kernel, and any warnings."""
    if not context.has_input("schedules"):
        return None, []
    return records_for(context.input("schedules"), device)


def _graph_and_embedded(
    context: Context, args: CompileArguments
) -> tuple[onnx.ModelProto, Mapping[str, np.ndarray] | None]:
    if context.has_input("graph"):
        return onnx.load(context.input("graph") / GRAPH_FILE, load_external_data=False), None
    with compiler_errors():
        parts = split_model(context.input("model") / MODEL)
    size = sum(array.nbytes for array in parts.values.values())
    if size <= EMBEDDING_LIMIT:
        return parts.graph, parts.values
    excess = f"the parameters are {size:,} bytes, and a library embeds at most {EMBEDDING_LIMIT:,}"
    if args.params == "embedded":
        raise ActionError(f'{excess}. Set params = "separate".')
    context.warn(f'{excess}, so they go beside it. With params = "separate", retraining does not recompile.')
    write_parameters(parts.values, context.out)
    return parts.graph, None


def _tensors(specs: Sequence[TensorSpec]) -> tuple[Tensor, ...]:
    return tuple(Tensor(spec.name, tuple(spec.shape), spec.dtype, spec.dims) for spec in specs)
