"""What the steps of `checkpoint` take and report."""

from dataclasses import dataclass

from modelbuild_rules.shared.contracts import Arguments, Results


@dataclass(frozen=True, kw_only=True)
class ResolveArguments(Arguments):
    hub: str
    revision: str


@dataclass(frozen=True, kw_only=True)
class ResolveResults(Results):
    commit: str


@dataclass(frozen=True, kw_only=True)
class DownloadArguments(Arguments):
    hub: str


@dataclass(frozen=True, kw_only=True)
class VerifyArguments(Arguments):
    sha256: str | None = None
