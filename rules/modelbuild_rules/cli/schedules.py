"""List, export, import or remove tuned schedules."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from modelbuild.api import ActionError, Session, UsageError, suggest

if TYPE_CHECKING:
    from modelbuild_rules.shared.schedules.entries import Entry
    from modelbuild_rules.shared.schedules.schedules_file import Schedules
    from modelbuild_rules.tvm_tune.store import Store

#: How much of a kernel's digest `list` shows, and `remove` needs.
_SHORT = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    listing = actions.add_parser("list", help="show the kernels in the schedule store")
    listing.add_argument("--json", action="store_true", help="print one JSON document")
    export = actions.add_parser("export", help="write a file to commit and to name in `schedules`")
    export.add_argument(
        "labels", nargs="*", metavar="LABEL", help="tvm_tune targets; default: the whole store"
    )
    export.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    importing = actions.add_parser("import", help="merge exported files into the store")
    importing.add_argument("files", nargs="+", type=Path, metavar="FILE")
    remove = actions.add_parser("remove", help="forget kernels, so that they are tuned anew")
    remove.add_argument("kernels", nargs="*", metavar="KERNEL", help="an id or a name from `list`")
    remove.add_argument("--all", action="store_true", help="every kernel, or every kernel of --device")
    for action in (listing, export, remove):
        action.add_argument("--device", metavar="NAME", help="only this device's schedules")


def run(args: argparse.Namespace, session: Session) -> int:
    {"list": _list, "export": _export, "import": _import, "remove": _remove}[args.action](args, session)
    return 0


def _list(args: argparse.Namespace, session: Session) -> None:
    schedules = _of_device(_store(session).everything(), args.device)
    if args.json:
        from modelbuild_rules.shared.schedules.schedules_file import to_text

        print(json.dumps(json.loads(to_text(schedules)), indent=2))
        return
    if not schedules:
        print("The schedule store is empty. Build a tvm_tune target, or import a file.")
    for hardware, entries in schedules.items():
        print(f"{hardware}\n  {'id':{_SHORT}}  trials     rule µs     best µs  kernel")
        for entry in sorted(entries, key=lambda entry: -entry.rule_seconds):
            best = f"{entry.best_seconds * 1e6:,.1f}" if entry.record else "the rule"
            figures = f"{entry.spent.trials:6}  {entry.rule_seconds * 1e6:10,.1f}  {best:>10}"
            print(f"  {entry.kernel[:_SHORT]}  {figures}  {entry.name}")


def _export(args: argparse.Namespace, session: Session) -> None:
    from modelbuild_rules.shared.schedules.schedules_file import to_text

    schedules = _of_targets(args.labels, session) if args.labels else _store(session).everything()
    schedules = _of_device(schedules, args.device)
    if not schedules:
        raise ActionError("there are no schedules to export. Build a tvm_tune target first.")
    if args.output is None:
        sys.stdout.write(to_text(schedules))
        return
    try:
        args.output.write_text(to_text(schedules), encoding="ascii")
    except OSError as error:
        raise UsageError(f"cannot write {args.output}: {error.strerror}") from None
    print(f"exported {_tally(schedules)} to {args.output}")


def _import(args: argparse.Namespace, session: Session) -> None:
    from modelbuild_rules.shared.schedules.schedules_file import combined, read

    try:
        schedules = combined([read(path, str(path)) for path in args.files])
    except ActionError as error:
        raise UsageError(str(error)) from None
    store = _store(session)
    for hardware, entries in schedules.items():
        for entry in entries:
            store.add(hardware, entry)
    print(f"imported {_tally(schedules)}")


def _remove(args: argparse.Namespace, session: Session) -> None:
    if bool(args.kernels) == args.all:
        raise UsageError(
            "name the kernels to remove, as `modelbuild schedules list` shows them, or give --all"
        )
    store = _store(session)
    schedules = _of_device(store.everything(), args.device)
    known = [entry for entries in schedules.values() for entry in entries]
    for name in args.kernels:
        if not any(_is_named(entry, name) for entry in known):
            names = {text for entry in known for text in (entry.name, entry.kernel[:_SHORT])}
            raise UsageError(f"the store has no kernel '{name}'. {suggest(name, names) if names else ''}")
    doomed = {
        hardware: [e for e in entries if args.all or any(_is_named(e, name) for name in args.kernels)]
        for hardware, entries in schedules.items()
    }
    for hardware, entries in doomed.items():
        store.remove(hardware, entries)
    print(f"removed {_tally(doomed)}")


def _store(session: Session) -> "Store":
    from modelbuild_rules.tvm_tune.store import NAMESPACE, Store

    return Store(session.records(NAMESPACE))


def _of_targets(labels: list[str], session: Session) -> "Schedules":
    from modelbuild_rules.shared.schedules.schedules_file import combined, read

    for label in labels:
        if not label.startswith(("//", ":")):
            raise UsageError(f"'{label}' is not a label. To name the file to write, use --output {label}")
        if not label.endswith("...") and (rule := session.describe(label).rule) != "tvm_tune":
            raise UsageError(f"{label} is a {rule} target, and only tvm_tune targets have schedules")
    return combined(
        read(session.root / report.dir, label)
        for label, report in session.build(labels).items()
        if report.dir and session.describe(label).rule == "tvm_tune"
    )


def _of_device(schedules: "Schedules", device: str | None) -> "Schedules":
    names = {hardware.name for hardware in schedules}
    if device is not None and device not in names:
        raise UsageError(f"there are no schedules for '{device}'. {suggest(device, names) if names else ''}")
    return {hardware: found for hardware, found in schedules.items() if device in (None, hardware.name)}


def _is_named(entry: "Entry", name: str) -> bool:
    return name == entry.name or (len(name) >= _SHORT and entry.kernel.startswith(name))


def _tally(schedules: "Schedules") -> str:
    entries = [entry for found in schedules.values() for entry in found]
    faster = sum(entry.record is not None for entry in entries)
    return f"{len(entries)} kernel{'s' * (len(entries) != 1)} ({faster} faster than the rule)"
