"""Each way in which users' code can read a value, and how to change that value."""

import contextlib
import os
import shutil
import sqlite3
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

RULES = """
    from modelbuild.api import PythonName, PythonRule

    class Call(PythonRule):
        rule = "call"
        fan_out = "device"
        function: PythonName
        device: str = ""

        def run(self, context):
            (context.out / "result").write_text(f"{context.load(self.function.text)()}{self.device}")
"""
CALL = '[target.{}]\nrule = "call"\nfunction = "{}"\n'
_PRELUDE = """
import ctypes, multiprocessing, os, pathlib, re, sqlite3, subprocess, sys, tempfile
HERE = pathlib.Path(__file__).parent
OUTSIDE = {outside!r}
sh = lambda script: subprocess.check_output(script, shell=True, text=True)
def read(path):
    return open(path).read()
def value():
"""


class Case(NamedTuple):
    #: The body of a function that returns the value. It runs in a package of its own.
    code: str
    #: Given that package's folder, one outside the workspace and a digit. It may return variables to set.
    change: Callable


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(str(text))


def link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def file(name="a"):
    return lambda here, outside, value: put(here / name, value)


def files(folder, suffix=""):
    def change(here, outside, value):
        shutil.rmtree(path := folder(here, outside), ignore_errors=True)
        for number in range(value):
            put(path / f"n{number}{suffix}", "")

    return change


def variable(name):
    return lambda here, outside, value: {name: str(value)}


def database(journal):
    def change(here, outside, value):
        # A database counts its changes, so only a new one has the same bytes for the same value.
        (here / "a.db").unlink(missing_ok=True)
        with contextlib.closing(sqlite3.connect(here / "a.db")) as connection:
            connection.executescript(f"pragma journal_mode={journal}; create table t as select {value}")

    return change


def retarget(here, outside, value):
    for version in (1, 2, 3):
        put(here / f"v{version}/a", version)
        put(here / f"v{version}/inner/keep", "")
    link(here / "current", f"v{value}")
    link(here / "inner", f"v{value}/inner")


def flag(here, outside, value):
    for number in (1, 2, 3):
        put(here / f"flag{number}", "") if number == value else (here / f"flag{number}").unlink(True)


