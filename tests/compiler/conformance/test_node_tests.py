"""A seeded share of ONNX's node tests. `make operators` runs them all."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from compiler.conformance.outcomes import NEAR_EPSILONS
from compiler.conformance.suite import Case


def test_a_sample_does_as_the_page_says():
    """In a new process: batches are forked, and a fork of this one would lack TVM's threads."""
    command = [sys.executable, "-m", "compiler.conformance", "--sample", "120"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.startswith("120 tests") and not done.returncode, done.stdout + done.stderr


def test_the_comparison_allows_what_onnx_does_and_nothing_more():
    wanted = {"y": np.float32([1, 0, np.nan]), "n": np.int64([2**60])}
    case = Case("", "", None, {}, wanted, rtol=1e-3, atol=1e-7)
    assert not case.mistake(wanted | {"y": np.float32([1.0009, 9e-8, np.nan])})
    near = wanted | {"y": np.float32([1, 3e-7, np.nan])}
    assert case.mistake(near) and not case.mistake(near, NEAR_EPSILONS)
    for y in (
        np.float32([1.0011, 0, np.nan]),
        np.float32([1, 0, 0]),
        np.float64(wanted["y"]),
        wanted["y"][None],
    ):
        assert case.mistake(wanted | {"y": y}, NEAR_EPSILONS)
    assert case.mistake(wanted | {"n": wanted["n"] + 1}, NEAR_EPSILONS)
