"""The schedule store: entries and trials in the cache's grow-only records, shared by all models."""

import hashlib
import json
import uuid
from collections.abc import Iterator
from typing import Any

from modelbuild.api import Records
from modelbuild_rules.shared.schedules.entries import Decisions, Document, Entry, Hardware, merged
from modelbuild_rules.shared.schedules.schedules_file import Schedules, combined

#: Its number is the version of the documents in it.
NAMESPACE = "schedules-1"
#: Gains a document whenever schedules are removed, so that steps can watch for that.
REMOVALS = "removals"


class Trial(Document):
    """One measured schedule, kept so that no search measures it again."""

    number: int
    decisions: Decisions
    #: Its time over the rule's; None if it failed or was wrong.
    ratio: float | None
    #: The ratio of the kernel's record after this trial.
    best: float


class Store:
    """Each kernel has two keys: one for its progress, and one that changes only with a new record."""

    def __init__(self, records: Records) -> None:
        self._records = records

    def add(self, hardware: Hardware, entry: Entry, trial: Trial | None = None) -> None:
        # The record goes first: a run that is cut short between the two loses a count, not a result.
        if entry.record and entry.record not in self._known_records(hardware, entry.identity):
            self._records.add(record_key(hardware, entry.identity), _document(hardware, entry, None))
        self._records.add(_progress_key(hardware, entry.identity), _document(hardware, entry, trial))

    def entry(self, hardware: Hardware, identity: tuple[str, str]) -> Entry | None:
        keys = (_progress_key(hardware, identity), record_key(hardware, identity))
        found = merged(Entry(**document["entry"]) for key in keys for document in self._records.read(key))
        return found[0] if found else None

    def trials(self, hardware: Hardware, identity: tuple[str, str]) -> list[Trial]:
        documents = self._records.read(_progress_key(hardware, identity))
        return sorted((Trial(**d["trial"]) for d in documents if d["trial"]), key=lambda trial: trial.number)

    def everything(self) -> Schedules:
        return combined({Hardware(**d["device"]): [Entry(**d["entry"])]} for d in self._documents())

    def remove(self, hardware: Hardware, entries: list[Entry]) -> None:
        for entry in entries:
            self._records.remove(record_key(hardware, entry.identity))
            self._records.remove(_progress_key(hardware, entry.identity))
        self._records.add(REMOVALS, uuid.uuid4().hex)

    def _known_records(self, hardware: Hardware, identity: tuple[str, str]) -> list[Any]:
        return [Entry(**d["entry"]).record for d in self._records.read(record_key(hardware, identity))]

    def _documents(self) -> Iterator[dict[str, Any]]:
        for key in self._records.keys():  # noqa: SIM118
            if key != REMOVALS:
                yield from self._records.read(key)


def record_key(hardware: Hardware, identity: tuple[str, str]) -> str:
    return f"record/{_digest([hardware.model_dump(mode='json'), *identity])}"


def _progress_key(hardware: Hardware, identity: tuple[str, str]) -> str:
    return f"progress/{_digest([hardware.model_dump(mode='json'), *identity])}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _document(hardware: Hardware, entry: Entry, trial: Trial | None) -> dict[str, Any]:
    parts = {"device": hardware, "entry": entry, "trial": trial}
    return {name: part and part.model_dump(mode="json") for name, part in parts.items()}
