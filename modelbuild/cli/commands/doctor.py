"""Say what this machine lacks for some targets, and how to get it."""

import argparse
import json
import os
import shutil
from collections.abc import Iterator

from modelbuild.cache.local import hazard
from modelbuild.cli.session import Session
from modelbuild.core.errors import MachineError
from modelbuild.core.plans import StepPlan
from modelbuild.core.sizes import show_size
from modelbuild.core.steps import Finding
from modelbuild.inputs.observer import Observer, function_named

_LOW_SPACE = 10**9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("labels", nargs="*", default=["//..."], metavar="LABEL", help="default: all")
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def run(args: argparse.Namespace, session: Session) -> int:
    plans = session.graph(args.labels)["targets"]
    needed_by: dict[Finding, dict[str, None]] = {finding: {} for finding in _surroundings(session)}
    for label, plan in plans.items():
        for step in plan["steps"]:
            for finding in _lacking(step, session.observer):
                needed_by.setdefault(finding, {})[label] = None

    if args.json:
        print(
            json.dumps(
                {"findings": [{**vars(f), "targets": list(labels)} for f, labels in needed_by.items()]}
            )
        )
    else:
        for finding, labels in sorted(needed_by.items(), key=lambda item: not item[0].fatal):
            print(f"{'missing' if finding.fatal else 'note'}: {finding.problem}")
            if labels:
                print(f"  for: {', '.join(list(labels)[:5])}{', …' if len(labels) > 5 else ''}")
            print(f"  fix: {finding.fix}")
        if not needed_by:
            print(f"this machine has all that these {len(plans)} targets need")
    return MachineError.exit_code if any(finding.fatal for finding in needed_by) else 0


def _lacking(step: StepPlan, observer: Observer) -> Iterator[Finding]:
    missing = [tool for tool in step.get("tools", ()) if not observer.observe(f"package:{tool}")]
    for tool in missing:
        yield Finding(f"the package {tool} is not installed", f"pip install {tool}")
    for program in step.get("programs", ()):
        if not observer.observe(f"program:{program}"):
            yield Finding(f"the program {program} is not installed", "install it, or put it on PATH")
    if "doctor" in step and not missing:
        yield from function_named(step["doctor"])(step.get("args", {}))


def _surroundings(session: Session) -> Iterator[Finding]:
    folder = session.cache_folder
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        yield Finding(
            f"the cache {session.cache_folder} cannot be written", "choose another with --cache-dir"
        )
    elif (free := shutil.disk_usage(folder).free) < _LOW_SPACE:
        yield Finding(
            f"the cache's disk has {show_size(free)} free", "modelbuild cache gc --max-age 7d", fatal=False
        )
    if unsafe := hazard(session.cache_folder, folder):
        yield Finding(*unsafe, fatal=False)

    if session.remote and session.remote.config:
        from modelbuild.cache.remote import Remote

        failures: list[str] = []
        remote = Remote({**session.remote.config, "writable": False}, failures.append)
        remote.entry("0" * 64, lambda result: True)
        remote.record_names("0" * 64)
        for failure in failures:
            problem, _, advice = failure.rpartition("; ")
            fix = advice if remote.readable else "check its address and your credentials"
            yield Finding(problem, fix, fatal=False)

    if address := session.options().cluster:
        from modelbuild.execution.executors.cluster import connect

        try:
            connect(address).close()
        except MachineError as error:
            yield Finding(str(error), "start the cluster, or build without --executor")
