"""A report as one HTML page. It has no script and loads nothing."""

import time
from collections.abc import Iterable, Iterator
from html import escape
from importlib import resources

from modelbuild.core.views import MetricCurves
from modelbuild.report import charts
from modelbuild.report.facts import Facts

#: Where the page goes unless told otherwise, and how `clean` knows that the file there is ours.
DEFAULT_PATH = "out/report.html"
SIGNATURE = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="modelbuild">'
)
_MAX_DRAWN = 150


def page(facts: Facts) -> str:
    title = escape(" ".join(facts.request))
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    head = f'<meta name="viewport" content="width=device-width"><title>modelbuild {title}</title>'
    head += f"<style>{style}</style>"
    return "\n".join(
        [SIGNATURE, head, f"<h1>{title}</h1><p>{facts.summary()}</p>", *_sections(facts), "</html>\n"]
    )


def _sections(facts: Facts) -> Iterator[str]:
    for row in facts.rows:
        if row.error:
            yield f'<pre class="failed">{escape(f"{row.label} failed: {row.error}")}</pre>'
        yield from (f"<pre>{escape(f'{row.label}: {warning}')}</pre>" for warning in row.warnings)

    yield "<h2>Graph</h2>"
    if len(facts.rows) <= _MAX_DRAWN:
        yield f'<div class="scroll">{charts.dependency_graph(facts.graph, facts.rows)}</div>'
    else:
        yield f"<p>Graphs of over {_MAX_DRAWN} targets are not drawn. Use <code>modelbuild graph</code>.</p>"
    notes = " ".join(dict.fromkeys(column.note for column in facts.columns() if column.note))
    yield f"<h2>Stages</h2><p>{escape(notes)}</p>{_table(*facts.stages())}"

    yield "<h2>What ran, and why</h2>"
    ran = [
        [row.label, row.status, f"{row.seconds:.1f} s", "\n".join(row.why)]
        for row in facts.rows
        if row.why or row.status != "cached"
    ]
    yield _table(["target", "status", "time", "why"], ran) if ran else "<p>Nothing: all was up to date.</p>"

    if facts.spans:
        path = sum(span.end - span.start for span in facts.spans if span.critical)
        moment = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(facts.began))
        longest = sorted(facts.spans, key=lambda span: (not span.critical, span.start - span.end))[
            : 4 * _MAX_DRAWN
        ]
        yield "<h2>Timeline</h2>"
        yield f"<p>The build of {escape(moment)}. Its critical path, in orange, took {path:.1f} s.</p>"
        yield f'<div class="scroll">{charts.timeline(sorted(longest, key=lambda span: span.start))}</div>'

    for row, view in facts.charts():
        yield f"<h2>{escape(f'{view.heading} {row.label}')}</h2><p>{escape(view.note)}</p>"
        values = row.metrics[view.metric]
        yield charts.curves(values, view.unit) if isinstance(view, MetricCurves) else charts.bars(values)


def _table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["".join(f"<th>{escape(text)}" for text in headings)]
    lines += ["".join(f"<td>{escape(text)}" for text in cells) for cells in rows]
    return f'<div class="scroll"><table><tr>{"<tr>".join(lines)}</table></div>'
