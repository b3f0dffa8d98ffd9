"""`report`."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_says_what_ran_and_keeps_text_as_text(pipeline):
    pipeline.build("//...")
    pipeline.write("words.txt", "two\n")
    pipeline.command("bad", "exit 1 # <script>alert(1)</script> | *x*")
    pipeline.build("-k", "//...", code=1)
    pipeline.run("report")
    page = Page((pipeline / "out/report.html").read_text())
    assert "svg" in page.tags and "script" not in page.tags
    assert all(link.startswith(("#", "data:")) for link in page.links)
    for words in ("words.txt changed", "critical path", "<script>alert(1)</script>"):
        assert words in page.text
    markdown = pipeline.run("report", "--format", "markdown").stdout
    assert "words.txt changed" in markdown.replace("\\", "") and "<script>" not in markdown.split("```")[0]


def test_rules_say_how_their_metrics_are_shown(workspace):
    workspace.write(
        "rules.py",
        """
        from modelbuild.api import MetricColumn, MetricCurves, Rule

        class Score(Rule):
            rule = "score"
            metric_views = (
                MetricColumn("bleu", "<b>BLEU"),
                MetricColumn("absent", "never filled"),
                MetricCurves("laps", "Laps of", "rounds"),
            )

            def run(self, context):
                reported = {"bleu": 31.5, "accuracy": 0.75, "other": 1, "laps": {"a": [[0, 2], [7, 1]]}}
                for name, value in reported.items():
                    context.metric(name, value)
    """,
    )
    workspace.write("buildfile.toml", '[workspace]\nrules = ["rules.py"]\n[target.t]\nrule = "score"\n')
    workspace.build("//:t")
    text = Page(workspace.run("report", "-o", "-").stdout).text
    for words in ("sizeaccuracy<b>BLEU//:t", "0.7531.5", "Laps of //:t", "7 rounds"):
        assert words in text
