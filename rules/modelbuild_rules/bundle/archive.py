"""The step that writes a bundle's archive. Its bytes depend only on the files' names and contents."""

import hashlib
import os
from pathlib import Path

from modelbuild.api import ActionError, Context, UsageError
from modelbuild.runtime.api import is_library
from modelbuild_rules.bundle.formats import write_tar_gz
from modelbuild_rules.bundle.standalone import PROGRAMS, make_standalone
from modelbuild_rules.bundle.steps import ArchiveResults, BundleArguments
from modelbuild_rules.shared.libraries.golden import read_terms

_CHECKSUMS = "SHA256SUMS"
#: 1980. GNU tar warns about every file dated 0.
_DEFAULT_EPOCH = 315_532_800


def pack(context: Context) -> None:
    args = BundleArguments.of(context)
    epoch = _epoch(context.env.get("SOURCE_DATE_EPOCH", ""))
    files: dict[str, Path] = {}
    programs: set[str] = set()
    for label in args.targets:
        place = label.removeprefix("//").replace(":", "/").lstrip("/")
        if place.partition("/")[0] == _CHECKSUMS:
            raise ActionError(f"{label} would take the place of the bundle's own {_CHECKSUMS}. Rename it.")
        folder, golden = context.input(label), f"self-test of {label}"
        if is_library(folder) and context.has_input(golden) and (terms := read_terms(context.input(golden))):
            if not terms.seeded:
                context.warn(f"{label} takes no random inputs, so its self-test ships a sample of check.data")
            contents = _files_in(
                make_standalone(folder, context.input(golden), terms, context.scratch / place)
            )
            programs |= {f"{place}/{name}" for name in PROGRAMS}
        else:
            contents = _files_in(folder)
            programs |= {f"{place}/{name}" for name, path in contents.items() if path.stat().st_mode & 0o100}
        files |= {f"{place}/{name}": path for name, path in contents.items()}

    checksums = context.scratch / _CHECKSUMS
    checksums.write_bytes(b"".join(_checksum_line(name, files[name]) for name in sorted(files)))
    files[_CHECKSUMS] = checksums
    name = args.name
    archive = context.out / f"{name}.tar.gz"
    write_tar_gz(
        archive, {f"{name}/{n}": p for n, p in files.items()}, {f"{name}/{n}" for n in programs}, epoch
    )
    unpacked = sum(path.stat().st_size for path in files.values())
    ArchiveResults(bytes=archive.stat().st_size, unpacked_bytes=unpacked).report(context)


def _epoch(text: str) -> int:
    if text and not (text.isascii() and text.isdecimal() and len(text) < 12):
        raise UsageError(f"SOURCE_DATE_EPOCH must be whole seconds since 1970, but is '{text}'")
    return int(text) if text else _DEFAULT_EPOCH


def _files_in(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


def _checksum_line(name: str, path: Path) -> bytes:
    """As `sha256sum` writes it: a leading backslash marks a name with escapes."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    escaped = name.replace("\\", "\\\\").replace("\n", "\\n")
    return os.fsencode(("\\" if escaped != name else "") + f"{digest}  {escaped}\n")
