"""Loads weights into a model strictly, reconciling only what has one possible meaning."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator

import torch

from modelbuild.api import ActionError
from modelbuild_rules.onnx import fake_quantizers, reparametrized
from modelbuild_rules.onnx.steps import LoadingResults
from modelbuild_rules.shared.checkpoints.adapters import HOW_TO_MERGE, adapter_tensors
from modelbuild_rules.shared.checks.user_errors import users_code

Weights = dict[str, torch.Tensor]

_SHOWN = 8
_ADVICE = "Check `model` and `args`, or use `select`, `rename` or `drop` in the weights target."


def load_weights(model: torch.nn.Module, weights: Weights) -> LoadingResults:
    wanted = {key: value for key, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    removed, added = max(
        _prefix_changes(weights, wanted), key=lambda change: len(wanted.keys() & _moved(weights, *change))
    )
    weights = _moved(weights, removed, added)
    folded = reparametrized.fold(model, weights, wanted)
    # Older code saved buffers that the model now computes for itself.
    computed = sorted(
        (weights.keys() - wanted.keys()) & dict(model.named_buffers(remove_duplicate=False)).keys()
    )
    weights = {key: value for key, value in weights.items() if key not in computed}
    if weights.keys() - wanted.keys() and "transformers.modeling_utils" in sys.modules:
        weights = _in_current_names(model, weights)
    restored = _restore_tied(weights, wanted)
    # Were one read after all, its NaN would fail the check.
    weights = {
        key: torch.full_like(wanted[key], torch.nan) for key in wanted if is_for_training(key)
    } | weights

    elastic = fake_quantizers.resized_on_loading(model)
    elastic.update(key for key, value in wanted.items() if torch.nn.parameter.is_lazy(value))
    misshapen = {
        key: f"{key}: {list(weights[key].shape)} in the weights, {list(value.shape)} in the model"
        for key, value in wanted.items()
        if key in weights and key not in elastic and weights[key].shape != value.shape
    }
    with users_code("the weights could not be loaded"):
        # The model's own hooks may accept older keys, so its verdict counts rather than a difference of sets.
        result = model.load_state_dict({k: v for k, v in weights.items() if k not in misshapen}, strict=False)
    problems = {
        "missing from the weights": [key for key in result.missing_keys if key not in misshapen],
        "unexpected, not in the model": sorted(result.unexpected_keys),
        "of the wrong shape": list(misshapen.values()),
    }
    if any(problems.values()):
        advice = _adapter_advice(weights, result.unexpected_keys)
        advice = advice or fake_quantizers.advice(result.unexpected_keys)
        advice = advice or reparametrized.advice(result.missing_keys, result.unexpected_keys) or _ADVICE
        raise ActionError(f"{_report(type(model).__name__, problems, removed, added)}\n{advice}")
    return LoadingResults(
        prefix_added=added or None,
        prefix_removed=removed or None,
        tied_restored=restored or None,
        keys_ignored=computed or None,
        weights_folded=folded or None,
    )


def is_for_training(key: str) -> bool:
    """Speech models of `transformers` mask frames with this vector. Many checkpoints lack it."""
    return key.rpartition(".")[2] == "masked_spec_embed"


def _prefix_changes(found: Collection[str], wanted: Collection[str]) -> Iterator[tuple[str, str]]:
    """The ways to remove or add one prefix of whole segments on every key, starting with no change."""
    yield "", ""
    segments = min(found, default="").split(".")
    for count in range(1, len(segments)):
        prefix = ".".join(segments[:count]) + "."
        if all(key.startswith(prefix) for key in found):
            yield prefix, ""
    probes = sorted(found, key=len)[:: max(1, len(found) // 8)]
    for prefix in sorted({key.removesuffix(p) for p in probes for key in wanted if key.endswith(f".{p}")}):
        yield "", prefix


def _moved(weights: Weights, removed: str, added: str) -> Weights:
    return {added + key.removeprefix(removed): value for key, value in weights.items()}


def _restore_tied(weights: Weights, wanted: Weights) -> list[str]:
    """Fills in the other names of each tensor that the model holds under several, and returns them."""
    groups = defaultdict(list)
    for key, value in wanted.items():
        if not torch.nn.parameter.is_lazy(value) and value.numel():
            groups[value.data_ptr(), value.shape, value.stride()].append(key)
    restored = []
    for keys in groups.values():
        if stored := [key for key in keys if key in weights]:
            for other in stored[1:]:
                if not torch.equal(weights[stored[0]], weights[other]):
                    raise ActionError(
                        f"the model ties '{other}' to '{stored[0]}', but the weights hold different values "
                        "for them. Untie them in the model, or drop one in the weights target."
                    )
            restored += [key for key in keys if key not in stored]
            weights.update(dict.fromkeys(keys, weights[stored[0]]))
    return restored


def _in_current_names(module: torch.nn.Module, weights: Weights) -> Weights:
    """`transformers` renames and reshapes the keys of older checkpoints while it loads them. So let it."""
    import transformers

    if not isinstance(module, transformers.PreTrainedModel):
        for name, child in module.named_children():
            if own := {key: value for key, value in weights.items() if key.startswith(f"{name}.")}:
                converted = _moved(_in_current_names(child, _moved(own, f"{name}.", "")), "", f"{name}.")
                weights = {key: value for key, value in weights.items() if key not in own} | converted
        return weights
    with users_code("transformers could not read the weights"):
        loaded, report = type(module).from_pretrained(
            None,
            config=module.config,
            state_dict=dict(weights),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    converted = {
        key: value for key, value in loaded.state_dict().items() if key not in report["missing_keys"]
    }
    # Stand-ins, so that the strict load reports these keys as it does for any model.
    converted |= {key: torch.empty(shape) for key, shape, _ in report["mismatched_keys"]}
    return converted | {key: weights.get(key, torch.empty(0)) for key in report["unexpected_keys"]}


def _report(model: str, problems: dict[str, list[str]], removed: str, added: str) -> str:
    change = f", even without the prefix '{removed}'" if removed else f", even with the prefix '{added}'"
    lines = [f"the weights do not fit {model}{change if removed or added else ''}:"]
    for title, keys in problems.items():
        if keys:
            lines += [f"  {len(keys)} {title}:", *(f"    {key}" for key in keys[:_SHOWN])]
            lines += [f"    and {len(keys) - _SHOWN} more"] if len(keys) > _SHOWN else []
    if any(key.endswith("_extra_state") for keys in problems.values() for key in keys):
        lines.append("Weights hold only tensors. Pass other extra state to the model in `args`.")
    return "\n".join(lines)


def _adapter_advice(weights: Weights, unexpected: Collection[str]) -> str | None:
    if not (surplus := adapter_tensors(unexpected)):
        return None
    module = surplus[0].partition(".lora_")[0]
    if weights.keys() & {f"{module}.weight", f"{module}.base_layer.weight"}:
        return f"The checkpoint holds a LoRA adapter beside the base layers. {HOW_TO_MERGE}"
    return (
        "The checkpoint is only a LoRA adapter. In the weights target, name the base model as `checkpoint` "
        "and this one as `adapter`, to merge them."
    )
