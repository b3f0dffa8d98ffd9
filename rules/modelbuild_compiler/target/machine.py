"""The machine that a library is compiled for. Importing this module does not import TVM."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """An LLVM target, and the number of threads that its kernels are shaped for.

    An empty or "native" `cpu` stands for the CPU of the compiling machine. `features` are LLVM's, such as
    "+dotprod" or "-avx512f", and amend those that `cpu` implies. With a `cuda_arch` such as "sm_80", kernels
    run on the GPU and the other fields describe its host.
    """

    triple: str
    cpu: str = ""
    features: tuple[str, ...] = ()
    cores: int = 1
    cuda_arch: str | None = None
