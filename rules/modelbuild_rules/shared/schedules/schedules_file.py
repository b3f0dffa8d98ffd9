"""The text form of tuned schedules: the output of `tvm_tune`, and the file that a team commits."""

import json
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

from pydantic import ValidationError

from modelbuild.api import ActionError
from modelbuild.runtime.api import Device
from modelbuild_compiler.schedule.records import TuningResult, TuningResults
from modelbuild_rules.shared.schedules.entries import Document, Entry, Hardware, merged

SCHEDULES_FILE = "schedules.json"
#: Some hundred thousand kernels.
MAX_BYTES = 100_000_000

_FORMAT, _VERSION = "modelbuild.schedules", 1

Schedules = dict[Hardware, list[Entry]]


class _Section(Document):
    device: Hardware
    kernels: list[Entry]


class _File(Document):
    format: str
    version: int
    devices: list[_Section]


def hardware_of(device: Device) -> Hardware:
    return Hardware.of(device, metadata.version("apache-tvm"))


def combined(parts: Iterable[Mapping[Hardware, list[Entry]]]) -> Schedules:
    entries: Schedules = {}
    for part in parts:
        for hardware, found in part.items():
            entries.setdefault(hardware, []).extend(found)
    return {hardware: merged(entries[hardware]) for hardware in sorted(entries, key=repr)}


def to_text(schedules: Schedules) -> str:
    """Sorted JSON with one line for each kernel, so that a diff shows just the kernels that changed."""
    sections = []
    for hardware, entries in combined([schedules]).items():
        kernels = ",\n".join(f"    {_line(entry)}" for entry in entries)
        sections.append(f'  {{"device": {_line(hardware)}, "kernels": [\n{kernels}\n  ]}}')
    body = ",\n".join(sections)
    return f'{{"format": "{_FORMAT}", "version": {_VERSION}, "devices": [\n{body}\n]}}\n'


def _line(document: Document) -> str:
    fields = document.model_dump(mode="json")
    if fields.get("record"):
        fields["record"]["decisions"] = dict(sorted(fields["record"]["decisions"].items()))
    return json.dumps(fields)


def read(path: Path, name: str) -> Schedules:
    """Reads a file, or the one in a `tvm_tune` target's folder. Errors call it `name`."""
    try:
        with (path / SCHEDULES_FILE if path.is_dir() else path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ActionError(f"cannot read {name}: {error.strerror}") from None
    foreign = f"{name} is not a file from `modelbuild schedules export`"
    if len(data) > MAX_BYTES:
        raise ActionError(f"{foreign}: it is over {MAX_BYTES:,} bytes")
    if b"\n<<<<<<< " in data:
        raise ActionError(
            f"{name} holds a merge conflict. To keep the best of both sides, "
            "`modelbuild schedules import` each, and export again."
        )
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ActionError(f"{foreign}, or is damaged: {error}") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ActionError(foreign)
    if (version := document.get("version")) != _VERSION:
        raise ActionError(
            f"{name} has version {version!r} of the schedules format, and this modelbuild reads version "
            f"{_VERSION}. Use the modelbuild that exported it."
        )
    try:
        sections = _File.model_validate(document).devices
    except ValidationError as invalid:
        fault = invalid.errors()[0]
        raise ActionError(
            f"{name} is damaged at {'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        ) from None
    return combined({section.device: section.kernels} for section in sections)


def records_for(path: Path, device: Device) -> tuple[TuningResults, list[str]]:
    """The records that the compiler may apply for this device, by kernel, and warnings."""
    schedules, wanted = read(path, "`schedules`" if path.is_dir() else path.name), hardware_of(device)
    if wanted not in schedules:
        others = "; ".join(map(str, schedules)) or "no device"
        count = sum(entry.record is not None for entries in schedules.values() for entry in entries)
        return {}, [
            f"`schedules` is not used: it was tuned for {others}, and this library is for {wanted}. "
            f"It holds {count} record{'s' * (count != 1)}."
        ]
    return compiler_records(schedules[wanted]), []


def compiler_records(entries: Iterable[Entry]) -> TuningResults:
    """The entries of the kernels that have a record, in the form that `compile_model` takes."""
    results: dict[str, list[TuningResult]] = {}
    for entry in entries:
        found = (entry.record.code, entry.record.decisions) if entry.record else (None, None)
        results.setdefault(entry.kernel, []).append(TuningResult(entry.name, entry.rule, *found))
    return {kernel: each for kernel, each in results.items() if any(result.code for result in each)}
