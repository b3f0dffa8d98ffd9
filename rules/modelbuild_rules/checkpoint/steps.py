"""What the steps of `checkpoint` take and report."""

from dataclasses import dataclass

from modelbuild_rules.shared.contracts import Arguments


@dataclass(frozen=True, kw_only=True)
class DownloadArguments(Arguments):
    hub: str
    subfolder: str | None = None


@dataclass(frozen=True, kw_only=True)
class VerifyArguments(Arguments):
    sha256: str | None = None
