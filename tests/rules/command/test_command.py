"""The `command` rule."""

import os

from harness import Workspace


def test_it_sees_only_its_srcs_and_keeps_only_its_outs(workspace):
    for name in ("pkg/a.txt", "pkg/data/b.bin", "pkg/data/deep/c.bin", "pkg/secret.md", "top.txt"):
        workspace.write(name, name)
    workspace.write("buildfile.toml", "[workspace]")
    script = "find .. -type f | sort > ${out}/sub/seen; mkdir ${out}/tree; cp a.txt ${out}/tree; "
    script += "ln -s ../junk ${out}/tree/link; echo x > ${out}/junk; echo spoilt > a.txt"
    workspace.command(
        "look", script, ["sub/seen", "tree"], "pkg/buildfile.toml", srcs=["*.txt", "data", "../top.txt"]
    )
    workspace.build(":look", cwd="pkg")
    assert workspace.outputs() == {
        "pkg/look/sub/seen": b"../pkg/a.txt\n../pkg/data/b.bin\n../pkg/data/deep/c.bin\n../top.txt\n",
        "pkg/look/tree/a.txt": b"pkg/a.txt",
        "pkg/look/tree/link": b"x\n",
    }
    assert (workspace / "pkg/a.txt").read_text() == "pkg/a.txt"

    for change in (lambda: workspace.write("pkg/new.txt", ""), (workspace / "pkg/data/b.bin").unlink):
        change()
        assert workspace.build("//pkg:look").built == {"//pkg:look"}


def test_only_declared_variables_reach_it_and_they_join_the_key(workspace):
    workspace.command("show", "echo $${SHOWN}-$HIDDEN > ${out}/result", env=["SHOWN"])
    workspace.build("//:show", env={"SHOWN": "open-sesame", "HIDDEN": "1"})
    assert workspace.outputs() == {"show/result": b"open-sesame-\n"}
    assert not workspace.build("//:show", env={"SHOWN": "open-sesame", "HIDDEN": "2"}).built
    assert workspace.build("//:show", env={"SHOWN": "other"}).built
    assert b"open-sesame" not in (workspace / ".modelbuild/history").read_bytes()


def test_the_program_itself_joins_the_key(workspace, tmp_path):
    workspace.write(
        "buildfile.toml", '[target.t]\nrule = "command"\nrun = ["greet", "${out}/r"]\nouts = ["r"]'
    )
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    assert "'greet' is not installed" in workspace.build("//:t", env=env, code=3).stderr
    assert "greet" in workspace.run("doctor", env=env, code=3).stdout
    for word in ("hello", "hullo"):
        workspace.write("../bin/greet", f"#!/bin/sh\necho {word} > $1\n").chmod(0o755)
        workspace.build("//:t", env=env)
        assert workspace.outputs() == {"t/r": f"{word}\n".encode()}
    assert "has all" in workspace.run("doctor", env=env).stdout


def test_modes_travel_and_arguments_stay_text(workspace):
    workspace.command(
        "tool", 'printf \'#!/bin/sh\\nprintf %%s "$1" > "$2"\' > ${out}/run; chmod +x ${out}/run', ["run"]
    )
    workspace.command("use", "", run=["${:tool}/run", "$(id); `id` $${out} 'x'", "${out}/result"])
    workspace.build("//...")
    assert workspace.outputs()["use/result"] == b"$(id); `id` ${out} 'x'"
    assert os.access(workspace / "out/tool/run", os.X_OK)


def test_a_missing_output_is_named(workspace):
    workspace.command("nothing", "touch ${out}/other")
    workspace.command("astray", "touch result")
    targets = workspace.build("-k", "//...", code=1).targets
    assert "did not write 'result'" in targets["//:nothing"]["error"]
    assert "${out}/result" in targets["//:astray"]["error"]


def test_files_as_people_save_them(tmp_path):
    workspace = Workspace(tmp_path / "mes modèles", tmp_path / "a cache's place")
    text = '[workspace]\n[target."données"."模型 1"]\nrule = "command"\n'
    text += 'srcs = ["été 2.txt", "linked"]\nouts = ["né.txt"]\n'
    text += """run = ["sh", "-c", "cat 'été 2.txt' linked/x > ${out}/né.txt"]\n"""
    workspace.write("buildfile.toml", b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    workspace.write("../real.txt", "a")
    workspace.write("../folder/x", "b")
    (workspace / "été 2.txt").symlink_to("../real.txt")
    (workspace / "linked").symlink_to("../folder")
    workspace.build("//données:模型 1", env={"LC_ALL": "C"})
    assert workspace.outputs() == {"données/模型 1/né.txt": b"ab"}
    workspace.write("../real.txt", "c")
    workspace.build("//donne\N{COMBINING ACUTE ACCENT}es/...")
    assert workspace.outputs() == {"données/模型 1/né.txt": b"cb"}
