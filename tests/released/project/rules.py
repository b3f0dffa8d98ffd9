"""A user's own rules: one with `run`, and one whose steps pass dicts."""

import json
from collections import Counter
from typing import Annotated

from modelbuild.api import (
    ActionError,
    Attributes,
    BadAttribute,
    Context,
    Dep,
    Inherited,
    Needs,
    Output,
    Probe,
    Provenance,
    PythonName,
    PythonRule,
    Rule,
    Section,
    SourceList,
    SourcePath,
    Step,
    UserCode,
    suggest,
)


class Pack(PythonRule):
    """Joins the counts of other targets with some notes."""

    rule = "pack"

    files: list[Annotated[Dep, Needs("counts")]]
    notes: SourcePath
    extras: SourceList
    transform: PythonName

    def run(self, context: Context) -> None:
        packed = {
            "counts": json.loads((context.input("files.0") / "counts.json").read_text()),
            "notes": context.load(self.transform.text)(context.input("notes").read_text()),
            "extras": sorted(path.name for path in context.input("extras").iterdir()),
        }
        context.metric("bytes", (context.out / "packed.json").write_text(json.dumps(packed)))
        context.measurement("latency_ms", 1.5)
        context.warn("nothing was compressed")


class Language(Section):
    section = "language"

    skip: list[str]


class Limits(Attributes):
    least: int = 1


class Count(Rule):
    """Counts the words of each file in a step of its own."""

    rule = "count"
    provides = "counts"

    texts: Annotated[Dep, Needs()]
    language: str
    limits: Limits = Limits()

    def steps(self, planning):
        languages = planning.sections(Language)
        if self.language not in languages:
            raise BadAttribute("language", suggest(self.language, languages))
        return [
            Step(
                "survey",
                "rules.py:survey",
                args={"skip": languages[self.language].skip, "limits": {"least": self.limits.least}},
                inputs={"texts": self.texts, "history": Provenance(self.texts.label)},
                tools=["numpy"],
                programs=["sh"],
                machine={"system": Probe("platform:system")},
                env={"COUNT_MODE": "words"},
                user_code=UserCode(planning.folder),
                expands=["rules.py:count", "rules.py:collect"],
                publish=False,
            )
        ]


def survey(context):
    history = json.loads(context.input("history").read_text())
    context.metric("made_by", [target["rule"] for target in history.values()])
    context.metric("setting", [context.machine["system"], context.env["COUNT_MODE"]])
    names, code = sorted(path.name for path in context.input("texts").iterdir()), UserCode("")
    counts = [
        Step(
            f"count-{index}",
            "rules.py:count",
            {**context.args, "file": name},
            {"texts": Inherited("texts")},
            user_code=code,
            publish=False,
        )
        for index, name in enumerate(names)
    ]
    parts = {step.name: Output(step.name) for step in counts}
    context.expand(
        [*counts, Step("collect", "rules.py:collect", {"parts": list(parts)}, parts, user_code=code)]
    )


def count(context):
    words = Counter((context.input("texts") / context.args["file"]).read_text().split())
    least, skip = context.args["limits"]["least"], context.args.get("skip", [])
    kept = {word: times for word, times in words.items() if times >= least and word not in skip}
    (context.out / "part.json").write_text(json.dumps(kept))
    context.count("files_read", 1)


def collect(context):
    total = Counter()
    for name in context.args["parts"]:
        total.update(json.loads((context.input(name) / "part.json").read_text()))
    if not total:
        raise ActionError("no word is frequent enough")
    context.records("counts").add("total", total)
    (context.out / "counts.json").write_text(json.dumps(total))
