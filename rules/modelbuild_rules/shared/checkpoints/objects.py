"""Finds the tensors in an unpickled checkpoint: in dicts, lists, objects and whole modules."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from modelbuild_rules.shared.checkpoints import packed
from modelbuild_rules.shared.checkpoints.inert import Inert, origin
from modelbuild_rules.shared.checkpoints.rebuild import Storages, rebuild
from modelbuild_rules.shared.checkpoints.tensor import MAX_TENSORS, StoredTensor, Tree, Unreadable, damaged

MAX_DEPTH = 100

#: The parameters and buffers that a TorchScript class declares, or None if it is not a module.
Declarations = Callable[[str], set[str] | None]


class Finder:
    def __init__(self, storages: Storages, declarations: Declarations = lambda name: None) -> None:
        self._storages = storages
        self._declarations = declarations
        # A pickle is a graph: each object is visited once, and a path that returns to one ends there.
        # An entry holds its object, so that no other takes its id.
        self._seen: dict[int, tuple[object, Tree | StoredTensor | None]] = {}
        self._counts: dict[int, int] = {}

    def find(self, value: Any, depth: int = 0) -> Tree | StoredTensor | None:
        if not isinstance(value, dict | list | tuple | Inert):
            return None
        if depth > MAX_DEPTH:
            raise Unreadable(f"nests its objects more than {MAX_DEPTH} deep, which is the limit.")
        if id(value) not in self._seen:
            self._seen[id(value)] = value, None
            self._seen[id(value)] = value, self._convert(value, depth + 1)
        return self._seen[id(value)][1]

    def _convert(self, value: Any, depth: int) -> Tree | StoredTensor | None:
        if isinstance(value, Inert) and (tensor := rebuild(value, self._storages)):
            return tensor
        entries = _entries(value)
        members = self._members(value, entries)
        tree = Tree()
        count = 0
        for name, item in entries.items() if members is None else members:
            if not (child := self.find(item, depth)):
                continue
            count += self._counts.get(id(child), 1)
            if count > MAX_TENSORS:
                raise Unreadable(f"holds more than {MAX_TENSORS:,} tensors, which is the limit.")
            if members is not None and isinstance(child, Tree) and child.from_module:
                tree.update({f"{name}.{key}": tensor for key, tensor in child.items()})
            elif str(name) in tree:
                raise Unreadable(f"has keys that collide: two are written '{name}'.")
            else:
                tree[str(name)] = child
        packed.unpack(tree)
        tree.from_module = members is not None or "_metadata" in _attributes(value)
        tree.from_optimizer = "param_groups" in entries and "state" in entries
        if tree and members is None:
            tree.scalars = {str(k): v for k, v in entries.items() if isinstance(v, int | float | str)}
        if tree:
            self._counts[id(tree)] = count
        return tree or None

    def _members(self, value: Any, attributes: dict[Any, Any]) -> Iterable[tuple[str, Any]] | None:
        """What `state_dict()` would visit, if `value` is a module."""
        if not isinstance(value, Inert):
            return None
        if value.origin == "torch._dynamo.eval_frame.OptimizedModule" and value.args:
            return [("_orig_mod", value.args[0])]
        if "_modules" in attributes and "_parameters" in attributes:
            return _eager_members(attributes)
        if (declared := self._declarations(value.origin)) is None:
            return None
        if not isinstance(value.state, dict):
            raise Unreadable(f"holds a {value.origin} that only its own code can read. Save its state_dict.")
        return [
            (name, item)
            for name, item in attributes.items()
            if name in declared or origin(item).startswith("__torch__.")
        ]


def _eager_members(attributes: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    transient = attributes.get("_non_persistent_buffers_set", ())
    if isinstance(transient, Inert):
        (transient,) = transient.args or [()]
    for group in ("_parameters", "_buffers", "_modules"):
        yield from (pair for pair in _entries(attributes.get(group, {})).items() if pair[0] not in transient)
    yield from (pair for pair in attributes.items() if origin(pair[1]) == "torch.ScriptObject")


def _attributes(value: Any) -> dict[Any, Any]:
    return value.state if isinstance(value, Inert) and isinstance(value.state, dict) else {}


def _entries(value: Any) -> dict[Any, Any]:
    """The children of a container, by their string or integer keys."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        pairs = list(value.items())
    elif not isinstance(value, Inert):
        raise damaged("a module's members are not a dict")
    elif value.origin.endswith(".OrderedDict") and value.args:  # As Python 2 wrote them.
        pairs = value.args[0]
    else:
        whole = value.args[0] if value.args and isinstance(value.args[0], dict) else value.args
        return _entries(dict(value.pairs) or value.elements or _container(value.state) or whole)
    return {key: item for key, item in pairs if isinstance(key, str | int)}


def _container(value: Any) -> Any:
    return value if isinstance(value, dict | list | tuple) else None
