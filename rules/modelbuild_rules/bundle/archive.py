"""The step that writes a bundle's archive. Its bytes depend only on the files' names and contents."""

import os
from pathlib import Path

from modelbuild.api import ActionError, Context, UsageError
from modelbuild.runtime.api import Manifest, is_library, read_manifest
from modelbuild_rules.bundle import wheel
from modelbuild_rules.bundle.formats import write_tar_gz, write_zip
from modelbuild_rules.bundle.library_folder import lay_out
from modelbuild_rules.bundle.steps import ArchiveResults, BundleArguments, package_name
from modelbuild_rules.shared.libraries.golden import read_terms
from modelbuild_rules.shared.sha256 import sha256_of

_CHECKSUMS = "SHA256SUMS"
#: 1980. GNU tar warns about every file dated 0.
_DEFAULT_EPOCH = 315_532_800


def pack(context: Context) -> None:
    args = BundleArguments.of(context)
    epoch = _epoch(context.env.get("SOURCE_DATE_EPOCH", ""))
    files: dict[str, Path] = {}
    programs: set[str] = set()
    libraries: dict[str, Manifest] = {}
    for label in args.targets:
        place = label.removeprefix("//").replace(":", "/").lstrip("/")
        if place.partition("/")[0] == _CHECKSUMS:
            raise ActionError(f"{label} would take the place of the bundle's own {_CHECKSUMS}. Rename it.")
        if is_library(context.input(label)):
            libraries[place] = read_manifest(context.input(label))
        contents, executable = _contents(context, args, label, context.scratch / "targets" / place)
        files |= {f"{place}/{name}": path for name, path in contents.items()}
        programs |= {f"{place}/{name}" for name in executable}

    if args.version:
        name, files = wheel.lay_out(args.name, args.version, files, libraries, context.scratch / "wheel")
        top, write = package_name(args.name), write_zip
    else:
        checksums = context.scratch / _CHECKSUMS
        checksums.write_bytes(b"".join(_checksum_line(name, files[name]) for name in sorted(files)))
        name, top, write = f"{args.name}.tar.gz", args.name, write_tar_gz
        files = {f"{top}/{place}": path for place, path in {**files, _CHECKSUMS: checksums}.items()}
    archive = context.out / name
    write(archive, files, {f"{top}/{place}" for place in programs}, epoch)
    unpacked = sum(path.stat().st_size for path in files.values())
    ArchiveResults(bytes=archive.stat().st_size, unpacked_bytes=unpacked).report(context)


def _contents(
    context: Context, args: BundleArguments, label: str, scratch: Path
) -> tuple[dict[str, Path], list[str]]:
    """A target's files by name, and the names of those that are programs."""
    folder, golden = context.input(label), f"self-test of {label}"
    is_checked_library = is_library(folder) and context.has_input(golden)
    if args.format != "wheel" and is_checked_library and (terms := read_terms(context.input(golden))):
        if not terms.seeded:
            context.warn(f"{label} takes no random inputs, so its self-test ships a sample of check.data")
        programs = lay_out(folder, context.input(golden), terms, scratch, standalone=args.standalone)
        return _files_in(scratch), programs
    contents = _files_in(folder)
    return contents, [name for name, path in contents.items() if path.stat().st_mode & 0o100]


def _epoch(text: str) -> int:
    if text and not (text.isascii() and text.isdecimal() and len(text) < 12):
        raise UsageError(f"SOURCE_DATE_EPOCH must be whole seconds since 1970, but is '{text}'")
    return int(text) if text else _DEFAULT_EPOCH


def _files_in(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


def _checksum_line(name: str, path: Path) -> bytes:
    """As `sha256sum` writes it: a leading backslash marks a name with escapes."""
    escaped = name.replace("\\", "\\\\").replace("\n", "\\n")
    return os.fsencode(("\\" if escaped != name else "") + f"{sha256_of(path)}  {escaped}\n")
