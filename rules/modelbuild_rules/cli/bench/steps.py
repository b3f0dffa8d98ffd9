"""What the step of `modelbuild bench` takes and reports."""

from dataclasses import dataclass

from modelbuild_compiler.dims import Dims
from modelbuild_rules.shared.contracts import Arguments, Measured, Results


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    threads: int | None = None
    seconds: float
    #: The path of an `.npz` file.
    input: str | None = None
    #: The target's own, and the sizes that `--dim` gives.
    dims: Dims
    state: list[str]
    sizes: dict[str, int]
    openvino: bool = False


@dataclass(frozen=True, kw_only=True)
class BenchArguments(Arguments):
    """One field, since the step may also have the arguments of the model's export."""

    bench: BenchOptions


@dataclass(frozen=True, kw_only=True)
class RuntimeFigures:
    latency_ms: float
    p90_ms: float
    #: Its time over ONNX Runtime's.
    ratio: float
    runs: int
    size_bytes: int
    peak_memory_bytes: int


@dataclass(frozen=True, kw_only=True)
class BenchResults(Results):
    threads: int
    #: The shapes of the first feed, or of the one of median size among a dataset's.
    inputs: dict[str, list[int]]
    #: With `--data`: how many inferences one pass over the dataset takes.
    inferences: int | None = None
    runtimes: Measured[dict[str, RuntimeFigures]]


@dataclass(frozen=True, kw_only=True)
class LayerFigures:
    #: The module of the first of `nodes`, which are those that were fused into the kernel.
    name: str
    nodes: list[str]
    kernel: str
    #: The functions that the kernel became, each with its schedule.
    calls: list[str]
    ms: float
    share_of_time: float
    operations: int
    bytes: int
    #: `fp32`, `int8` or `memory`: the peak that it comes closest to.
    bound: str
    share_of_peak: float


@dataclass(frozen=True, kw_only=True)
class PeakFigures:
    fp32_gops: float
    int8_gops: float | None = None
    #: By the bytes of the block that is read.
    gb_per_second: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Profile:
    ms: float
    share_of_peak: float
    peak: PeakFigures
    layers: list[LayerFigures]


@dataclass(frozen=True, kw_only=True)
class ProfileResults(Results):
    profile: Measured[Profile]
