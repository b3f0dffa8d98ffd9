"""What a step's processes read makes it run again, and nothing else does."""

import ctypes
import os
import shutil
import struct
import subprocess

import psutil
import pytest

from discovery_cases import CASES, FILES, SEARCH_PATH, VARIABLES, World, put
from harness import Workspace, require


@pytest.fixture
def world(workspace, tmp_path):
    return World(workspace, tmp_path / "outside")


@pytest.mark.slow
def test_each_kind_of_input_rebuilds_its_readers_and_no_others(world, tmp_path):
    for name, case in CASES.items():
        world.add(name, case.code)
        world.change(name, 1)
    assert world.build() == set(CASES) and "traced" not in world.outcome.stderr
    assert {world.value(name) for name in CASES} == {"1"}
    world.env["UNRELATED"] = "1"
    assert world.build() == set()
    assert world.build(world.workspace.copy(tmp_path / "else/where/clone", world.workspace.cache)) == set()
    for group, also in [(FILES, []), (VARIABLES, []), (SEARCH_PATH, ["python_subprocess"])]:
        for name in group:
            world.change(name, 2)
        assert world.build() == {*group, *also}
        assert {name: world.value(name) for name in group} == dict.fromkeys(group, "2")
    assert world.build() == set()
    world.change("shell", 3)
    assert "the variable V_SHELL changed" in world.workspace.run("explain", "//shell:t", env=world.env).stdout


NOISE = {
    "temporary": """
        with tempfile.NamedTemporaryFile() as file, tempfile.TemporaryDirectory(dir='.') as folder:
            sh(f'date > {file.name}; cp {file.name} {folder}/x; ls . {folder} $TMPDIR; cat {folder}/x')
    """,
    "own_files": """
        os.makedirs('logs', exist_ok=True)
        if not os.path.exists('made'):
            sh('date > made.part; mv made.part made')
        sh('cat made >> logs/all')
    """,
    "machine": "read('/proc/self/stat'), sh('cat /proc/uptime; id; head -c1 /dev/urandom >/dev/null')",
    "fonts": "sh('cat $XDG_DATA_HOME/fonts/* $XDG_DATA_HOME/../cache/fontconfig/*')",
    "hub": "sh('cat $HF_HOME/token'), read(OUTSIDE + '/elsewhere/models--a--b/refs/main')",
    "set_then_read": "os.environ['V_SET'] = 'a'; os.environ['V_SET'], os.environ.get('PYTHONHASHSEED')",
    "default_then_read": "os.environ.setdefault('V_UNSET', 'a'); os.environ['V_UNSET']",
    "passes_variables_on": "subprocess.run(['true'], env={**os.environ, 'A': 'b'})",
}


def test_what_is_no_input_causes_no_rebuild(world, tmp_path):
    def stir(text):
        for name in ("data/fonts/a.ttf", f"cache/fontconfig/{text}", "hf/token"):
            put(world.outside / name, text)
        put(world.outside / "elsewhere/models--a--b/refs/main", text)
        world.env |= {"V_SET": text, "RUN_NUMBER": text, "HF_TOKEN": text, "PYTHONHASHSEED": text}

    folders = {"XDG_DATA_HOME": "data", "XDG_CACHE_HOME": "cache", "HF_HOME": "hf"}
    world.env |= {name: str(world.outside / folder) for name, folder in folders.items()}
    for name, code in NOISE.items():
        world.add(name, code)
    clone = world.workspace.copy(tmp_path / "else/clone")
    for workspace in (world.workspace, clone):
        workspace.edit("buildfile.toml", "[workspace]", f"[workspace]\nremote_cache = '{tmp_path}/shared'")
    stir("1")
    assert world.build() == set(NOISE)
    stir("2")
    assert world.build() == set()
    assert world.build(clone) == set()


def test_each_checkout_gets_its_own_neighbours(tmp_path):
    cases = {
        "imports": "sys.path.insert(0, str(HERE.parents[1] / 'common')); import near; return near.value",
        "dots": "return sh('cat ../../common/a')",
        "optional": "return (HERE.parents[1] / 'common/optional').exists()",
    }

    def checkout(name, value):
        world = World(Workspace(tmp_path / name / "ws", tmp_path / "cache"), "/nowhere")
        for case, code in cases.items():
            world.add(case, code)
        put(tmp_path / name / "common/near.py", f"value = {value}")
        put(tmp_path / name / "common/a", value)
        if value == 1:
            put(tmp_path / name / "common/optional", "")
        return world.build(), [world.value(case) for case in cases]

    assert checkout("first", 1) == (set(cases), ["1", "1", "True"])
    assert checkout("second", 2) == (set(cases), ["2", "2", "False"])
    shutil.rmtree(tmp_path / "first")
    assert checkout("deeper/third", 1) == (set(), ["1", "1", "True"])


def test_a_fixed_path_that_looks_computed_is_still_checked(world, tmp_path):
    world.add("listed", "return read(read('list.csv'))")
    world.workspace.write("listed/list.csv", str(world.outside / "a"))
    for folder in (world.outside, tmp_path / "copy/outside"):
        put(folder / "a", 1)
    world.build()
    put(world.outside / "a", 2)
    copy = world.workspace.copy(tmp_path / "copy/workspace", world.workspace.cache)
    assert world.build(copy) and world.value("listed", copy) == "2"


