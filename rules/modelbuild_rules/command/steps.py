"""What the step of `command` takes."""

from dataclasses import dataclass

from modelbuild_rules.shared.contracts import Arguments


@dataclass(frozen=True, kw_only=True)
class CommandArguments(Arguments):
    run: list[str]
    outs: list[str]
    #: The build file's folder, from the workspace root.
    folder: str
