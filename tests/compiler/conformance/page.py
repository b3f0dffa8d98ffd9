"""The generated part of the page on operators."""

import re
import textwrap
from collections import Counter, defaultdict

import onnx

from compiler.conformance.outcomes import FIXED, NEAR, PASSED, REFUSED, WRONG
from harness import REPOSITORY

PAGE = REPOSITORY / "docs/operators.md"
MARK = "<!-- Generated from here on, by `make operators`. -->\n"
_KINDS = (PASSED, FIXED, NEAR, REFUSED, WRONG)


def generated(cases, outcomes):
    counted = [case for case in cases if not case.left_out]
    groups, operators = defaultdict(list), defaultdict(list)
    for case in cases:
        groups[case.left_out or "counted"].append(outcomes[case.name].kind)
    for case in counted:
        operators[case.operator].append(outcomes[case.name].kind)
    passed = sum(kind in (PASSED, FIXED) for kind in groups["counted"])
    summary = (
        f"Of the {len(cases):,} tests of onnx {onnx.__version__}, {len(counted):,} are counted, and "
        f"**{passed:,} pass: {passed / len(counted):.1%}**."
    )
    missed = defaultdict(list)
    for case in counted:
        if outcomes[case.name].kind not in (PASSED, FIXED):
            missed[outcomes[case.name].kind, case.operator].append(f"`{case.name}`")
    lines = [
        *("", "### Results", "", textwrap.fill(summary, 120), ""),
        *_table("tests", {name: groups[name] for name in sorted(groups, key=lambda n: (n != "counted", n))}),
        *("", "### Counted tests that do not pass", "", "| outcome | operator | tests |", "|---|---|---|"),
        *(f"| {kind} | {name} | {', '.join(tests)} |" for (kind, name), tests in sorted(missed.items())),
        *("", "### By operator", ""),
        *_table("operator", dict(sorted(operators.items()))),
    ]
    return "\n".join(lines) + "\n"


def write(text):
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + text)


def known_misses():
    """The outcome of each test that the page lists as not passing."""
    rows = re.findall(rf"^\| ({NEAR}|{REFUSED}) \| \w+ \| (`.*`) \|$", PAGE.read_text(), re.MULTILINE)
    return {name.strip("`"): kind for kind, names in rows for name in names.split(", ")}


def _table(title, rows):
    yield f"| {title} | all | {' | '.join(_KINDS)} |"
    yield "|---|" + "--:|" * (1 + len(_KINDS))
    for name, kinds in rows.items():
        counts = Counter(kinds)
        yield f"| {name} | {len(kinds)} | {' | '.join(str(counts[kind] or '') for kind in _KINDS)} |"
