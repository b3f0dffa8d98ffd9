"""What the trial steps of `modelbuild init` take and report."""

from dataclasses import dataclass, field
from typing import Any

from modelbuild_rules.shared.contracts import Arguments, Results

NEEDS_MODEL = (
    "holds weights, but not the model's code. "
    "Add --model FILE.py:NAME, the class or function that constructs the model."
)


@dataclass(frozen=True, kw_only=True)
class GraphArguments(Arguments):
    path: str
    dims: dict[str, int]
    #: What config.json and preprocessor_config.json hold, and the settings of a Piper voice.
    config: dict[str, Any] = field(default_factory=dict)
    preprocessor: dict[str, Any] = field(default_factory=dict)
    voice: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ModuleArguments(Arguments):
    #: Empty where it is to be found, or is the file itself.
    model: str
    args: dict[str, Any]
    #: As the `inputs` of an `onnx` target are written. None are given when they are to be guessed.
    inputs: list[dict[str, Any]]
    dims: dict[str, int]
    #: What the checkpoint's config.json and preprocessor_config.json hold, and the shapes of its tensors.
    config: dict[str, Any] = field(default_factory=dict)
    preprocessor: dict[str, Any] = field(default_factory=dict)
    timm: dict[str, Any] = field(default_factory=dict)
    shapes: dict[str, Any] = field(default_factory=dict)
    #: The checkpoint or the stored model, if it is on disk.
    path: str = ""
    most_tokens: int | None = None
    generates: bool = False


@dataclass(frozen=True, kw_only=True)
class SizeResults(Results):
    #: For the libraries: a size, or the table of a range.
    dims: dict[str, Any]
    #: For the model's check.
    sample_dims: dict[str, int]
    #: What was assumed, for the user to check.
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class GraphResults(SizeResults):
    fix: dict[str, Any]
    seed: int | None = None
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True, kw_only=True)
class ModuleResults(SizeResults):
    inputs: list[dict[str, Any]]
    model: str = ""
    args: dict[str, Any] = field(default_factory=dict)
    drop: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    takes_config: bool = False
    #: What a generator is given.
    main_input: str = ""
    #: The attributes of a `preprocess` target that does what the model's own transform does.
    photo: dict[str, Any] | None = None
