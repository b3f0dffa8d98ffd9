"""`reproduce`."""

import json


def test_reproduce_names_the_first_target_that_differs(pipeline):
    assert "3 targets are identical" in pipeline.run("reproduce", "//...").stdout
    pipeline.command("dice", "head -c 16 /dev/urandom > ${out}/result")
    pipeline.command("after", "cp ${:dice}/result ${out}")
    verdict = json.loads(pipeline.run("reproduce", "--json", "//...", code=1).stdout)
    assert verdict["first_difference"] == "//:dice" and set(verdict["differences"]) == {"//:dice", "//:after"}
