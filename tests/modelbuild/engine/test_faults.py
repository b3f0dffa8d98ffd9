"""After each fault, the next build gives the bytes of a clean one."""

import contextlib
import os
import pickle
import random
import resource
import shutil
import signal
import sqlite3
import sys

import psutil
import pytest

from harness import finish, wait_until
from modelbuild.cache import hashing
from modelbuild.cache.records import Records
from modelbuild.core import digests
from modelbuild.inputs.files import signature
from modelbuild.system.journal import Journal

#: Counts what a build and its workers do to files, and at the chosen count kills the build.
KILLER = """
    import os, signal, sys
    build = int(os.environ.setdefault("BUILD_PID", str(os.getpid())))
    counter = os.open(os.environ["COUNTER"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    at, inside = int(os.environ["KILL_AT"]), os.path.dirname(os.environ["COUNTER"])

    def hook(event, args):
        if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.chmod") and inside in str(args[0]):
            os.write(counter, b".")
            if 0 < at <= os.lseek(counter, 0, os.SEEK_CUR):
                os.kill(build, signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
"""


def expected(word, other="other"):
    upper = f"{word.upper()}\n".encode()
    return {
        "text/upper/upper.txt": upper,
        "text/twice/twice.txt": upper * 2,
        "other/copy.txt": f"{other}\n".encode(),
    }


def blobs(workspace):
    return [path for path in (workspace.cache / "v1/blobs").rglob("*") if path.is_file()]


def gated(workspace, tmp_path, script="cp in.txt ${out}/result", **attributes):
    """Adds //:gated, which counts its runs, and then waits until the file `go` exists."""
    workspace.write("in.txt", "old")
    wait = f"echo $$ >> {tmp_path}/runs; until [ -e {tmp_path}/go ]; do sleep 0.01; done"
    workspace.command("gated", f"{wait}; {script}", srcs=["in.txt"], **attributes)
    return lambda: (tmp_path / "runs").read_text().split() if (tmp_path / "runs").exists() else []


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_sigkill_at_a_hundred_seeded_points(pipeline, tmp_path):
    counter = tmp_path / "counter"
    pipeline.write(tmp_path / "killer/sitecustomize.py", KILLER)

    def build_until(point, word, cold):
        pipeline.write("words.txt", f"{word}\n")
        pipeline.write("other.txt", f"{word}\n")
        for folder in (pipeline.cache, pipeline / "out", pipeline / ".modelbuild") if cold else ():
            shutil.rmtree(folder, ignore_errors=True)
        counter.write_bytes(b"")
        path = os.pathsep.join([str(tmp_path / "killer"), *sys.path])
        return pipeline.build(
            "//...", env={"PYTHONPATH": path, "COUNTER": str(counter), "KILL_AT": str(point)}, code=None
        )

    for cold, wanted in ((True, 15), (False, 85)):
        assert build_until(0, f"{cold}", cold).code == 0
        points, kills = list(range(1, counter.stat().st_size)), 0
        random.Random(6).shuffle(points)
        while kills < wanted:
            word = f"{cold} {(point := points.pop())}"
            code = build_until(point, word, cold).code
            # The count varies a little with timing, so a build may end before one of the last points.
            assert code == -signal.SIGKILL or (code == 0 and counter.stat().st_size < point), point
            kills += code != 0
            pipeline.build("//...")
            assert pipeline.outputs() == expected(word, word), point
    pipeline.run("cache", "verify")


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_keeps_its_work_and_leaves_no_process(pipeline, tmp_path, sign):
    runs = gated(pipeline, tmp_path, "cat ${//text:twice}/twice.txt > ${out}/result")
    build = pipeline.start("build", "//:gated")
    wait_until(runs, "the action")
    family = psutil.Process(build.pid).children(recursive=True)
    build.send_signal(sign)
    # The gate stays shut, so the build can end only by giving the action up.
    finish(build, 130 if sign == signal.SIGINT else -sign)
    wait_until(lambda: all(map(is_gone, family)), "the workers to end")
    (tmp_path / "go").touch()
    assert pipeline.build("//:gated").built == {"//:gated"}
    assert pipeline.outputs() == {"gated/result": b"ONE\nONE\n"}
    assert not os.listdir(pipeline.cache / "v1/scratch")


