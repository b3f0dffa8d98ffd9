"""Use each public member of a session."""

import json

from modelbuild.api import Dep, Step, UserCode


def add_arguments(parser):
    parser.add_argument("label")


def run(args, session):
    target = session.describe(args.label)
    report = session.build([args.label])[target.label]
    step = Step(
        "list", "plugin/mine.py:list_files", inputs={"files": Dep(target.label)}, user_code=UserCode("")
    )
    seen = {
        "described": [target.rule, target.attributes["language"], target.deps, target.folder],
        "built": [report.status, report.dir, list(report.files), report.metrics["made_by"]],
        "performed": session.perform(step)["names"],
        "records": session.records("counts").read("total"),
        "elsewhere": session.at(session.root / "photos").root.name,
    }
    print(json.dumps(seen))
    return 0


def list_files(context):
    context.metric("names", [path.name for path in context.input("files").iterdir()])
