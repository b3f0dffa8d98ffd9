"""A device: the one description of what a library is for, from the build file to manifest.json."""

import sys
from dataclasses import dataclass

from modelbuild.runtime import gpu, processor
from modelbuild.runtime.triples import TRIPLES, Triple, linux_on

#: The name of the device that is whichever machine builds for it.
HOST = "host"
#: TVM's own runtime libraries need this much.
OLDEST_GLIBC = "2.28"


@dataclass(frozen=True)
class Device:
    """Manifests store these fields, by these names.

    A build file leaves `instruction_sets` open, and for `HOST` all but the name and `glibc`. The step that
    compiles fills them in.
    """

    name: str
    #: One of `triples.TRIPLES`.
    triple: str = ""
    cpu: str = ""
    #: LLVM features added to or taken from those of `cpu`.
    features: tuple[str, ...] = ()
    cores: int = 4
    glibc: str = OLDEST_GLIBC
    #: What a processor must have to run the library, from `INSTRUCTION_SETS`.
    instruction_sets: tuple[str, ...] = ()
    #: The GPU's architecture, such as `sm_80`.
    cuda: str | None = None

    @property
    def is_host(self) -> bool:
        return self.name == HOST

    @property
    def target(self) -> Triple:
        return TRIPLES[self.triple] if self.triple else linux_on(processor.architecture())

    @property
    def architecture(self) -> str:
        return self.target.architecture

    def obstacle(self, as_source: bool = False) -> str | None:
        """Why this process cannot run the device's code, if it cannot. CUDA source needs a compiler."""
        if self.architecture != processor.architecture():
            return f"it is for {self.architecture}, and this machine is {processor.architecture()}"
        if self.target.system != processor.system():
            return f"it is for {self.target.system}, and this machine runs {processor.system()}"
        if lacking := self.lacking_instructions():
            return f"this machine's processor lacks {', '.join(lacking)}"
        return gpu.obstacle(self.cuda, as_source) if self.cuda else None

    def lacking_instructions(self) -> list[str]:
        """Outside Linux this is left to the library, which checks for itself."""
        return sorted(set(self.instruction_sets) - processor.features()) if sys.platform == "linux" else []
