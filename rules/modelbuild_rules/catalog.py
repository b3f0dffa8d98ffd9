"""The `modelbuild.rules` entry point: build files may use every `Rule` and `Section` in this namespace."""

from modelbuild_rules.bundle.rule import Bundle  # noqa: F401
from modelbuild_rules.checkpoint.rule import Checkpoint  # noqa: F401
from modelbuild_rules.command.rule import Command  # noqa: F401
from modelbuild_rules.dataset.rule import Dataset  # noqa: F401
from modelbuild_rules.onnx.rule import Onnx  # noqa: F401
from modelbuild_rules.onnx_file.rule import OnnxFile  # noqa: F401
from modelbuild_rules.preprocess.rule import Preprocess  # noqa: F401
from modelbuild_rules.quantize.rule import Quantize  # noqa: F401
from modelbuild_rules.shared.devices.table import DeviceTable  # noqa: F401
from modelbuild_rules.tvm_library.rule import TvmLibrary  # noqa: F401
from modelbuild_rules.tvm_tune.rule import TvmTune  # noqa: F401
from modelbuild_rules.weights.rule import Weights  # noqa: F401
