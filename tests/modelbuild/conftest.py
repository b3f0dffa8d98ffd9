"""A small pipeline of commands that most of the engine's tests share."""

import pytest

PIPELINE = """
    [workspace]

    [target.text.upper]
    rule = "command"
    run = ["sh", "-c", "grep -v '^#' words.txt | tr a-z A-Z > ${out}/upper.txt"]
    srcs = ["words.txt"]
    outs = ["upper.txt"]

    [target.text.twice]
    rule = "command"
    run = ["sh", "-c", "cat ${:upper}/upper.txt ${:upper}/upper.txt > ${out}/twice.txt"]
    outs = ["twice.txt"]

    [target.other]
    rule = "command"
    run = ["cp", "other.txt", "${out}/copy.txt"]
    srcs = ["other.txt"]
    outs = ["copy.txt"]
"""


@pytest.fixture
def pipeline(workspace):
    """words.txt → //text:upper → //text:twice, and other.txt → //:other."""
    workspace.write("buildfile.toml", PIPELINE)
    workspace.write("words.txt", "one\n")
    workspace.write("other.txt", "other\n")
    return workspace
