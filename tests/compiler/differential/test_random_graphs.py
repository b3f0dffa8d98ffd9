"""A few seeded batches of the differential test. `__main__.py` runs it for longer."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from compiler.differential.generator import RELATIVE, RandomGraph


def test_random_graphs_agree_with_onnx_runtime():
    """In a new process: batches are forked, and a fork of this one would lack TVM's threads."""
    command = [sys.executable, "-m", "compiler.differential", "--first", "0", "--batches", "8"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.endswith("64 graphs in batches 0 to 7: 0 faults\n"), done.stdout + done.stderr


def test_the_comparison_allows_rounding_and_nothing_more():
    graph = RandomGraph(0, 20)
    value = graph.op("Exp", graph.leaf(np.float32([0, 1, 2, -np.inf, np.inf])), rounds=RELATIVE)
    assert not value.wrong(value.array * np.float32(1 + 3e-7)).any()
    assert value.wrong(np.float32([1.0001, np.nan, np.inf, 1e-30, 3e38])).all()
