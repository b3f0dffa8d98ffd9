"""The step that tries an ONNX file at the sizes that its libraries will have."""

from pathlib import Path

from modelbuild.api import Context
from modelbuild_rules.cli.init.sizes import choose_dims
from modelbuild_rules.cli.init.steps import GraphArguments
from modelbuild_rules.cli.inspect.onnx import read_graph
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.signature import signature_of
from modelbuild_rules.shared.graphs.files import OnnxModel
from modelbuild_rules.shared.graphs.upgrade import modernize


def probe(context: Context) -> None:
    args = GraphArguments.of(context)
    path = Path(args.path).absolute()
    proto = modernize(read_graph(path))
    run = Reference(OnnxModel(proto, path.parent))
    choose_dims(args.dims, signature_of(proto).inputs, run).report(context)
