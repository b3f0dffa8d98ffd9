"""Says in the user's terms how two manifests of one step differ."""

import posixpath
from collections.abc import Callable, Mapping
from typing import Any

from modelbuild.core.changes import differing, show, value_changes
from modelbuild.core.plans import Manifest, StepPlan

_SHOWN = 8


def reasons(
    step: StepPlan, old: Manifest, new: Manifest, discovered: Mapping[str, Any], observe: Callable[[str], Any]
) -> list[str]:
    """`discovered` is what the old run observed. A change in an earlier step's output is not listed."""
    found = list(value_changes(old["args"] or {}, new["args"] or {}))
    for name in differing(old["inputs"], new["inputs"]):
        found += _input_changes(name, step, old["inputs"].get(name), new["inputs"].get(name))
    found += _file_changes("", old.get("srcs", {}), new.get("srcs", {}))
    found += value_changes(old.get("tools", {}), new.get("tools", {}))
    found += value_changes(old.get("machine", {}), new.get("machine", {}), "this machine's ")
    for part, template in (
        ("programs", "the program {} changed"),
        ("env", "the variable {} changed"),
        ("code", "the rule's code ({}) changed"),
    ):
        found += map(template.format, differing(old.get(part, {}), new.get(part, {})))
    if old.get("pinned") != new.get("pinned"):
        found.append(
            f"the lock file's {step.get('pin')} {show(old.get('pinned'))} → {show(new.get('pinned'))}"
        )
    if old["function"] != new["function"]:
        found.append("its rule changed")
    found += [
        _observation(name, value, now)
        for name, value in discovered.items()
        if (now := observe(name)) != value
    ]
    return found


def brief(found: list[str]) -> list[str]:
    found = list(dict.fromkeys(found))
    return found if len(found) <= _SHOWN else [*found[:_SHOWN], f"and {len(found) - _SHOWN} more changes"]


def _verb(before: Any, after: Any) -> str:
    return "was added" if not before else "was removed" if not after else "changed"


def _file_changes(folder: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        f"{posixpath.join(folder, name)} {_verb(old.get(name), new.get(name))}"
        for name in differing(old, new)
    ]


def _input_changes(name: str, step: StepPlan, old: Any, new: Any) -> list[str]:
    if old is None or new is None:
        return [f"{name} {_verb(old, new)}"]
    kind, *details = step["inputs"][name]
    if kind == "source":
        return _file_changes(
            posixpath.dirname(details[0]) if "entry" in new else details[0], old["files"], new["files"]
        )
    if kind == "sources":
        return _file_changes("", old["files"], new["files"])
    if kind == "dep":
        return [f"{details[0]} changed"]
    return [f"how {details[0]} is built changed"] if kind == "provenance" else []


def _observation(name: str, before: Any, after: Any) -> str:
    kind, _, subject = name.partition(":")
    match kind:
        case "package":
            return f"{subject} {before} → {after or 'not installed'}"
        case "records":
            return "the cache has new records for it"
        case "env":
            return f"the variable {subject} changed"
        case "listing":
            return f"the list of files in {subject} changed"
        case "import":
            return f"{subject}.py {_verb(before, after)}"
        case "module":
            return f"the module {subject} {_verb(before, after)}"
    return f"{subject} {_verb(before, after)}"
