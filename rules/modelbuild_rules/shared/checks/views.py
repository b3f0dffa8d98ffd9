"""How `modelbuild report` shows what a check reports."""

from modelbuild.api import MetricColumn

CHECK_VIEWS = (
    MetricColumn("max_abs_error", "max error", "Errors are against the stage before."),
    MetricColumn("cosine", "cosine"),
    MetricColumn("accuracy", "accuracy"),
    MetricColumn("latency_ms", "latency (ms)"),
)
