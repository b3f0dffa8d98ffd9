"""The step of a rule that only defines `run`."""

from modelbuild.core.attributes import Place
from modelbuild.execution.workers.context import Context
from modelbuild.inputs.usercode import load


def run(context: Context) -> None:
    attributes = dict(context.args)
    job = context._job
    rule = load(attributes.pop("rule"), job["root"], "")
    rule.model_validate(attributes, context=Place(job["step"]["user_code"]["folder"], "")).run(context)
