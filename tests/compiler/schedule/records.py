from modelbuild_compiler.schedule.records import TuningResult


def record_for(kernel, chooser):
    decisions = kernel.decide(chooser)
    return TuningResult(kernel.description, kernel.rule_code(), kernel.code(decisions), decisions)
