"""`query --affected-since`."""

import subprocess


def git(workspace, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *arguments], cwd=workspace.root, check=True, capture_output=True)


def affected_since(workspace, commit):
    return set(workspace.run("query", "--affected-since", commit).stdout.split())


def test_affected_since_a_commit(pipeline):
    pipeline.write(".gitignore", "out\n")
    pipeline.write("data/a.txt", "a")
    pipeline.write("data/b.txt", "b")
    pipeline.command("glob", "true", [], srcs=["data/*.txt"])
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(pipeline, *arguments)
    for change, affected in [
        (lambda: pipeline.write("README.md", "words"), set()),
        (lambda: pipeline.write("words.txt", "two"), {"//text:upper", "//text:twice"}),
        (lambda: pipeline.edit("buildfile.toml", '"cp",', '"cp", "-v",'), {"//:other"}),
        (lambda: pipeline.edit("buildfile.toml", "[workspace]", "# Why.\n[workspace]"), set()),
        ((pipeline / "data/b.txt").unlink, {"//:glob"}),
    ]:
        change()
        assert affected_since(pipeline, "HEAD") == affected
        git(pipeline, "add", ".")
        git(pipeline, "commit", "-m", "Change")
    assert len(affected_since(pipeline, "HEAD~5")) == 4
    assert "failed" in pipeline.run("query", "--affected-since=--output=x", code=2).stderr
