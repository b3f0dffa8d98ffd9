"""Compares random graphs with ONNX Runtime for as long as you like.

PYTHONPATH=tests python -m compiler.differential --minutes 60
"""

import argparse
import sys
import time

from compiler.differential.batches import GRAPHS, Batch
from modelbuild_rules.tvm_tune.isolation import Failure, isolated

parser = argparse.ArgumentParser(description="Compares random graphs with ONNX Runtime.")
parser.add_argument("--minutes", type=float, default=0, help="the least time to go on")
parser.add_argument("--batches", type=int, default=1, help=f"the fewest batches, each of {GRAPHS} graphs")
parser.add_argument(
    "--first", type=int, default=int(time.time()), help="the first batch; default: by the clock"
)
arguments = parser.parse_args()

deadline, number, faults = time.monotonic() + 60 * arguments.minutes, arguments.first, 0
while number < arguments.first + arguments.batches or time.monotonic() < deadline:
    # Our own crashes are faults. This is for ONNX Runtime's, as on the least integer over -1.
    (found,) = isolated([Batch(number).faults], 3600)
    if isinstance(found, Failure):
        print(f"batch {number} has no reference: {found.reason}", flush=True)
    for fault in [] if isinstance(found, Failure) else found:
        print(fault, flush=True)
        faults += 1
    number += 1
graphs = (number - arguments.first) * GRAPHS
print(f"{graphs} graphs in batches {arguments.first} to {number - 1}: {faults} faults")
sys.exit(bool(faults))
