"""Imports the user's Python the way that running it from its folder would."""

import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from modelbuild.core import digests
from modelbuild.core.errors import ActionError, MachineError, suggest


def load(reference: str, root: str, folder: str) -> Any:
    """`reference` is `file.py:name` or `module:name`, from `folder` of the workspace."""
    where, _, name = reference.rpartition(":")
    value: Any = load_module(where, root, folder)
    for attribute in name.split("."):
        if not hasattr(value, attribute):
            choices = [key for key, item in vars(value).items() if callable(item) and not key.startswith("_")]
            raise ActionError(f"{where} has no '{name}'. {suggest(attribute, choices)}")
        value = getattr(value, attribute)
    return value


def load_module(where: str, root: str, folder: str) -> ModuleType:
    base = os.path.normpath(os.path.join(root, folder))
    _search_first(root)
    _search_first(base)
    if where.endswith(".py"):
        return _load_file(os.path.normpath(os.path.join(base, os.path.expanduser(where))), root)
    try:
        return importlib.import_module(where)
    except ModuleNotFoundError as error:
        if error.name and f"{where}.".startswith(f"{error.name}."):
            raise MachineError(
                f"there is no module '{error.name}' in the workspace or installed. "
                "Install it, or name a file as 'path/file.py:name'."
            ) from None
        raise


def _search_first(folder: str) -> None:
    if folder in sys.path:
        sys.path.remove(folder)
    sys.path.insert(0, folder)


def _load_file(path: str, root: str) -> ModuleType:
    # Within a package, the module takes its dotted name so that relative imports work.
    top, parts = os.path.dirname(path), [os.path.basename(path).removesuffix(".py")]
    while top != root and os.path.isfile(f"{top}/__init__.py"):
        top, package = os.path.split(top)
        parts.insert(0, package)
    _search_first(top)
    if len(parts) > 1:
        sys.path.append(os.path.dirname(path))
    if parts[-1] == "__init__" and len(parts) > 1:
        parts.pop()
    name = ".".join(parts)
    if all(part.isidentifier() for part in parts) and _leads_to(name, parts[0], path, top):
        return importlib.import_module(name)

    # The natural name is taken (`onnx.py`, or a second `net.py`) or is no identifier.
    name = f"_workspace_{digests.hex_of(os.fsencode(os.path.relpath(path, root)))[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _leads_to(name: str, first: str, path: str, top: str) -> bool:
    if first in sys.stdlib_module_names:
        return False
    spec = importlib.util.find_spec(first)
    return spec is not None and spec.origin == (path if name == first else f"{top}/{first}/__init__.py")
