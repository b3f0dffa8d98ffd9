"""The base classes of rules, and what a rule may ask while it plans its steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from modelbuild.core.attributes import Env, Place, PythonRef, SourceList, parse_dep
from modelbuild.core.errors import BadAttribute, UsageError
from modelbuild.core.steps import Dep, Input, Source, Sources, Step, UserCode
from modelbuild.core.views import MetricView


class Attributes(BaseModel):
    """A table in a build file. Unknown keys are refused, and no value is coerced to another type."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)


class Section(Attributes):
    """The `[<section>.NAME]` tables of build files, such as `[device.board]`."""

    section: ClassVar[str]


SectionT = TypeVar("SectionT", bound=Section)


@dataclass(frozen=True)
class Planning:
    """The target whose steps are being planned."""

    #: The target's name, without its package.
    name: str
    _place: Place
    _sections: Mapping[str, Mapping[str, Section]]
    _deps: dict[Dep, str]
    _simple_step: Mapping[str, Any]

    @property
    def folder(self) -> str:
        """The build file's folder, from the workspace root; empty at the root."""
        return self._place.folder

    def sections(self, kind: type[SectionT]) -> Mapping[str, SectionT]:
        """The tables of this kind in the root build file and the target's own, by name."""
        return {n: s for n, s in self._sections.get(kind.section, {}).items() if isinstance(s, kind)}

    def dependency(self, label: str, attribute: str) -> Dep:
        """Declares a dependency that is written inside the text of `attribute`."""
        try:
            dep = parse_dep(label, self._place, ())
        except ValueError as error:
            raise BadAttribute(attribute, str(error)) from None
        self._deps[dep] = attribute
        return dep


class Rule(Attributes):
    """A rule's fields are its attributes. It defines either `run` or `steps`."""

    #: What build files call it.
    rule: ClassVar[str]
    #: The kind of its outputs, which `Needs` matches.
    provides: ClassVar[str] = "files"
    #: An attribute that may hold a list, to make one target per item.
    fan_out: ClassVar[str | None] = None
    #: How `modelbuild report` shows the metrics that it reports.
    metric_views: ClassVar[Sequence[MetricView]] = ()

    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Seconds after which any one of the target's actions is ended."""

    def run(self, context: Any) -> None:
        """Builds the outputs in one step. Its `Context.input(attribute)` locates a path or dependency."""
        raise UsageError(f"rule '{self.rule}' defines neither run() nor steps()")

    def steps(self, planning: Planning) -> Sequence[Step]:
        """The target's steps, each after those that it reads. It must depend on the attributes alone."""
        inputs: dict[str, Input] = {
            ".".join(map(str, path)): value
            for path, value in references(self)
            if isinstance(value, Source | Sources | Dep)
        }
        declared = self if isinstance(self, PythonRule) else None
        return [
            Step(
                "run",
                "modelbuild.execution.workers.simple:run",
                inputs=inputs,
                user_code=declared.user_code(planning) if declared else UserCode(planning.folder),
                env=declared.env if declared else {},
                **planning._simple_step,
            )
        ]


class PythonRule(Rule):
    """A rule that runs the user's Python. Pass `user_code()` and `env` to each step that does."""

    srcs: SourceList = Sources(())
    """Files, folders and globs that the code reads in ways that cannot be discovered."""
    env: Env = Field(default_factory=dict)
    """Environment variables that matter: a list of names, or a table of values to set."""

    def user_code(self, planning: Planning) -> UserCode:
        return UserCode(planning.folder, self.srcs.patterns)


Reference = Source | Sources | Dep | PythonRef


def references(
    value: object, path: tuple[str | int, ...] = ()
) -> Iterator[tuple[tuple[str | int, ...], Reference]]:
    """Every path and dependency among validated attributes, with the keys that lead to it."""
    if isinstance(value, Reference):
        yield path, value
    elif isinstance(value, BaseModel | dict):
        for name, item in (value if isinstance(value, dict) else vars(value)).items():
            yield from references(item, (*path, name))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from references(item, (*path, index))
