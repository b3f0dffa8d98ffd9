"""Getting the system's dynamic linker to load the file that is there now."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def unseen_path(library: Path) -> Iterator[Path]:
    """`dlopen` answers a path that it has seen with the library that was there then, even after a rebuild."""
    if sys.platform == "win32":  # A library cannot be replaced there while it is loaded.
        yield library.absolute()
        return
    with tempfile.TemporaryDirectory() as folder:
        alias = Path(folder, library.name)
        alias.symlink_to(library.absolute())
        yield alias
