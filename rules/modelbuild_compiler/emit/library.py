"""All that a C compiler needs to make a library of a plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm_ffi.libinfo

from modelbuild_compiler.emit import tables
from modelbuild_compiler.emit.files import (
    GENERATION_FUNCTIONS,
    KERNELS_FILE,
    SOURCE_FILE,
    STATE_FUNCTIONS,
    Interfaces,
)
from modelbuild_compiler.emit.folding import fold
from modelbuild_compiler.emit.functions import generate
from modelbuild_compiler.emit.plan import Plan
from modelbuild_compiler.emit.stock_tvm import tvm_source
from modelbuild_compiler.ir.view import Buffer


@dataclass(frozen=True)
class LibraryCode:
    plan: Plan
    declared: tables.Declarations
    #: The values of the parameters, if they are embedded.
    embedded: Mapping[Buffer, np.ndarray] | None = None

    @property
    def symbol(self) -> str:
        return self.plan.symbol

    @property
    def header(self) -> str:
        return tables.header(self.plan, self.declared)

    @property
    def arena_bytes(self) -> int:
        return tables.arena_bytes(self.plan)

    @property
    def more_functions(self) -> tuple[str, ...]:
        return STATE_FUNCTIONS * self.plan.keeps_state + GENERATION_FUNCTIONS * bool(self.declared.generation)

    def write(self, folder: Path, interfaces: Interfaces) -> list[str]:
        """Writes `KERNELS_FILE` and `SOURCE_FILE`, and returns the flags that compile the latter there."""
        plan, includes = self.plan, [str(tables.RUNTIME)]
        generate(plan.routines.functions, plan.target).write_to_file(str(folder / KERNELS_FILE))
        self._write_image(folder)
        parts = ["#define _GNU_SOURCE", tables.tables(plan, self.declared)]
        if interfaces.processor_bits is not None:
            rows = ", ".join(
                f"{{{word}, {bit}}}" for word, bit in [*sorted(interfaces.processor_bits), (-1, 0)]
            )
            parts.append(f"static const struct {{ signed char word, bit; }} mb_required[] = {{{rows}}};")
            parts += [f"#define MB_STATIC {int(interfaces.static)}", '#include "instance.h"']
        if interfaces.stock_tvm:
            parts.append(tvm_source(plan))
            includes += [tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path()]
        (folder / SOURCE_FILE).write_text("\n".join(parts) + "\n", encoding="ascii")
        return ["-std=gnu23", "-fvisibility=hidden", *(f"-I{path}" for path in includes)]

    def _write_image(self, folder: Path) -> None:
        plan = self.plan
        kernels = [] if self.embedded is None else plan.static_kernels
        with (folder / tables.IMAGE_FILE).open("wb") as file:
            file.truncate(plan.image_bytes)
            for buffer, array in fold(
                kernels, {**plan.program.constants, **(self.embedded or {})}, list(plan.image)
            ):
                file.seek(plan.image[buffer])
                file.write(np.ascontiguousarray(array).reshape(-1).view("uint8").data)
