"""The twin of a library: the same kernels in the same places, with a clock around each call."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from modelbuild_compiler.emit.files import SOURCE_FILE, Interfaces
from modelbuild_compiler.emit.library import LibraryCode
from modelbuild_compiler.emit.plan import Plan
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.schedule.context import answering
from modelbuild_compiler.schedule.rules import schedule_program


@dataclass(frozen=True)
class TimedCode(LibraryCode):
    @staticmethod
    def of(code: LibraryCode) -> "TimedCode":
        return TimedCode(code.plan, code.declared, code.embedded)

    def rescheduled(self, decisions: Mapping[Kernel, Mapping[str, int]]) -> "TimedCode":
        """With these schedules, by anonymous kernel. It has to be linked with the kernels of this one."""
        plan = self.plan
        assert plan.program.unscheduled and self.embedded is None
        choosers = {kernel: answering(answers) for kernel, answers in decisions.items()}
        program = schedule_program(plan.program.unscheduled, plan.processor, choosers)
        return replace(
            self, plan=Plan(program, plan.processor, plan.target, plan.symbol, separate=True, extends=plan)
        )

    @property
    def more_functions(self) -> tuple[str, ...]:
        return (*super().more_functions, "open_timed", "timings")

    def write(self, folder: Path, interfaces: Interfaces) -> list[str]:
        flags = super().write(folder, replace(interfaces, stock_tvm=False))
        with (folder / SOURCE_FILE).open("a", encoding="ascii") as source:
            source.write('#include "timed.h"\n')
        return [*flags, "-DMB_TIMED"]
