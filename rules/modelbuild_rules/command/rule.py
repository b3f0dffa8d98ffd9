"""The attributes and the step of `command`."""

import posixpath
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from modelbuild.api import BadAttribute, Env, Input, Planning, Rule, SourceList, Sources, Step
from modelbuild_rules.command.steps import CommandArguments
from modelbuild_rules.command.template import substitute


def _inside(name: str) -> str:
    path = posixpath.normpath(name)
    if path.partition("/")[0] in ("", ".", "..") or "\0" in name:
        raise ValueError(f"'{name}' must be a relative path that stays inside the output folder")
    if name.startswith("${out}/"):
        raise ValueError(f"outputs are named from the output folder. Did you mean '{name[7:]}'?")
    return path


class Command(Rule):
    """Runs a program in a scratch folder that holds only `srcs`."""

    rule: ClassVar[str] = "command"

    # `run` itself is a method of every rule.
    argv: Annotated[list[str], Field(alias="run", min_length=1)]
    """The program and its arguments. `${out}` is the output folder and `${//pkg:name}` a target's."""
    outs: list[Annotated[str, AfterValidator(_inside)]]
    """The files and folders that the program writes under `${out}`."""
    srcs: SourceList = Sources(())
    """The files, folders and globs that it reads."""
    env: Env = Field(default_factory=dict)
    """Its environment beside PATH and HOME: a list of names to pass on, or a table of values."""

    def steps(self, planning: Planning) -> list[Step]:
        inputs: dict[str, Input] = {"srcs": self.srcs}

        def declare(name: str) -> str:
            if name.startswith(("//", ":")):
                inputs[name] = planning.dependency(name, "run")
            elif name != "out":
                raise ValueError(
                    f"unknown placeholder '${{{name}}}'. Use ${{out}}, ${{//pkg:name}} or ${{:name}}, "
                    f"or write $${{{name}}} to pass it on as it is."
                )
            return ""

        try:
            for argument in self.argv:
                substitute(argument, declare)
        except ValueError as error:
            raise BadAttribute("run", str(error)) from None
        program = self.argv[0]
        if not program or any("\0" in argument for argument in self.argv):
            raise BadAttribute("run", "the program's name cannot be empty, and no argument can hold a NUL")
        # A relative path is among `srcs`, and a placeholder is a dependency: both are keyed already.
        installed = "${" not in program and (program.startswith("/") or "/" not in program)
        return [
            Step(
                "run",
                "modelbuild_rules.command.process:run",
                args=CommandArguments(
                    run=self.argv, outs=sorted(set(self.outs)), folder=planning.folder
                ).json(),
                inputs=inputs,
                programs=[program] if installed else [],
                env=self.env,
            )
        ]
