"""A report for a CI job's summary, and graphs in Mermaid."""

import re
from collections.abc import Iterable, Iterator

from modelbuild.core.plans import Graph
from modelbuild.report.facts import Facts

_MAX_ROWS = 200
_MAX_NODES = 60


def markdown(facts: Facts) -> str:
    lines = [f"## modelbuild: {_text(' '.join(facts.request))}", "", facts.summary(), ""]
    for row in facts.rows:
        notes = [
            *([f"failed: {row.error}"] if row.error else []),
            *(f"warning: {text}" for text in row.warnings),
        ]
        lines += [f"> **{_text(row.label)}** {_text(note)}\n" for note in notes]
    if ran := [row for row in facts.rows if row.status != "cached"]:
        cells = ([row.label, row.status, f"{row.seconds:.1f} s", "; ".join(row.why)] for row in ran)
        lines += ["### What ran, and why", "", *_table(["target", "status", "time", "why"], cells), ""]
        if path := [span for span in facts.spans if span.critical]:
            labels = " → ".join(dict.fromkeys(span.label for span in path))
            lines += [
                f"Critical path, {sum(span.end - span.start for span in path):.1f} s: {_text(labels)}",
                "",
            ]
    lines += ["### Stages", "", *_table(*facts.stages()), ""]
    if len(facts.rows) <= _MAX_NODES:
        lines += ["```mermaid", *mermaid(facts.graph), "```", ""]
    return "\n".join(lines)


def mermaid(graph: Graph) -> Iterator[str]:
    nodes = {label: f"n{number}" for number, label in enumerate(graph["targets"])}
    yield "flowchart LR"
    for label, plan in graph["targets"].items():
        caption = re.sub(r"[\"#&<>`;%]", lambda match: f"#{ord(match[0])};", f"{label} ({plan['rule']})")
        yield f'  {nodes[label]}["{caption}"]'
        yield from (f"  {nodes[dep]} --> {nodes[label]}" for dep in plan["deps"])


def _table(headings: list[str], rows: Iterable[list[str]]) -> list[str]:
    lines = [f"| {' | '.join(map(_text, cells))} |" for cells in (headings, *rows)]
    more = [f"\nand {len(lines) - 1 - _MAX_ROWS} more"] if len(lines) - 1 > _MAX_ROWS else []
    return [lines[0], "|---" * len(headings) + "|", *lines[1 : _MAX_ROWS + 1], *more]


def _text(text: str) -> str:
    return re.sub(
        r"[\\`*_\[\]<>|&~$@#]",
        lambda match: f"&#{ord(match[0])};" if match[0] in "<>&@" else f"\\{match[0]}",
        " ".join(text.split()),
    )
