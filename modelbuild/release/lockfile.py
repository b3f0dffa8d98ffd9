"""`modelbuild.lock`: the versions of tools, and what moving names such as a hub's branch stood for."""

import json
import os
from typing import NamedTuple

from modelbuild.core.errors import MachineError, UsageError
from modelbuild.core.plans import Graph
from modelbuild.inputs.installed import Installed
from modelbuild.inputs.platform import PYTHON
from modelbuild.system import atomic

NAME = "modelbuild.lock"
FORMAT = 1


class Lock(NamedTuple):
    tools: dict[str, str]
    pins: dict[str, str]

    @classmethod
    def read(cls, root: str) -> "Lock | None":
        try:
            with open(os.path.join(root, NAME), "rb") as file:
                document = json.load(file)
            if document["format"] > FORMAT:
                raise UsageError(f"{NAME} is from a newer modelbuild; upgrade this one")
            return cls(
                *({name: str(value) for name, value in document[part].items()} for part in cls._fields)
            )
        except FileNotFoundError:
            return None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(
                f"{NAME} is damaged ({error}). Restore it, or delete it and run `modelbuild lock`."
            ) from None

    def write(self, root: str) -> None:
        text = json.dumps({"format": FORMAT, **self._asdict()}, indent=2, sort_keys=True)
        atomic.write(os.path.join(root, NAME), f"{text}\n".encode(), durable=True)

    def enforce(self, graph: Graph, installed: Installed) -> None:
        """Lists every difference. A locked package that is absent matters only if a step names it."""
        needed = tools_named(graph)
        drift = [
            f"{name}: locked {self.tools.get(name, 'nothing')}, installed {version or 'nothing'}"
            for name in sorted({*needed, *self.tools})
            if (version := version_of(name, installed)) != self.tools.get(name)
            and (version or name in needed)
        ]
        steps = [step for plan in graph["targets"].values() for step in plan["steps"]]
        drift += sorted(
            {f"{s['pin']}: not locked" for s in steps if "pin" in s and s["pin"] not in self.pins}
        )
        if drift:
            lines = "".join(f"\n  {line}" for line in drift)
            raise MachineError(
                f"the build has drifted from {NAME}:{lines}\nUndo that, or run `modelbuild lock`."
            )


def tools_named(graph: Graph) -> set[str]:
    steps = (step for plan in graph["targets"].values() for step in plan["steps"])
    return {"python", "modelbuild", *(tool for step in steps for tool in step.get("tools", ()))}


def version_of(tool: str, installed: Installed) -> str | None:
    version = PYTHON if tool == "python" else installed.version(tool)
    return version and version.partition(" ")[0]
