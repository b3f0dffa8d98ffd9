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


MetricView = MetricColumn | MetricCurves
