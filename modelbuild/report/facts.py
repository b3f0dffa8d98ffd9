"""Gathers what a report shows, from the graph, the cache and the workspace's history. It builds nothing."""

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from modelbuild.core.plans import Digest, Graph
from modelbuild.core.sizes import show_size
from modelbuild.core.views import MetricBars, MetricColumn, MetricCurves, MetricView
from modelbuild.engine.build import Build
from modelbuild.engine.history import History, Past
from modelbuild.engine.targets import Target


class Row(NamedTuple):
    label: str
    rule: str
    device: str
    #: `built` or `failed` in the last build, `cached`, or `stale`.
    status: str
    seconds: float
    why: list[str]
    error: str | None
    warnings: list[str]
    size: int | None
    metrics: dict[str, Any]


class Span(NamedTuple):
    """One action's run, in seconds from the start of its build."""

    label: str
    step: str
    start: float
    end: float
    critical: bool = False


class Facts(NamedTuple):
    request: Sequence[str]
    graph: Graph
    rows: list[Row]
    #: Of the latest build in which any of these targets ran, and when that began.
    spans: list[Span]
    began: float
    views: Sequence[MetricView]

    def summary(self) -> str:
        statuses = [row.status for row in self.rows]
        return ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))

    def columns(self) -> list[MetricColumn]:
        """Those that any target fills."""
        return [
            view
            for view in self.views
            if isinstance(view, MetricColumn) and any(view.metric in row.metrics for row in self.rows)
        ]

    def charts(self) -> list[tuple[Row, MetricCurves | MetricBars]]:
        return [
            (row, view)
            for row in self.rows
            for view in self.views
            if not isinstance(view, MetricColumn) and row.metrics.get(view.metric)
        ]

    def stages(self) -> tuple[list[str], list[list[str]]]:
        """The headings and cells of the table of sizes and metrics."""
        columns = self.columns()
        cells = [
            [
                row.label,
                row.rule,
                row.device,
                "" if row.size is None else show_size(row.size),
                *(_shown(row.metrics.get(column.metric)) for column in columns),
            ]
            for row in self.rows
        ]
        return ["target", "rule", "device", "size", *(column.heading for column in columns)], cells


def gather(
    request: Sequence[str], graph: Graph, build: Build, history: History, views: Sequence[MetricView]
) -> Facts:
    """`build` is a dry run of the graph."""
    began, _ = history.last_build() or (0.0, [])
    pasts = {label: past for label in build.targets if (past := history.of(label))}
    rows = [_row(target, pasts.get(label), began, build) for label, target in build.targets.items()]
    for row in rows:
        row.metrics.update(history.attached(build.targets[row.label]))
    latest = max((past["build"] for past in pasts.values() if _runs(past)), default=0.0)
    spans = [
        Span(label, step, start - latest, end - latest)
        for label, past in pasts.items()
        if past["build"] == latest
        for step, (start, end) in _runs(past).items()
    ]
    return Facts(request, graph, rows, _with_critical_path(spans, graph), latest, views)


def _runs(past: Past) -> dict[str, list[float]]:
    return {name: step["ran"] for name, step in past["steps"].items() if step["ran"]}


def _row(target: Target, past: Past | None, began: float, build: Build) -> Row:
    status, seconds, why, error, metrics = "cached" if target.ok else "stale", 0.0, [], None, target.metrics()
    if past and past["build"] == began and (past["status"] == "failed") != target.ok:
        status, why, error = past["status"], past["why"], past.get("error")
        seconds = sum(end - start for start, end in _runs(past).values())
        metrics |= past.get("metrics", {})

    def size_of(digest: Digest) -> int:
        return os.path.getsize(build.sources.absolute(digest) or build.store.cache.blobs.path(digest))

    try:
        size = sum(map(size_of, target.files.values())) if target.ok else metrics.get("bytes")
    except FileNotFoundError:  # It is only in the remote cache.
        size = metrics.get("bytes")
    device = str(json.loads(target.plan["attributes"]).get("device", ""))
    return Row(
        target.label,
        target.plan["rule"],
        device,
        status,
        seconds,
        why,
        error,
        target.warnings(),
        size,
        metrics,
    )


def _with_critical_path(spans: list[Span], graph: Graph) -> list[Span]:
    """Marks the chain of dependent actions that took longest: no number of cores makes the build shorter."""
    own: dict[str, list[Span]] = {}
    for span in sorted(spans, key=lambda span: span.end):
        own.setdefault(span.label, []).append(span)
    #: The length of the longest chain that ends with each span, and the span before it.
    chains: dict[Span | None, tuple[float, Span | None]] = {None: (0.0, None)}
    last: dict[str, Span | None] = {}
    for label, plan in graph["targets"].items():
        inherited = [None, *(last[dep] for dep in plan["deps"])]
        for span in own.get(label, ()):
            earlier = [
                *inherited,
                *(other for other in own[label] if other.end <= span.start and other in chains),
            ]
            before = max(earlier, key=lambda other: chains[other][0])
            chains[span] = (chains[before][0] + span.end - span.start, before)
        last[label] = max([*inherited, *own.get(label, ())], key=lambda other: chains[other][0])
    critical = set()
    link = max(chains, key=lambda other: chains[other][0])
    while link:
        critical.add(link)
        link = chains[link][1]
    return sorted((span._replace(critical=span in critical) for span in spans), key=lambda span: span.start)


def _shown(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
