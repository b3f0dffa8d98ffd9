"""PyTorch's results on the seeded samples and the edge cases, as the export hands them to the check."""

from collections.abc import Mapping
from pathlib import Path

from modelbuild_rules.shared.checks.samples import Feed, read_arrays, write_arrays

_FILE = "expected.npz"


def write_expected(folder: Path, results: Mapping[int, Feed]) -> None:
    """`results` are by the feed's number, counting the edge cases last, without the feeds that failed."""
    arrays = {f"{key}:{name}": array for key, result in results.items() for name, array in result.items()}
    write_arrays(folder / _FILE, arrays)


def read_expected(folder: Path) -> dict[int, Feed]:
    results: dict[int, Feed] = {}
    for member, array in read_arrays(folder / _FILE).items():
        key, _, name = member.partition(":")
        results.setdefault(int(key), {})[name] = array
    return results
