"""The report's drawings, as SVG. Their colours come from the page's style sheet."""

from collections.abc import Mapping, Sequence
from html import escape

from modelbuild.core.plans import Graph
from modelbuild.report.facts import Row, Span

_CHARACTER = 7.3
_LONGEST_NAME = 44
_NODE_HEIGHT, _ROW_GAP, _COLUMN_GAP = 42, 14, 36


def _svg(width: float, height: float, title: str, parts: Sequence[str]) -> str:
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    return f'<svg {size} role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'


def _text(x: float, y: float, text: str, kind: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{kind}">{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, kind: str, tip: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}"'
    return f'<rect {place} rx="4" class="{kind}"><title>{escape(tip)}</title></rect>'


def dependency_graph(graph: Graph, rows: Sequence[Row]) -> str:
    """Each target stands just left of the first that needs it, so data flows from left to right."""
    plans = graph["targets"]
    distance = dict.fromkeys(plans, 0)
    for label in reversed(plans):
        for dep in plans[label]["deps"]:
            distance[dep] = max(distance[dep], distance[label] + 1)
    places: dict[str, tuple[float, float, float]] = {}
    x, parts = 1.0, []
    for level in sorted(set(distance.values()), reverse=True):
        column = [row for row in rows if distance[row.label] == level]
        width = 18 + _CHARACTER * max(
            max(len(row.label), len(row.rule) + len(row.status) + 2) for row in column
        )
        for position, row in enumerate(column):
            y = 1 + position * (_NODE_HEIGHT + _ROW_GAP)
            places[row.label] = (x, x + width, y + _NODE_HEIGHT / 2)
            parts.append(_box(x, y, width, _NODE_HEIGHT, f"node {row.status}", "; ".join(row.why)))
            parts += [
                _text(x + 9, y + 17, row.label),
                _text(x + 9, y + 33, f"{row.rule}, {row.status}", "faint"),
            ]
        x += width + _COLUMN_GAP
    edges = []
    for label, plan in plans.items():
        for dep in plan["deps"]:
            (_, x0, y0), (x1, _, y1) = places[dep], places[label]
            # An edge that skips a column runs in the gap between two rows, not behind a node.
            lane = y0 + (_NODE_HEIGHT + _ROW_GAP) / 2 if x1 - x0 > _COLUMN_GAP + 1 else None
            half = _COLUMN_GAP / 2
            detour = (
                f"C{x0 + half},{y0} {x0 + half},{lane} {x0 + 2 * half},{lane} H{x1 - 2 * half} "
                if lane
                else ""
            )
            arrival = f"C{x1 - half},{lane or y0} {x1 - half},{y1} {x1},{y1}"
            edges.append(f'<path class="edge" d="M{x0},{y0} {detour}{arrival}"/>')
    height = max(y for _, _, y in places.values()) + _NODE_HEIGHT / 2 + _ROW_GAP
    return _svg(x - _COLUMN_GAP + 2, height, "dependency graph", edges + parts)


def timeline(spans: Sequence[Span]) -> str:
    """A line for each target, with a bar for each of its actions."""
    labels = list(dict.fromkeys(span.label for span in spans))
    left, width, total = (
        12 + _CHARACTER * max(map(len, labels)),
        760,
        max(max(span.end for span in spans), 1e-3),
    )
    bottom = 24 * len(labels)
    parts = [_text(0, 24 * line + 16, label) for line, label in enumerate(labels)]
    for tick in range(5):
        x = left + width * tick / 4
        parts += [
            f'<path class="grid" d="M{x},0 V{bottom}"/>',
            _text(x, bottom + 16, f"{total * tick / 4:.3g} s", "faint middle"),
        ]
    for span in spans:
        x, length = left + width * span.start / total, max(width * (span.end - span.start) / total, 2)
        y = 24 * labels.index(span.label) + 3
        tip = f"{span.label}: {span.step}, {span.end - span.start:.2f} s"
        kind = "bar critical" if span.critical else "bar"
        parts.append(_box(x, y, length, 18, kind, tip))
        if length > _CHARACTER * len(span.step) + 8:
            parts.append(_text(x + 4, y + 13, span.step, "inside"))
    return _svg(left + width + 30, bottom + 22, "timeline", parts)


def curves(series: Mapping[str, Sequence[Sequence[float]]], unit: str) -> str:
    """Each series is [x, seconds] pairs, drawn as a share of its first."""
    figures = []
    for name, points in series.items():
        if not points or not points[0][1]:
            continue
        first, (last, best) = points[0][1], points[-1]
        steps = " ".join(
            f"H{36 + 190 * x / max(last, 1):.1f} V{78 - 70 * seconds / first:.1f}" for x, seconds in points
        )
        parts = [
            '<path class="grid" d="M36,8 H226 M36,43 H226 M36,78 H226"/>',
            *(_text(32, y, share, "faint end") for y, share in ((12, "100%"), (47, "50%"), (82, "0"))),
            f'<path class="curve" d="M36,8 {steps}"/>',
            _text(226, 94, f"{last:g} {unit}", "faint end"),
        ]
        caption = f"{escape(name)}<br><span>{first * 1e6:.3g} µs → {best * 1e6:.3g} µs</span>"
        figures.append(f"<figure>{_svg(230, 98, name, parts)}<figcaption>{caption}</figcaption></figure>")
    return f'<div class="figures">{"".join(figures)}</div>'


def bars(rows: Sequence[tuple[str, float, float, str]]) -> str:
    """Each row is a name, its seconds, the share of its bar to fill, and a caption for that share."""
    names = [name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}" for name, *_ in rows]
    left, width = 90 + _CHARACTER * max(map(len, names)), 300
    longest, parts, right = max(row[1] for row in rows) or 1, [], 0.0
    for line, (short, (name, seconds, share, caption)) in enumerate(zip(names, rows, strict=True)):
        y, length, note = 18 * line, max(width * seconds / longest, 1), f"{share:.0%} {caption}"
        parts += [
            _text(0, y + 12, short),
            _text(left - 8, y + 12, f"{seconds * 1000:.{3 if longest >= 1e-4 else 5}f} ms", "end"),
            _box(left, y + 1, length, 14, "rest", name),
            _box(left, y + 1, length * min(share, 1), 14, "filled", name),
            _text(left + length + 6, y + 12, note, "faint"),
        ]
        right = max(right, left + length + 6 + _CHARACTER * len(note))
    return f'<div class="scroll">{_svg(right, 18 * len(rows), "times", parts)}</div>'
