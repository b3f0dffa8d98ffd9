"""What the steps of `bundle` take and report."""

import re
from dataclasses import dataclass

from modelbuild_rules.shared.contracts import Arguments, Results


@dataclass(frozen=True, kw_only=True)
class BundleArguments(Arguments):
    name: str
    #: Labels, which are also the names of the step's inputs.
    targets: list[str]
    standalone: bool = False
    format: str = "tar.gz"
    #: A wheel's.
    version: str | None = None


@dataclass(frozen=True, kw_only=True)
class ArchiveResults(Results):
    bytes: int
    unpacked_bytes: int


def package_name(target_name: str) -> str:
    """What a wheel is installed and imported as."""
    return re.sub(r"[-_.]+", "_", target_name).lower()
