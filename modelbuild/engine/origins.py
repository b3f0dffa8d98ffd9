"""Adds to a failure where the things that it names came from, as earlier steps reported with `origins`.

They are no input of the step that failed, so a line that moves changes no key downstream.
"""

import re
from collections.abc import Mapping

from modelbuild.engine.targets import Target

_MOST = 4


def with_origins(message: str, target: Target, targets: Mapping[str, Target]) -> str:
    words = {word: place for place, word in reversed(list(enumerate(re.findall(r"[^\s',]+", message))))}
    found: dict[str, str] = {}
    nearest_first = [target]
    for each in nearest_first:
        nearest_first += [targets[dep] for dep in each.plan["deps"] if targets[dep] not in nearest_first]
        for action in each.actions.values():
            for origin, names in (action.result or {}).get("origins", {}).items():
                found = dict.fromkeys(filter(words.__contains__, names), origin) | found
    firsts: dict[str, str] = {}
    for name in sorted(found, key=words.__getitem__):
        firsts.setdefault(found[name], name)
    return "\n".join([message, *(f"'{n}' comes from\n{text}" for text, n in list(firsts.items())[:_MOST])])
