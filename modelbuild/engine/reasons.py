"""Says in the user's terms how two manifests of one step differ."""

import posixpath
from collections.abc import Iterable, Mapping
from typing import Any

from modelbuild.core.changes import differing, show, value_changes
from modelbuild.core.plans import Manifest, StepPlan

_SHOWN = 8


def reasons(
    step: StepPlan, old: Manifest, new: Manifest, changes: Iterable[tuple[str, Any, Any]]
) -> list[str]:
    """`changes` are in what the old run observed. A change in an earlier step's output is not listed."""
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
    if old.get("discovery") != new.get("discovery") and "folder" in old and "folder" in new:
        found.append("this modelbuild discovers more of what it reads")
    found += [_observation(*change) for change in changes]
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
        case "variables":
            return f"the variable {', '.join(differing(before, after))} changed"
        case "search":
            return f"the module {', '.join(differing(before, after))} would come from another folder"
        case "plugins":
            return f"the entry points in {subject} changed"
        case "modules":
            return f"the list of installed modules{subject and f' in {subject}'} changed"
        case "untraced":
            return "it ran where its processes could not be traced"
        case "empty":
            return f"{subject} changed"
        case "program":
            return f"the program {subject} {_verb(before, after)}"
        case "listing":
            return f"the list of files in {subject} changed"
        case "import":
            return f"{subject}.py {_verb(before, after)}"
        case "module":
            return f"the module {subject} {_verb(before, after)}"
    return f"{subject} {_verb(before, after)}"
