"""What the steps of `bundle` take and report."""

from dataclasses import dataclass

from modelbuild_rules.shared.contracts import Arguments, Results


@dataclass(frozen=True, kw_only=True)
class BundleArguments(Arguments):
    name: str
    #: Labels, which are also the names of the step's inputs.
    targets: list[str]


@dataclass(frozen=True, kw_only=True)
class ArchiveResults(Results):
    bytes: int
    unpacked_bytes: int
