"""TorchScript as an ordinary module. The exporter cannot see into its runtime, so here its graph is followed.

Only an export does that. Any other call goes to TorchScript itself, which is what the check compares with.
"""

import inspect
import math
import operator
import re
from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from modelbuild_rules.onnx.holders import adopt_tensors, holder_at, refuse_training

_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
_SAME_NAMES = "add sub mul neg eq ne lt le gt ge pow floordiv".split()  # noqa: SIM905
#: For operands that are no tensors. torch's own versions would fix a size that is dynamic.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {name: getattr(operator, name) for name in _SAME_NAMES}
_ON_NUMBERS |= {"floor_divide": operator.floordiv, "remainder": operator.mod, "div": operator.truediv}
_ON_NUMBERS |= {"floor": math.floor, "ceil": math.ceil, "sqrt": torch.sym_sqrt}
_ON_NUMBERS |= {"__and__": operator.and_, "__or__": operator.or_, "__not__": torch.sym_not}
_ON_NUMBERS |= {"Int": torch.sym_int, "Float": torch.sym_float, "Bool": bool}
_ON_NUMBERS |= dict.fromkeys(["ScalarImplicit", "IntImplicit", "FloatImplicit", "detach"], lambda x: x)
_ON_NUMBERS |= {"__getitem__": operator.getitem, "_set_item": operator.setitem, "list": list}
_ON_NUMBERS |= {"slice": lambda items, *bounds: items[slice(*bounds)], "__contains__": operator.contains}
_ON_NUMBERS |= {"__range_length": lambda low, high, step: len(range(low, high, step))}
_ON_NUMBERS |= {"__derive_index": lambda index, start, step: start + index * step}
_CONTAINER_METHODS = {"append", "clear", "extend", "insert", "pop", "reverse", "update", "get"}
_ON_ANYTHING: dict[str, Callable[..., Any]] = {
    "aten::size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
    "aten::numel": lambda x: x.numel(),
    "aten::len": lambda x: x.shape[0] if torch.is_tensor(x) else len(x),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::format": lambda text, *values: text,
    "aten::warn": lambda *_: None,
    "aten::_convolution": lambda *args: torch.ops.aten.convolution.default(*args[:9]),
    "aten::dict": dict,
    "prim::shape": lambda x: list(x.shape),
    "prim::Print": lambda *_: None,
    "prim::Uninitialized": lambda: None,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    # A trace computes with sizes as tensors. Here they stay numbers, until an operator needs a tensor.
    **dict.fromkeys(["prim::NumToTensor", "prim::unchecked_cast", "prim::data"], lambda x: x),
}


def without_script(module: torch.nn.Module) -> torch.nn.Module:
    """With each TorchScript module in it replaced by one that can be exported."""
    if isinstance(module, torch.jit.ScriptModule):
        return Scripted(module)
    for name, child in module.named_children():
        if (replaced := without_script(child)) is not child:
            setattr(module, name, replaced)
    return module


class Scripted(torch.nn.Module):
    def __init__(self, script: torch.jit.ScriptModule) -> None:
        super().__init__()
        adopt_tensors(self, script.eval())
        graph, originals = script.inlined_graph, dict(script.named_modules(remove_duplicate=False))
        names = {node.s("name") for node in graph.findAllNodes("prim::SetAttr")}
        written = [(path, name) for path, each in originals.items() for name in names if hasattr(each, name)]
        for path in originals:
            holder_at(self, path)
        for path, name in written:
            setattr(holder_at(self, path), name, getattr(originals[path], name))
        signature = inspect.Signature([*map(_parameter, script.forward.schema.arguments[1:])])

        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_exporting():
                call = signature.bind(*args, **kwargs)
                call.apply_defaults()
                return _Interpreter(self, originals).block(graph, [_Path(""), *call.args])[0]
            for path, name in written:
                setattr(originals[path], name, getattr(holder_at(self, path), name))
            with torch.jit.optimized_execution(False):
                result = script(*args, **kwargs)
            for path, name in written:
                setattr(holder_at(self, path), name, getattr(originals[path], name))
            return result

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward


def _parameter(argument: Any) -> inspect.Parameter:
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    name = re.sub(r"\W", "_", argument.name)
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)


class _Path(str):
    """A module, as a value in the graph."""


