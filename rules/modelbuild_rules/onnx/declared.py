"""A model as its target declares it: named tensors in, named tensors out."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from modelbuild.api import ActionError
from modelbuild_rules.onnx.fake_quantizers import freeze_fake_quantizers
from modelbuild_rules.onnx.torchscript import without_script
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.checks.user_errors import users_code

#: What this wrapper puts before the names of the model's parameters and modules.
PREFIX = "model."


class DeclaredModel(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, input_names: list[str], outputs: list[str] | None) -> None:
        super().__init__()
        self.model = model = without_script(model)
        freeze_fake_quantizers(model)
        self.input_names = input_names
        self._declared_outputs = outputs
        self._forward_signature = inspect.signature(model.forward)
        self._parameter_names = _bind(self._forward_signature, input_names)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._named_outputs(inputs).values())

    def tensors(self, feed: Feed) -> tuple[torch.Tensor, ...]:
        """Copies, because a model may write to its inputs."""
        return tuple(torch.tensor(feed[name]) for name in self.input_names)

    def run(self, feed: Feed) -> Feed:
        shapes = ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in feed.items())
        with users_code(f"the model fails in PyTorch on {shapes}"):
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                outputs = self._named_outputs(self.tensors(feed))
            return {name: tensor.numpy(force=True).copy() for name, tensor in outputs.items()}

    def _named_outputs(self, inputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        call = self._forward_signature.bind_partial()
        for name, parameter, tensor in zip(self.input_names, self._parameter_names, inputs, strict=True):
            # PyTorch always computes in float32 here; `precision` converts the graph afterwards.
            value = tensor.float() if tensor.dtype == torch.float16 else tensor
            match self._forward_signature.parameters[parameter].kind:
                case inspect.Parameter.VAR_POSITIONAL:
                    call.arguments[parameter] = (*call.arguments.get(parameter, ()), value)
                case inspect.Parameter.VAR_KEYWORD:
                    call.arguments.setdefault(parameter, {})[name] = value
                case _:
                    call.arguments[parameter] = value
        found = dict(_flatten(self.model(*call.args, **call.kwargs), ""))
        outputs = _choose(found, self._declared_outputs)
        if taken := outputs.keys() & set(self.input_names):
            raise ActionError(f"'{min(taken)}' names both an input and an output; set `outputs` to rename it")
        if {tensor.dtype for tensor in inputs if tensor.is_floating_point()} == {torch.float16}:
            return {name: t.half() if t.is_floating_point() else t for name, t in outputs.items()}
        return outputs


def _bind(signature: inspect.Signature, names: list[str]) -> list[str]:
    """The parameter for each input: the one of its name, or else the first that no other input names."""
    parameters = signature.parameters.values()
    variadic = [p.name for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    plain = [p for p in parameters if p.name not in variadic]
    free = (p.name for p in plain if p.name not in names and p.kind != p.KEYWORD_ONLY)
    bound = [
        n if any(p.name == n for p in plain) else next(free, variadic[0] if variadic else "") for n in names
    ]
    if "" in bound:
        raise ActionError(
            f"forward{signature} has no parameter left for the input '{names[bound.index('')]}'. "
            "If it takes a dict or a list, wrap the model in a module that takes the tensors one by one."
        )
    if unbound := [p.name for p in plain if p.default is p.empty and p.name not in bound]:
        raise ActionError(f"forward{signature} also needs '{unbound[0]}'; declare it in `inputs`")
    return bound


def _flatten(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a result, named by the way to them. Anything else, such as a cache, is left out."""
    if isinstance(value, torch.Tensor):
        yield path or "output", value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(item, f"{path}.{key}" if path else str(key))
    elif hasattr(value, "_asdict"):
        yield from _flatten(value._asdict(), path)
    elif dataclasses.is_dataclass(value):
        yield from _flatten({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, path)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _flatten(item, f"{path or 'output'}_{index}")


def _choose(found: dict[str, torch.Tensor], declared: list[str] | None) -> dict[str, torch.Tensor]:
    if not found:
        raise ActionError("the model returns no tensor")
    if declared is None:
        return found
    if len(declared) != len(found) and not found.keys() >= set(declared):
        raise ActionError(
            f"`outputs` has {len(declared)} ({', '.join(declared)}), but the model returns {len(found)} "
            f"({', '.join(found)}). Give a name to each in order, or choose among the model's names."
        )
    others = (tensor for name, tensor in found.items() if name not in declared)
    return {name: found[name] if name in found else next(others) for name in declared}
