"""Compiles node tests many to a library, runs that, and says what became of each."""

import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx

from compiler.graphs import build
from modelbuild.api import ActionError
from modelbuild.runtime import load
from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.importer import import_model
from modelbuild_compiler.frontend.parameters import all_nodes, split_model
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.upgrade import modernize
from modelbuild_rules.tvm_tune.isolation import Failure, isolated

PASSED, FIXED, NEAR, REFUSED, WRONG = "passed", "passed once fixed", "near", "refused", "wrong"
#: A result that misses its test's tolerance by no more has not passed, but is off only by rounding.
NEAR_EPSILONS = 2
_TOGETHER = 24
_PATIENCE_SECONDS = 600


class Outcome(NamedTuple):
    kind: str
    reason: str = ""


def batches(cases):
    """A library has one version of each operator."""
    alike = defaultdict(list)
    for case in cases:
        alike[frozenset((opset.domain, opset.version) for opset in case.model.opset_import)].append(case)
    return [each[n : n + _TOGETHER] for each in alike.values() for n in range(0, len(each), _TOGETHER)]


def outcomes_of(batch):
    """By name. Where the compiler or the library crashes, the batch is halved until one case is to blame."""
    (found,) = isolated([partial(_outcomes, batch)], _PATIENCE_SECONDS)
    if not isinstance(found, Failure):
        return found
    if len(batch) == 1:
        return {batch[0].name: Outcome(WRONG, found.reason)}
    return outcomes_of(batch[: len(batch) // 2]) | outcomes_of(batch[len(batch) // 2 :])


def admitted(case):
    """The case as the importer takes it, if it does, and its outcome should the results be right."""
    if not (refusal := _refusal(case)):
        return case, Outcome(PASSED)
    fixed = case if case.left_out else case.with_shapes_fixed()
    if len(fixed.feed) < len(case.feed) and not (refusal := _refusal(fixed)):
        return fixed, Outcome(FIXED, ", ".join(sorted(case.feed.keys() - fixed.feed.keys())))
    graph = case.model.graph
    names = [node.op_type for node in all_nodes(graph)] + [
        f"{v.name} " for v in (*graph.input, *graph.output)
    ]
    if not any(name in refusal for name in names):
        return None, Outcome(WRONG, f"its refusal names nothing: {refusal}")
    return None, Outcome(REFUSED, refusal)


def _refusal(case):
    try:
        import_model(split_model(_modern(case)).graph, {})
    except (CompileError, ActionError) as error:
        return " ".join(str(error).split())
    return None


def _modern(case):
    """As `onnx_file` hands it on."""
    return modernize(onnx.ModelProto.FromString(case.model.SerializeToString()))


def _prefixed(model, prefix):
    names = {value.name for value in (*model.graph.input, *model.graph.initializer)}
    names.update(name for node in model.graph.node for name in node.output if name)
    walk.rename(model.graph, {name: prefix + name for name in names})
    return model


def _outcomes(batch):
    admissions = {case.name: admitted(case) for case in batch}
    found = {name: outcome for name, (_, outcome) in admissions.items()}
    cases = {f"{name}/": case for name, (case, _) in admissions.items() if case}
    if not cases:
        return found
    model, *others = (_prefixed(_modern(case), prefix) for prefix, case in cases.items())
    for other in others:
        model.graph.MergeFrom(other.graph)
    feed = {prefix + name: array for prefix, case in cases.items() for name, array in case.feed.items()}
    with tempfile.TemporaryDirectory() as folder:
        build(model, Path(folder))
        results = load(folder, threads=1)(**feed)
    for prefix, case in cases.items():
        own = {name: results[prefix + name] for name in case.expected}
        if mistake := case.mistake(own):
            found[case.name] = Outcome(WRONG if case.mistake(own, NEAR_EPSILONS) else NEAR, mistake)
    return found
