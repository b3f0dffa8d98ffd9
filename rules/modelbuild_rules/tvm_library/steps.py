"""What the steps of `tvm_library` take and report."""

from dataclasses import dataclass
from typing import Literal

from modelbuild.runtime.api import Device
from modelbuild_compiler.dims import Dims
from modelbuild_rules.shared.checks.steps import CheckArguments
from modelbuild_rules.shared.contracts import Arguments, Count, Measured, Results

GpuCode = Literal["cubin", "source"]


@dataclass(frozen=True, kw_only=True)
class CompileArguments(Arguments):
    device: Device
    dims: Dims
    params: Literal["embedded", "separate"] | None = None
    symbol: str
    link: Literal["shared", "static"]
    gpu_code: GpuCode | None = None
    state: dict[str, str] | None = None


@dataclass(frozen=True, kw_only=True)
class CompileResults(Results):
    compiled: Count
    kernels: int
    kernels_tuned: int


@dataclass(frozen=True, kw_only=True)
class RunArguments(CheckArguments):
    """For `check` and `latency`, which run the library."""

    device: Device
    dims: Dims
    #: The device's `rpc` address.
    board: str | None = None
    state: dict[str, str] | None = None
    gpu_code: GpuCode | None = None


@dataclass(frozen=True, kw_only=True)
class RunResults(Results):
    #: Where the library ran: `native`, `emulated`, on its `device`, or `no`.
    verified: str
    #: For each ranged dimension, the sizes of the seeded samples.
    sizes_checked: dict[str, list[int]] | None = None
    #: With state: how many calls were made in a row, and for a generator how many tokens they held.
    calls_checked: int | None = None
    tokens_checked: int | None = None


@dataclass(frozen=True, kw_only=True)
class SpeedResults(Results):
    one_core_ms: Measured[float]
    reference_one_core_ms: Measured[float]
    time_over_onnxruntime: Measured[float]
