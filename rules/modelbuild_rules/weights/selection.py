"""Picks the model's weights out of everything else that a training checkpoint holds."""

import json
import re
from collections.abc import Iterator

from modelbuild.api import ActionError
from modelbuild_rules.shared.checkpoints.tensor import StoredTensor, Tree
from modelbuild_rules.weights import keys

#: How `select` names the checkpoint's outermost dict.
TOP = "."

_AVERAGED = re.compile(r"(.*_)?(ema|swa)(_.*)?", re.I)
_MODEL = re.compile(r"(.*_)?(model|state_dict|module|net|network|weights)|model_state|params", re.I)
_TRAINING = re.compile(
    r"(.*_)?(opt|optim|optimizers?|schedulers?|scaler|rng|criterion|loss|loss_fn)(_states?)?(_dict)?"
    r"|(.*_)?hyper_parameters|hparams|args|loops|message_hub",
    re.I,
)

Tensors = dict[str, StoredTensor]


def candidates(root: Tree) -> dict[str, Tensors]:
    """The sets of tensors that could be the model's weights, by the `select` that takes each."""
    for strict in (True, False):
        if found := dict(_search(root, "", "", strict)):
            return found
    return {}


def choices(root: Tree) -> dict[str, Tensors]:
    """As `candidates`, but a set that holds a model beside its moving average counts as those two."""
    found = {}
    for path, tensors in candidates(root).items():
        stem = "" if path == TOP else f"{path}."
        found.update({stem + name: part for name, part in _twins(tensors).items()} or {path: tensors})
    return found


def select(root: Tree, wanted: str | None) -> tuple[str, Tensors]:
    """The path and the tensors of the set that is `wanted`, or of the only one."""
    offered = choices(root)
    if wanted is None:
        if len(offered) == 1:
            return offered.popitem()
        if offered:
            raise ActionError(f"the checkpoint holds {len(offered)} sets of weights. {_menu(offered)}")
        raise ActionError(
            f"the checkpoint holds training state ({', '.join(list(root)[:10])}) but no model weights. "
            "If one of those is the model, name it with `select`."
        )
    if tensors := candidates(root).get(wanted) or _below(root.flat(), wanted):
        return wanted, tensors
    raise ActionError(
        f"`select` names '{wanted}', which the checkpoint lacks. {_menu(offered or {TOP: root.flat()})}"
    )


def _below(tensors: Tensors, path: str) -> Tensors:
    prefix = "" if path == TOP else path.removesuffix(".") + "."
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _search(tree: Tree, path: str, name: str, strict: bool) -> Iterator[tuple[str, Tensors]]:
    """Strictly, a dict is weights if it came from a module, or its name or its keys say so.

    Otherwise any dict that holds a tensor is, which would also take a saved loss or a best score.
    """
    own = Tree()
    nested = False
    for key, child in tree.items():
        if isinstance(child, StoredTensor):
            own[key] = child
        elif not (child.from_optimizer or _TRAINING.fullmatch(key)):
            found = list(_search(child, f"{path}.{key}" if path else key, key, strict))
            yield from found
            nested |= bool(found)
            if not found and (path or tree.from_module):
                own[key] = child
    direct = {key: child for key, child in own.items() if isinstance(child, StoredTensor)}
    parameters = any(("." in key and direct[key].shape) or key in ("weight", "bias") for key in direct)
    named = not nested and (_MODEL.fullmatch(name) or _AVERAGED.fullmatch(name))
    if own and (tree.from_module or parameters or named or (direct and not strict)):
        yield path or TOP, own.flat()


def _twins(tensors: Tensors) -> dict[str, Tensors]:
    """Top-level modules of which one is named as a moving average and has the same tensors as another."""
    heads = sorted({name.partition(".")[0] for name in tensors if "." in name})
    averaged = [head for head in heads if _AVERAGED.fullmatch(head)]
    if not averaged:
        return {}
    groups = {head: _below(tensors, head) for head in heads}
    names = {head: keys.unwrap(group).keys() for head, group in groups.items()}
    twins = {head for a in averaged for b in heads if a != b and names[a] == names[b] for head in (a, b)}
    # Where other modules stand beside them, the average is a part of the model.
    return groups if twins == set(heads) else {}


def _menu(offered: dict[str, Tensors]) -> str:
    lines = [
        f"  select = {json.dumps(path, ensure_ascii=False)}  # {len(tensors)} tensors: {min(tensors)!r}, …"
        for path, tensors in list(offered.items())[:20]
    ]
    return "\n".join(["Give the `weights` target one of:", *lines])