def test_installing_a_plugin_rebuilds_what_looks_for_them(world):
    site = world.outside / "site-packages"
    world.env["PYTHONPATH"] = str(site)
    world.add("points", "from importlib.metadata import entry_points; return len(entry_points(group='g'))")
    world.add("names", "import pkgutil; return sum(m.name.startswith('g_') for m in pkgutil.iter_modules())")
    world.add("neither", "return 0")
    for count in (1, 2):
        put(site / f"g_{count}.py", "")
        put(site / f"g_{count}-1.dist-info/entry_points.txt", f"[g]\nn{count} = g_{count}\n")
        assert world.build() - {"neither"} == {"points", "names"}
        assert world.value("points") == world.value("names") == str(count)
    assert world.outcome.statuses["//neither:t"] == "cached"


@pytest.mark.parametrize("reading", ["sh('cat a')", "read('a')"])
def test_a_file_edited_after_the_step_read_it_is_read_again(world, reading):
    # The editor stands outside the step: it is the test, for which the step waits on a pipe.
    world.add("edited", f"text = {reading}; text == '1' and read('{world.outside}/pipe'); return text")
    put(world.workspace / "edited/a", 1)
    world.outside.mkdir()
    os.mkfifo(world.outside / "pipe")
    build = world.workspace.start("build", "//...")
    with open(world.outside / "pipe", "w"):
        put(world.workspace / "edited/a", 2)
    assert "edited/a changed during the build" in build.communicate()[1]
    assert world.value("edited") == "2"


def test_signals_and_job_control_work_and_no_process_is_left(world):
    world.add(
        "signals",
        """
        import signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        for _ in range(2000):
            os.stat('.')
        signal.setitimer(signal.ITIMER_REAL, 0)
        child = subprocess.Popen(['sleep', '600'], start_new_session=True)
        child.send_signal(signal.SIGSTOP)
        assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
        child.send_signal(signal.SIGCONT)
        assert os.WIFCONTINUED(os.waitpid(child.pid, os.WCONTINUED)[1])
        return child.pid
        """,
    )
    world.build()
    with pytest.raises(psutil.NoSuchProcess):
        if psutil.Process(left := int(world.value("signals"))).status() == psutil.STATUS_ZOMBIE:
            raise psutil.NoSuchProcess(left)


READER = """
#include <stdio.h>
#include <stdlib.h>
int main(void) {
    FILE *file = fopen("a", "r");
    int digit = fgetc(file);
    volatile int kept = digit == '2' && malloc(8) != NULL;
    return fclose(file) + !putchar(digit) + 0 * kept;
}
"""


def test_static_emulated_and_sanitized_programs_run_and_are_seen(world):
    emulator = f"qemu-{os.uname().machine}"
    require(shutil.which("cc") and shutil.which(emulator), "a C compiler and qemu-user")
    put(world.outside / "reader.c", READER)
    for name, flag in [("static", "-static"), ("leaks", "-fsanitize=address")]:
        subprocess.run(["cc", flag, "reader.c", "-o", name], cwd=world.outside, check=True)
    world.add("static", "return sh(OUTSIDE + '/static')")
    world.add("emulated", f"return sh('{emulator} ' + OUTSIDE + '/static')")
    # LeakSanitizer stops its own threads with ptrace, and fails where it cannot.
    world.add("leaks", "return sh(OUTSIDE + '/leaks >log 2>&1; echo $?; grep -c leaked log; rm log')")
    for digit, leaks in [("1", ["0", "0"]), ("2", ["1", "1"])]:
        for name in ("static", "emulated", "leaks"):
            put(world.workspace / name / "a", digit)
        assert world.build() == {"static", "emulated", "leaks"}
        assert [world.value("static"), world.value("emulated")] == [digit, digit]
        assert world.value("leaks").split() == leaks
    assert not world.build() and world.outcome.stderr.count("it needs ptrace") == 1


def forbid_ptrace():
    """As a strict container does."""
    number = {"x86_64": 101, "aarch64": 117}[os.uname().machine]
    lines = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in lines))
    libc, program = ctypes.CDLL(None), struct.pack("HP", len(lines), ctypes.addressof(code))
    assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, program, 0, 0) == 0


def test_where_tracing_is_forbidden_it_says_so_once_and_sees_python_s_files(world):
    seen = ["library_thread", "library_listing", "plugins", "link_through_dots", "setdefault", "python_path"]
    for name in [*seen, "subprocess"]:
        world.add(name, CASES[name].code)
    for value, ran in [(1, {*seen, "subprocess"}), (2, set(seen))]:
        for name in [*seen, "subprocess"]:
            world.change(name, value)
        assert world.build(preexec_fn=forbid_ptrace) == ran
        assert world.outcome.stderr.count("cannot be traced") == 1
    assert not world.build(preexec_fn=forbid_ptrace) and "traced" not in world.outcome.stderr
    # A machine that can trace does not trust what was found without.
    assert "subprocess" in world.build() and world.value("subprocess") == "2"


@pytest.mark.slow
def test_a_data_loader_s_workers(world):
    world.add(
        "loader",
        """
        import torch
        class Data(torch.utils.data.Dataset):
            __len__ = lambda self: 1
            __getitem__ = lambda self, index: int(read('a'))
        return next(iter(torch.utils.data.DataLoader(Data(), num_workers=1))).item()
        """,
    )
    for value in ("1", "2"):
        put(world.workspace / "loader/a", value)
        assert world.build() and world.value("loader") == value
    assert not world.build()
