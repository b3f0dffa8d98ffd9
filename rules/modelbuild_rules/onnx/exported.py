"""A program that `torch.export` saved, as an ordinary module that takes its tensors one by one."""

import inspect
from functools import partial
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils import _pytree as pytree

from modelbuild.api import ActionError
from modelbuild_rules.onnx.holders import adopt_tensors, holder_at, refuse_training


class Exported(torch.nn.Module):
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        module = program.module()
        adopt_tensors(self, module)
        for node in module.graph.nodes:
            holder_at(self, _scope(node))
            if schema := getattr(node.target, "_schema", None):
                names = (argument.name for argument in schema.arguments)
                refuse_training(schema.name.partition("::")[2], dict(zip(names, node.args, strict=False)))
        specs = [
            spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT
        ]
        traced = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
        #: For each input, its type and its sizes, with None for those that are dynamic.
        self.examples = {
            spec.name: _described(traced[spec.name]) for spec in specs if torch.is_tensor(traced[spec.name])
        }
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in self.examples])

        def forward(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            for name, tensor in given.items():
                self._require_fit(name, tensor)
            flat = [spec.value if isinstance(spec, ConstantArgument) else given[spec.name] for spec in specs]
            results = _Interpreter(self, module).run(*flat, enable_io_processing=False)
            return pytree.tree_unflatten(results, program.call_spec.out_spec)

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward

    def _require_fit(self, name: str, tensor: torch.Tensor) -> None:
        dtype, sizes = self.examples[name]
        fits = _described(tensor)[0] == dtype and tensor.dim() == len(sizes)
        given = _described(tensor)
        if not fits or any(size not in (None, other) for size, other in zip(sizes, given[1], strict=True)):
            raise ActionError(
                f"the stored model takes '{name}' as {_shown(dtype, sizes)}, and not as {_shown(*given)}. "
                "Write that in `inputs`, or export it again with `dynamic_shapes`."
            )


def _described(tensor: Any) -> tuple[str, list[int | None]]:
    sizes = [size if isinstance(size, int) else None for size in tensor.shape]
    return str(tensor.dtype).removeprefix("torch."), sizes


def _shown(dtype: str, sizes: list[int | None]) -> str:
    return f"{dtype}[{', '.join('any' if size is None else str(size) for size in sizes)}]"


def _scope(node: torch.fx.Node) -> str:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return paths[-1] if paths and node.op == "call_function" and "empty_nn_module" not in paths[-1] else ""


class _Interpreter(torch.fx.Interpreter):
    """Takes the tensors from `root`, where an export replaces them."""

    def __init__(self, root: torch.nn.Module, stored: torch.fx.GraphModule) -> None:
        super().__init__(stored)
        self.extra_traceback = False
        self._root = root
        self._held = dict(root.named_parameters(remove_duplicate=False))
        self._held |= root.named_buffers(remove_duplicate=False)

    def fetch_attr(self, target: str) -> Any:
        return self._held[target] if target in self._held else super().fetch_attr(target)

    def run_node(self, node: torch.fx.Node) -> Any:
        call = partial(super().run_node, node)
        return holder_at(self._root, path)(call) if (path := _scope(node)) else call()
