"""The twin of a library: the same kernels in the same places, with a clock around each call."""

from dataclasses import dataclass, replace
from pathlib import Path

from modelbuild_compiler.emit.files import SOURCE_FILE, Interfaces
from modelbuild_compiler.emit.library import LibraryCode


@dataclass(frozen=True)
class TimedCode(LibraryCode):
    @staticmethod
    def of(code: LibraryCode) -> "TimedCode":
        return TimedCode(code.plan, code.declared, code.embedded)

    @property
    def more_functions(self) -> tuple[str, ...]:
        return (*super().more_functions, "open_timed", "timings")

    def write(self, folder: Path, interfaces: Interfaces) -> list[str]:
        flags = super().write(folder, replace(interfaces, stock_tvm=False))
        with (folder / SOURCE_FILE).open("a", encoding="ascii") as source:
            source.write('#include "timed.h"\n')
        return [*flags, "-DMB_TIMED"]
