"""Adds TVM's runtime and the sources of `mb_open` to a library's folder."""

import shutil
from pathlib import Path

from modelbuild.runtime.api import Manifest
from modelbuild_rules.bundle.tvm.header import HEADER_FILE, model_header
from modelbuild_rules.bundle.tvm.runtime import runtime_files

#: What the self-test checks beside the model.
RUNTIME_FILE = "lib/libtvm_runtime.so"
#: The C of `run_golden`, for the self-test.
RUN_MODEL = """\
#include "../model.h"
static const char *run_golden(const void *const *inputs, void *const *outputs) {
  mb_model *model = mb_open(&model_signature, ".");
  if (!model || mb_run(model, inputs, outputs)) return mb_error();
  mb_close(model);
  return NULL;
}"""


def add_to(folder: Path, manifest: Manifest) -> None:
    """`folder` holds links to the library's files."""
    for place, source in runtime_files(manifest.device.architecture).items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / place).symlink_to(source.absolute())
    for name in ("loader.h", "loader.c", "example.c"):
        shutil.copyfile(Path(__file__).with_name(name), folder / name)
    text = model_header(manifest, folder)
    (folder / HEADER_FILE).unlink(missing_ok=True)
    (folder / HEADER_FILE).write_text(text, encoding="ascii")


def compiler_arguments(name: str) -> list[str]:
    """What any C compiler needs to build `name.c` in such a folder."""
    libraries = ["-Llib", "-ltvm_ffi", "-ldl", "-lm", "-Wl,-rpath,$ORIGIN/lib"]
    return ["-o", name, f"{name}.c", "loader.c", "-Iinclude", *libraries]
