"""A built library, from its manifest. Loading the library itself would run its code."""

from pathlib import Path
from typing import Any

from modelbuild.api import ActionError
from modelbuild.runtime import ModelError
from modelbuild.runtime.api import MANIFEST_FILE, is_library, read_manifest


def describe(path: Path) -> dict[str, Any]:
    folder = path.parent
    if not is_library(folder):
        raise ActionError(
            f"{path} has no {MANIFEST_FILE} of modelbuild's beside it. "
            "Name the output folder of a tvm_library target."
        )
    try:
        manifest = read_manifest(folder)
    except ModelError as error:
        raise ActionError(str(error)) from None
    path = folder / manifest.library_file if path.name == MANIFEST_FILE else path
    if path.is_file() and path.stat().st_size != manifest.library_bytes:
        raise ActionError(
            f"{path} is not the {manifest.library_file} that the manifest beside it describes: it has "
            f"{path.stat().st_size:,} bytes, not {manifest.library_bytes:,}. Build it again."
        )
    facts = manifest.json()
    tables = {name: facts.pop(name) for name in ("inputs", "outputs", "parameters", "constants")}
    problems = [f"{name} is missing" for name in manifest.files if not (folder / name).is_file()]
    return {**facts, "problems": problems, **tables}
