"""Record tool versions and hub commits in modelbuild.lock, for `build --locked`."""

import argparse

from modelbuild.cli.session import Session
from modelbuild.core.errors import MachineError
from modelbuild.release import lockfile
from modelbuild.release.lockfile import Lock
from modelbuild.release.provenance import discovered


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("labels", nargs="*", metavar="LABEL", help="add only what these need (default: all)")
    parser.add_argument("--update", action="store_true", help="ask the hub where each branch stands now")


def run(args: argparse.Namespace, session: Session) -> int:
    graph, build = session.dry_run(args.labels or ["//..."])
    old = Lock.read(session.workspace.root) or Lock({}, {})
    pins = dict(old.pins) if args.labels else {}
    steps = {s["pin"]: s for plan in graph["targets"].values() for s in plan["steps"] if "pin" in s}
    for name, step in steps.items():
        if name in old.pins and not args.update:
            pins[name] = old.pins[name]
        elif value := session.resolve_pin(step, fresh=args.update):
            pins[name] = value

    # What the user's Python imports is known only once it has run, so earlier entries stay while installed.
    named = lockfile.tools_named(graph)
    imported = {name for target in build.targets.values() for name in discovered(target, "package")}
    versions = {
        name: lockfile.version_of(name, session.observer.installed)
        for name in {*named, *imported, *old.tools}
    }
    if missing := sorted(name for name in named if versions[name] is None):
        raise MachineError(f"cannot lock what is not installed. Run: pip install {' '.join(missing)}")
    new = Lock({name: version for name, version in versions.items() if version}, pins)
    new.write(session.workspace.root)

    for before, after in zip(old, new, strict=True):
        for name in sorted(before.keys() & after.keys()):
            if before[name] != after[name]:
                print(f"{name}: {before[name]} → {after[name]}")
    print(f"{lockfile.NAME} holds {len(new.tools)} tools and {len(new.pins)} revisions")
    return 0
