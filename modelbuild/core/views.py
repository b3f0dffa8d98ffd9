"""How `modelbuild report` shows a metric. A rule lists these in `Rule.metric_views`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MetricColumn:
    """A column in the table of targets, filled for each target that reports `metric`, whatever its rule."""

    metric: str
    heading: str
    #: A sentence for above the table, on how to read the column.
    note: str = ""


@dataclass(frozen=True)
class MetricCurves:
    """A section for each target that reports `metric`: a table of names, each with `[x, seconds]` pairs."""

    metric: str
    #: The target's label follows it.
    heading: str
    #: What `x` counts, in the plural.
    unit: str
    note: str = ""


@dataclass(frozen=True)
class MetricBars:
    """A section for each target that has `metric`: rows of `[name, seconds, share, caption]`.

    A bar is as long as its seconds, and `share` of it is filled. The caption follows that percentage.
    """

    metric: str
    #: The target's label follows it.
    heading: str
    note: str = ""


MetricView = MetricColumn | MetricCurves | MetricBars