class _Interpreter:
    def __init__(self, root: torch.nn.Module, originals: dict[str, torch.nn.Module]) -> None:
        self._root, self._originals = root, originals
        self._values: dict[int, Any] = {}

    def block(self, block: Any, arguments: Sequence[Any]) -> list[Any]:
        self._values.update(zip((value.unique() for value in block.inputs()), arguments, strict=True))
        for node in block.nodes():
            try:
                results = self._node(node, [self._values[value.unique()] for value in node.inputs()])
            except Exception as error:
                if not hasattr(error, "__notes__"):
                    error.add_note(_place(node))
                raise
            self._values.update(zip((value.unique() for value in node.outputs()), results, strict=False))
        return [self._values[value.unique()] for value in block.outputs()]

    def _node(self, node: Any, inputs: list[Any]) -> Sequence[Any]:
        match node.kind():
            case "prim::Constant":
                return [_constant(node)]
            case "prim::GetAttr":
                return [self._attribute(inputs[0], node.s("name"))]
            case "prim::SetAttr":
                setattr(holder_at(self._root, inputs[0]), node.s("name"), inputs[1])
                return []
            case "prim::If":
                return self.block(list(node.blocks())[0 if inputs[0] else 1], [])
            case "prim::Loop":
                trips, going, *carried = inputs
                for trip in range(trips):
                    if not going:
                        break
                    going, *carried = self.block(next(node.blocks()), [trip, *carried])
                return carried
            case "prim::ListUnpack" | "prim::TupleUnpack":
                return inputs[0]
            case "prim::TupleConstruct":
                fields = re.findall(r"[( ](\w+) : ", str(node.output().type()))
                is_named = len(fields) == len(inputs) > 0
                return [namedtuple("Result", fields)(*inputs) if is_named else tuple(inputs)]
            case "prim::RaiseException":
                raise RuntimeError(inputs[0])
        call = partial(_operate, node, inputs)
        result = holder_at(self._root, path)(call) if (path := self._scope(node)) else call()
        return result if node.outputsSize() > 1 else [result]

    def _scope(self, node: Any) -> str:
        """The module whose tensors a node reads, or else the one that the file says it lies in."""
        sources = (value.node() for value in node.inputs())
        owners = (self._values[each.input().unique()] for each in sources if each.kind() == "prim::GetAttr")
        path = next(owners, ".".join(re.findall(r"(\w+)\(", node.getModuleHierarchy())))
        return path if path in self._originals else ""

    def _attribute(self, path: str, name: str) -> Any:
        if (inner := f"{path}.{name}".lstrip(".")) in self._originals:
            return _Path(inner)
        holder = holder_at(self._root, path)
        is_held = name in holder._parameters or name in holder._buffers or name in vars(holder)
        return getattr(holder if is_held and name != "training" else self._originals[path], name)


def _constant(node: Any) -> Any:
    if not node.hasAttribute("value"):
        return None
    if node.output().type().kind() == "FunctionType":
        return None
    value = node.output().toIValue()
    if torch.is_tensor(value) and node.kindOf("value") == "t":
        with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
            # A trace stores Python's numbers so.
            return value.item() if not value.dim() and value.dtype in (torch.int64, torch.float64) else value
    return value


def _operate(node: Any, inputs: list[Any]) -> Any:
    space, _, name = node.kind().partition("::")
    if node.kind() in _ON_ANYTHING:
        return _ON_ANYTHING[node.kind()](*inputs)
    if inputs and isinstance(inputs[0], list | dict):
        if name in _CONTAINER_METHODS:
            result = getattr(inputs[0], name)(*inputs[1:])
            return result if name in ("pop", "get") else inputs[0]
        if name in ("keys", "values", "items"):
            return list(getattr(inputs[0], name)())
        if name in _ON_NUMBERS:
            return _ON_NUMBERS[name](*inputs)
    if inputs and not any(map(torch.is_tensor, inputs)):
        if name in ("min", "max") and len(inputs) == 2:
            return (torch.sym_min if name == "min" else torch.sym_max)(*inputs)
        if name == "div" and len(inputs) == 3:
            return inputs[0] // inputs[1] if inputs[2] else inputs[0] / inputs[1]
        if name in ("add", "sub", "add_", "sub_") and len(inputs) == 3:
            return _ON_NUMBERS[name[:3]](inputs[0], inputs[1] * inputs[2])
        if name in _ON_NUMBERS:
            return _ON_NUMBERS[name](*inputs)
    if node.schema() == "(no schema)":
        raise NotImplementedError(f"TorchScript's {node.kind()} cannot be exported")
    schema = torch._C.parse_schema(node.schema())
    arguments = {
        each.name: _as_tensor(value) if str(each.type) == "Tensor" else value
        for each, value in zip(schema.arguments, inputs, strict=True)
    }
    refuse_training(name, arguments)
    keywords = {each.name: arguments.pop(each.name) for each in schema.arguments if each.kwarg_only}
    overload = getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")
    return overload(*arguments.values(), **keywords)


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, _NUMBERS):
        return value
    is_float = isinstance(value, float | torch.SymFloat)
    return torch.scalar_tensor(value, dtype=torch.float64 if is_float else torch.int64)


def _place(node: Any) -> str:
    """The line of the model's source, which the file remembers."""
    text = node.sourceRange()
    marked = re.search(r'File "(.*)", line (\d+)(?s:.*?)\n(.*)\n *~+.*<--- HERE', text)
    return (
        f"{marked[1]}:{marked[2]}, in TorchScript\n  {marked[3].strip()}" if marked else text.split("\n")[0]
    )