@pytest.mark.parametrize("room", [0, 2_000, 50_000, 300_000])
def test_a_full_disk(pipeline, room):
    pipeline.write("words.txt", "a" * 200_000 + "\n")
    outcome = pipeline.build(
        "//...", code=None, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    )
    assert outcome.code in (1, 3) and "Traceback" not in outcome.stderr
    assert pipeline.outputs().items() <= expected("a" * 200_000).items()
    pipeline.build("//...")
    assert pipeline.outputs() == expected("a" * 200_000)


def test_a_worker_killed_for_memory(pipeline, tmp_path):
    runs = gated(pipeline, tmp_path)
    build = pipeline.start("build", "--json", "-k", "//...")
    wait_until(runs, "the action")
    psutil.Process(int(runs()[0])).parent().kill()
    outcome = finish(build, 1)
    assert "memory" in outcome.targets["//:gated"]["error"] and len(outcome.built) == 3
    (tmp_path / "go").touch()
    pipeline.build("//...")
    assert pipeline.outputs() == {**expected("one"), "gated/result": b"old"}


def test_an_action_past_its_timeout(workspace, tmp_path):
    runs = gated(workspace, tmp_path, timeout=1)
    assert "timed out after 1 s" in workspace.build("//:gated", code=1).stderr
    wait_until(
        lambda: (
            not any(psutil.pid_exists(int(pid)) and not is_gone(psutil.Process(int(pid))) for pid in runs())
        ),
        "its end",
    )
    (tmp_path / "go").touch()
    workspace.edit("buildfile.toml", "timeout = 1", "timeout = 100")
    workspace.build("//:gated")
    assert workspace.outputs() == {"gated/result": b"old"}


@pytest.mark.slow
def test_eight_builds_at_once_run_each_action_once(pipeline, tmp_path):
    runs = gated(pipeline, tmp_path)
    places = [pipeline] * 4 + [pipeline.copy(tmp_path / f"copy{i}", pipeline.cache) for i in range(4)]
    builds = [place.start("build", "--json", "//...") for place in places]
    wait_until(
        lambda: runs() and all((place / "out/text/twice").exists() for place in places[4:]), "all to wait"
    )
    (tmp_path / "go").touch()
    built = [label for build in builds for label in finish(build).built]
    assert len(built) == len(set(built)) == 4 and len(runs()) == 1
    assert all(place.outputs() == {**expected("one"), "gated/result": b"old"} for place in places)


def test_gc_during_a_build(pipeline, tmp_path):
    runs = gated(pipeline, tmp_path)
    pipeline.command("last", "cat ${:gated}/result ${//text:twice}/twice.txt > ${out}/result")
    pipeline.build("//text:twice")
    build = pipeline.start("build", "//:last")
    wait_until(runs, "the action")
    # As if the build had started long after the first one's results were stored.
    (started,) = pipeline.cache.glob("v1/scratch/*/started")
    os.utime(started, (started.stat().st_mtime + 60,) * 2)
    pipeline.run("cache", "gc", "--max-size", "0")
    assert not blobs(pipeline)
    (tmp_path / "go").touch()
    finish(build)
    assert pipeline.outputs()["last/result"] == b"oldONE\nONE\n"


def test_an_input_edited_while_its_action_runs(workspace, tmp_path):
    runs = gated(workspace, tmp_path, f"cp {workspace.root}/in.txt ${{out}}/result")
    build = workspace.start("build", "//:gated")
    wait_until(runs, "the action")
    workspace.write("in.txt", "new")
    (tmp_path / "go").touch()
    assert "in.txt changed during the build" in finish(build).stderr
    assert workspace.outputs() == {"gated/result": b"new"}
    workspace.write("in.txt", "old")
    assert workspace.build("//:gated").built
    assert workspace.outputs() == {"gated/result": b"old"}


def test_an_input_that_never_holds_still_fails(workspace):
    workspace.write("in.txt", "")
    workspace.command("restless", f"echo x >> {workspace.root}/in.txt", [], srcs=["in.txt"])
    assert "in.txt changed during the build, 5 times" in workspace.build("//...", code=1).stderr


def flip(path):
    data = path.read_bytes()
    path.write_bytes(bytes([data[0] ^ 1]) + data[1:])