def script(path, text):
    put(path, f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def on_path(here, outside, value):
    script(outside / f"bin{value}/a-tool", f"echo {value}")
    return {"PATH": f"{outside}/bin{value}:{os.environ['PATH']}"}


def on_python_path(here, outside, value):
    put(outside / f"lib{value}/a_helper.py", f"value = {value}")
    return {"PYTHONPATH": f"{outside}/lib{value}"}


def in_a_script(here, outside, value):
    script(here / "run", "echo ${in_script}")
    return {"in_script": str(value)}


FILES = {
    "rust": Case(
        "import safetensors.numpy; return safetensors.numpy.load_file('a.st')['v'][0]",
        lambda here, outside, value: save_file({"v": np.array([value])}, here / "a.st"),
    ),
    "sqlite": Case(
        "return sqlite3.connect('file:a.db?mode=ro', uri=True).execute('select * from t').fetchone()[0]",
        database("delete"),
    ),
    "sqlite_wal": Case(
        "return sqlite3.connect('a.db').execute('select * from t').fetchone()[0]", database("wal")
    ),
    "subprocess": Case("return sh('cat a | cat')", file()),
    "static_program": Case(
        """
        import ziglang
        zig = os.path.join(os.path.dirname(ziglang.__file__), 'zig')
        said = subprocess.run([zig, 'ast-check', 'a.zig'], capture_output=True, text=True).stderr
        return re.search(r'(?m)^ *(\\d) *$', said)[1]
        """,
        file("a.zig"),
    ),
    "python_subprocess": Case(
        "return sh(f'{sys.executable} -BESc \"import code_of_mine\"')",
        lambda here, outside, value: put(here / "code_of_mine.py", f"print({value})"),
    ),
    "script": Case("return sh('./run')", lambda here, outside, value: script(here / "run", f"echo {value}")),
    "existence": Case("return sh('for n in 1 2 3; do if test -e flag$n; then echo $n; fi; done')", flag),
    "forked_pool": Case(
        "with multiprocessing.Manager(), multiprocessing.Pool(1) as pool: return pool.map(read, ['a'])[0]",
        file(),
    ),
    "after_a_fork_exits": Case("os.waitpid(os.fork() or sys.exit(), 0); return sh('cat a')", file()),
    "library_thread": Case(
        """
        import concurrent.futures, numpy
        return int(concurrent.futures.ThreadPoolExecutor().submit(numpy.loadtxt, OUTSIDE + '/a').result())
        """,
        lambda here, outside, value: put(outside / "a", value),
    ),
    "library_listing": Case(
        "import fsspec; return len(fsspec.open_files(OUTSIDE + '/data/*'))",
        files(lambda here, outside: outside / "data"),
    ),
    "find": Case("return sh('find d -type f | wc -l')", files(lambda here, outside: here / "d/deep")),
    "plugins": Case(
        "import pkgutil; return len(list(pkgutil.iter_modules([str(HERE / 'plugins')])))",
        files(lambda here, outside: here / "plugins", ".py"),
    ),
    "link_through_dots": Case("return read(f'../{HERE.name}/current/a')", retarget),
    "dots_after_link": Case("return read('inner/../a')", retarget),
    "link_entered": Case("return sh('cd current && cat a')", retarget),
    "link_as_descriptor": Case(
        "return os.read(os.open('a', os.O_RDONLY, dir_fd=os.open('current', os.O_PATH)), 1).decode()",
        retarget,
    ),
    "link_resolved": Case("return (HERE / 'current/a').resolve().read_text()", retarget),
    "link_from_temporary": Case("return sh(f'cd $(mktemp -d) && ln -s {HERE} l && cat l/a')", file()),
    "size": Case("return os.path.getsize('a')", lambda here, outside, value: put(here / "a", "x" * value)),
    "pickled_open": Case(
        "import pickle; return type('A', (), {'f': pickle.loads(pickle.dumps(open))})().f('a').read()", file()
    ),
    "read_then_rewritten": Case("text = read('a'); pathlib.Path('a').write_text(text); return text", file()),
}
VARIABLES = {
    "setdefault": Case("return os.environ.setdefault('V_DEFAULT', '0')", variable("V_DEFAULT")),
    "pop": Case("return os.environ.pop('V_POP')", variable("V_POP")),
    "bytes": Case("return os.environb[b'V_BYTES'].decode()", variable("V_BYTES")),
    "expandvars": Case("return os.path.expandvars('$V_EXPAND')", variable("V_EXPAND")),
    "copy": Case("return {**os.environ}['V_COPY']", variable("V_COPY")),
    "prefix": Case(
        "return [v for k, v in os.environ.items() if k.startswith('APP_')][0]", variable("APP_SIZE")
    ),
    "library": Case(
        "import concurrent.futures as f; return f.ThreadPoolExecutor().submit(os.getenv, 'v' + 'x').result()",
        variable("vx"),
    ),
    "getenv_in_c": Case(
        "f = ctypes.CDLL(None).getenv; f.restype = ctypes.c_char_p; return f(b'V_C').decode()",
        variable("V_C"),
    ),
    "shell": Case("return sh('echo $V_SHELL')", variable("V_SHELL")),
    "variable_in_script": Case("return sh('./run')", in_a_script),
    "variable_in_fork": Case(
        "with multiprocessing.Pool(1) as pool: return pool.apply(os.getenv, ['v' + 'f'])", variable("vf")
    ),
    "path": Case("return sh('a-tool')", on_path),
}
SEARCH_PATH = {"python_path": Case("import a_helper; return a_helper.value", on_python_path)}
CASES = FILES | VARIABLES | SEARCH_PATH


class World:
    """A workspace with the target //NAME:t for each case."""

    def __init__(self, workspace, outside):
        self.workspace, self.outside, self.env = workspace, Path(outside), {}
        workspace.write("rules.py", RULES)
        workspace.write("buildfile.toml", '[workspace]\nrules = ["rules.py"]\n')

    def add(self, name, code):
        body = textwrap.indent(textwrap.dedent(code), "    ")
        self.workspace.write(f"{name}/main.py", (_PRELUDE.format(outside=str(self.outside)) + body).encode())
        self.workspace.write(f"{name}/buildfile.toml", CALL.format("t", "main.py:value"))

    def change(self, name, value):
        self.env |= CASES[name].change(self.workspace / name, self.outside, value) or {}

    def build(self, workspace=None, **options):
        """The names of the cases that ran."""
        self.outcome = (workspace or self.workspace).build("-k", "//...", env=self.env, **options)
        return {label[2:].partition(":")[0] for label in self.outcome.built}

    def value(self, name, workspace=None):
        return ((workspace or self.workspace) / f"out/{name}/t/result").read_text().strip()
