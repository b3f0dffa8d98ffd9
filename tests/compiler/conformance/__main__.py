"""Runs ONNX's node tests through libraries, and fails on any that does worse than docs/operators.md says.

PYTHONPATH=tests python -m compiler.conformance --operator Resize
"""

import argparse
import random
import sys

from compiler.conformance import page
from compiler.conformance.outcomes import FIXED, PASSED, WRONG, batches, outcomes_of
from compiler.conformance.suite import all_cases

parser = argparse.ArgumentParser(description="Runs ONNX's node tests through libraries.")
choice = parser.add_mutually_exclusive_group()
choice.add_argument("--operator", action="append", help="only the tests of this operator")
choice.add_argument("--sample", type=int, help="only this many tests, drawn by --seed")
choice.add_argument("--write", action="store_true", help="run all, and rewrite the tables of the page")
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

cases = [case for case in all_cases() if not arguments.operator or case.operator in arguments.operator]
if arguments.sample:
    cases = random.Random(arguments.seed).sample(cases, arguments.sample)
outcomes, known, faults = {}, page.known_misses(), 0
for batch in batches(cases):
    outcomes |= outcomes_of(batch)
    for case in batch:
        kind, reason = outcomes[case.name]
        is_new = not case.left_out and kind not in (PASSED, FIXED, known.get(case.name))
        if kind == WRONG or is_new:
            print(f"{case.name}: {kind}: {reason}", flush=True)
            faults += kind == WRONG or not arguments.write
if arguments.write:
    page.write(page.generated(cases, outcomes))
passed = sum(kind in (PASSED, FIXED) for kind, _ in outcomes.values())
print(f"{len(cases)} tests, of which {passed} pass: {faults} faults")
sys.exit(bool(faults) or not cases)
