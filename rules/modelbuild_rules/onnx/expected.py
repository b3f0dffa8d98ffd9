"""PyTorch's results on the seeded samples, as the export hands them to the check."""

from pathlib import Path

import numpy as np

from modelbuild_rules.shared.checks.samples import Feed, read_arrays, write_arrays

_FILE = "expected.npz"


def write_expected(folder: Path, results: list[Feed]) -> None:
    arrays = {
        f"{index}:{name}": array for index, result in enumerate(results) for name, array in result.items()
    }
    write_arrays(folder / _FILE, arrays)


def read_expected(folder: Path) -> list[Feed] | None:
    """None where PyTorch refused the seeded samples."""
    if not (folder / _FILE).exists():
        return None
    results: dict[str, dict[str, np.ndarray]] = {}
    for key, array in read_arrays(folder / _FILE).items():
        index, _, name = key.partition(":")
        results.setdefault(index, {})[name] = array
    return list(results.values())
