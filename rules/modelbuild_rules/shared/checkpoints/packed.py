"""Gives the packed layers of `quantize_dynamic` the names that they had in the float model."""

import re
from dataclasses import replace

from modelbuild_rules.shared.checkpoints.tensor import StoredTensor, Tree

_LINEAR = re.compile(r"(.*\.|)_packed_params\._packed_params")
_EMBEDDING = re.compile(r"(.*\.|)_packed_params\._packed_weight")
_CELL = re.compile(r"(.*\.|)_packed_weight_(ih|hh)")
_RECURRENT = re.compile(r"(.*\.|)_all_weight_values\.(\d+)\.param")


def unpack(state: Tree) -> None:
    """Rewrites a state_dict in place. A packed value is a tree of nested tuples, numbered from "0"."""
    stacks: dict[str, dict[int, Tree]] = {}
    for key, value in list(state.items()):
        if isinstance(value, StoredTensor):
            if found := _EMBEDDING.fullmatch(key):
                state[found[1] + "weight"] = state.pop(key)
            continue
        if found := _LINEAR.fullmatch(key):
            _put(state, value, found[1] + "{}")
        elif found := _CELL.fullmatch(key):
            _put(state, value, f"{found[1]}{{}}_{found[2]}")
        elif found := _RECURRENT.fullmatch(key):
            stacks.setdefault(found[1], {})[int(found[2])] = value
        else:
            continue
        del state[key]

    for prefix, cells in stacks.items():
        # A cell's state is (kind, biases, floats, integers, packed linear layers).
        layers = [_tree(_unwrapped(cells[position])["4"]) for position in sorted(cells)]
        directions = 2 if _is_bidirectional(layers) else 1
        for position, layer in enumerate(layers):
            suffix = f"l{position // directions}{'_reverse' * (position % directions)}"
            _put(state, _tree(layer["0"]), f"{prefix}{{}}_ih_{suffix}")
            _put(state, _tree(layer["1"]), f"{prefix}{{}}_hh_{suffix}")

    # A quantized layer also stores the scale of its output, which a float layer has no place for.
    for key, value in list(state.items()):
        if key.rpartition(".")[2] == "weight" and isinstance(value, StoredTensor) and value.dequantized:
            for name in ("scale", "zero_point"):
                state.pop(key.removesuffix("weight") + name, None)


def _tree(value: Tree | StoredTensor) -> Tree:
    if isinstance(value, StoredTensor):
        raise TypeError("a packed layer has an unknown layout")
    return value


def _unwrapped(value: Tree) -> Tree:
    """Eager mode saves a packed object as (state, class name); TorchScript saves its state alone."""
    inner = value.get("0")
    return inner if isinstance(inner, Tree) else value


def _put(state: Tree, linear: Tree, template: str) -> None:
    parts = _unwrapped(linear).flat()
    before, _, after = template.rpartition("{}")
    state[f"{before}weight{after}"] = replace(parts["0"], dequantized=True)
    if "1" in parts:
        state[f"{before}bias{after}"] = parts["1"]


def _is_bidirectional(layers: list[Tree]) -> bool:
    """The state does not say, but the widths do: a second layer reads the first one's whole output.

    Two cells whose input is as wide as their state fit either reading. They are taken as two layers,
    and if that is wrong the model refuses the names.
    """

    def width(position: int, part: str) -> int:
        return _unwrapped(_tree(layers[position][part])).flat()["0"].shape[1]

    if len(layers) % 2:
        return False
    return width(2, "0") == 2 * width(0, "1") if len(layers) > 2 else width(1, "0") != width(0, "1")
