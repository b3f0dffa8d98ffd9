"""What is known about one kernel on one device. The store and schedules files both hold these."""

from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

from modelbuild.runtime.api import Device

_Word = Annotated[str, Field(pattern=r"^[\w-]{1,128}$")]
_Name = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]*$")]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

Decisions = dict[_Name, int]


class Document(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Hardware(Document):
    """Where timings hold. Records pass from one build to another only if all of this is equal."""

    name: _Name
    triple: _Name
    cpu: _Name
    features: tuple[_Name, ...]
    cores: int
    cuda: _Name | None
    tvm: _Name

    @classmethod
    def of(cls, device: Device, tvm: str) -> Self:
        same = {name: getattr(device, name) for name in ("name", "triple", "cpu", "cores", "cuda")}
        return cls(**same, features=tuple(sorted(device.features)), tvm=tvm)

    def __str__(self) -> str:
        details = [self.cuda or self.cpu, *self.features, f"{self.cores} cores", f"TVM {self.tvm}"]
        return f"{self.name} ({', '.join(details)})"


class Effort(Document):
    """An amount of tuning. In a budget, 0 sets no limit."""

    trials: Annotated[int, Field(ge=0)] = 0
    seconds: _Amount = 0.0

    def most(self, other: "Effort") -> "Effort":
        return Effort(trials=max(self.trials, other.trials), seconds=max(self.seconds, other.seconds))


class Record(Document):
    """A schedule that gave the rule's results and was faster."""

    decisions: Decisions
    #: The digest of the code that was measured. Decisions that now lead to other code are not applied.
    code: _Word
    #: Its time over the rule's. The two were measured in turns, so a busy machine cancels out.
    ratio: _Positive


class Entry(Document):
    name: _Name
    #: The digest of what the kernel computes.
    kernel: _Word
    #: The digest of the code that the rule gives it. A compiler with another rule starts another entry.
    rule: _Word
    #: The time of one call with the rule's schedule; 0 if the kernel cannot be timed apart from its model.
    rule_seconds: _Amount
    #: How long it takes to compile and time one schedule.
    trial_seconds: _Amount
    #: What its search has used up.
    spent: Effort = Effort()
    #: The largest budget of a model whose share for this kernel has been spent in full.
    settled: Effort = Effort()
    record: Record | None = None

    @property
    def identity(self) -> tuple[str, str]:
        return self.kernel, self.rule

    @property
    def best_seconds(self) -> float:
        return self.rule_seconds * (self.record.ratio if self.record else 1)

    def but(self, **changes: object) -> "Entry":
        return self.model_copy(update=changes)


def merged(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each kernel. Neither order nor repetition changes the result, so writers need no lock."""
    groups: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.identity, []).append(entry)
    return sorted(map(_merge, groups.values()), key=lambda entry: (entry.name, entry.identity))


def _merge(group: list[Entry]) -> Entry:
    # Noise only adds time, so the shortest timing is the truest.
    result = min(group, key=lambda e: (not e.rule_seconds, e.rule_seconds, e.trial_seconds, e.name))
    for entry in group:
        result = result.but(spent=result.spent.most(entry.spent), settled=result.settled.most(entry.settled))
    records = (entry.record for entry in group if entry.record)
    return result.but(record=min(records, key=lambda r: (r.ratio, r.model_dump_json()), default=None))


def rounded(value: float) -> float:
    """No timing is good to more than four digits."""
    return float(f"{value:.4g}")