@pytest.mark.parametrize(
    "damage", [lambda path: os.truncate(path, 1), flip, os.unlink], ids=["cut", "flipped", "gone"]
)
def test_damaged_files_are_healed(pipeline, damage):
    pipeline.build("//...")
    for name in pipeline.outputs():
        damage(pipeline / "out" / name)
    assert not pipeline.build("//...").built
    assert pipeline.outputs() == expected("one")

    for verify in (False, True):
        for path in blobs(pipeline):
            path.chmod(0o644)
            damage(path)
        shutil.rmtree(pipeline / "out")
        if verify:
            pipeline.run("cache", "verify", code=1)
            pipeline.run("cache", "verify")
        assert {"//text:upper", "//text:twice"} <= pipeline.build("//...").built
        assert pipeline.outputs() == expected("one")


def test_damaged_indexes_are_healed_and_records_survive(pipeline):
    pipeline.build("//...")
    records = Records(str(pipeline.cache), "schedules", None)
    records.add("kernel", {"tile": 4})
    generator = random.Random(1)
    for damage in (
        lambda data: b"junk" * 300,
        lambda data: data[: len(data) // 2],
        lambda data: bytes(b ^ (generator.random() < 0.01) for b in data),
    ):
        for path in [*pipeline.cache.glob("v1/index/*"), *(pipeline / ".modelbuild").rglob("*")]:
            if path.is_file():
                path.write_bytes(damage(path.read_bytes()))
        pipeline.build("//...")
        pipeline.run("explain", "//...")
        assert pipeline.outputs() == expected("one")
    pipeline.run("cache", "gc", "--max-size", "0")
    assert not blobs(pipeline) and records.read("kernel") == [{"tile": 4}]


@pytest.mark.parametrize("part", ["schema", "key"])
def test_one_wrong_byte_in_the_index_is_noticed(pipeline, part):
    pipeline.build("//...")
    path = pipeline.cache / "v1/index/cache.db"
    with contextlib.closing(sqlite3.connect(path)) as index:
        (key,) = index.execute("SELECT min(key) FROM Cache").fetchone()
    data = bytearray(path.read_bytes())
    # A key's last copy is in SQLite's own index, which then is out of order but raises no error.
    data[data.rindex(key.encode() if part == "key" else b"TABLE Cache")] = 0xE9
    path.write_bytes(data)
    assert "the cache index was damaged" in pipeline.build("//...").stderr
    pipeline.build("//...")  # Results that were found before the reset went with it.
    assert not pipeline.build("//...").built
    assert pipeline.outputs() == expected("one")


@pytest.mark.parametrize("way", ["damaged", "outdated"])
def test_a_wrong_file_digest_on_record_is_healed(pipeline, way):
    pipeline.build("//...")
    path = pipeline / ".modelbuild/digests"
    if way == "damaged":
        # Believed, it would be a cache hit for the wrong content.
        earlier = hashing.of_file(str(pipeline / "words.txt"))
        pipeline.write("words.txt", "two\n")
        pipeline.build("//...")
        path.write_text(path.read_text().replace(hashing.of_file(str(pipeline / "words.txt")), earlier))
    else:
        # As after an edit that left the timestamps alone.
        source = pipeline.write("words.txt", "two\n")
        Journal(str(path)).set("words.txt", f"{signature(str(source))} {digests.of_bytes(b'')}")
    pipeline.build("//...")
    assert pipeline.outputs() == expected("two")


def test_a_planted_pickle_is_never_loaded(pipeline, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    pipeline.build("//...")
    index = sqlite3.connect(pipeline.cache / "v1/index/cache.db", isolation_level=None)
    assert index.execute("UPDATE Cache SET mode = 4, value = ?", [pickle.dumps(Trap())]).rowcount >= 3
    index.execute("INSERT INTO Cache (key, raw, mode, value) VALUES (?1, 0, 4, ?1)", [pickle.dumps(Trap())])
    index.close()
    pipeline.run("cache", "stats")
    assert len(pipeline.build("//...").built) == 3
    pipeline.run("cache", "verify", code=None)
    pipeline.run("cache", "gc")
    assert not (tmp_path / "sprung").exists() and pipeline.outputs() == expected("one")
