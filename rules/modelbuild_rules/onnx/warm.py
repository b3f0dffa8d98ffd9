"""Imported once by a worker's parent, so that each export it forks starts with the exporter loaded."""

import functools
import logging
import warnings

import onnxscript._framework_apis.torch_2_11 as operators
import torch._dynamo
import torch._functorch.partitioners
import torch._inductor.codecache
import torch.export._trace
import torch.onnx._internal.exporter._compat  # noqa: F401

import modelbuild_rules.onnx.export
import modelbuild_rules.onnx.verify  # noqa: F401

# Every export would parse the source of all 500 operators again, which takes longer than tracing.
operators.get_torchlib_ops = functools.cache(operators.get_torchlib_ops)
operators.get_torchlib_ops()

# These two come with every export, and would bury what matters in a failed step's log.
logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
