"""Random edits against a model: a build gives a clean build's bytes, and runs exactly the new actions."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from discovery_cases import CASES, World
from harness import Workspace

pytestmark = pytest.mark.slow

FILES = st.sampled_from(["a.txt", "b.txt", "c.txt"])
TEXTS = st.sampled_from(["x\n", "y\n", "X\n", "x\ny\n"])
TARGETS = st.integers(0, 3)
#: Each filter, as a command and in Python. `head` and `tr` let different inputs give one output.
FILTERS = {
    "cat": lambda text: text,
    "head -n1": lambda text: "".join(text.splitlines(True)[:1]),
    "tr a-z A-Z": str.upper,
}
#: Inputs that no build file names. Each has a target, which must run when it has a value that is new.
DISCOVERED = [
    "subprocess",
    "sqlite",
    "forked_pool",
    "find",
    "plugins",
    "link_entered",
    "dots_after_link",
    "library_listing",
    "setdefault",
    "shell",
    "path",
    "python_path",
]


class Builds(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.workspace = Workspace(self.folder / "workspace", self.folder / "cache")
        self.files = {"a.txt": "x\n", "b.txt": "y\n"}
        #: Each target's filter, whether it reads the sources, and the earlier targets that it reads.
        self.targets = [
            ("cat", True, ()),
            ("head -n1", True, ()),
            ("tr a-z A-Z", False, (0,)),
            ("cat", False, (1, 2)),
        ]
        self.past, self.done, self.written = [], set(), {}
        self.world = World(self.workspace, self.folder / "outside")
        self.values = dict.fromkeys(DISCOVERED, 1)
        for name in DISCOVERED:
            self.world.add(name, CASES[name].code)
            self.world.change(name, 1)

    @rule(values=st.dictionaries(st.sampled_from(DISCOVERED), st.integers(1, 3), min_size=1, max_size=4))
    def change_what_is_discovered(self, values):
        self.values |= values
        for name, value in values.items():
            self.world.change(name, value)

    @rule(name=FILES, text=TEXTS)
    def edit(self, name, text):
        self.files = {**self.files, name: text}

    @rule(old=FILES, new=FILES)
    def rename(self, old, new):
        self.files = {new if name == old else name: text for name, text in self.files.items()}

    @precondition(lambda self: len(self.files) > 1)
    @rule(name=FILES)
    def delete(self, name):
        self.files = {other: text for other, text in self.files.items() if other != name}

    @rule(index=TARGETS, command=st.sampled_from(list(FILTERS)), reads=st.booleans(), deps=st.sets(TARGETS))
    def declare(self, index, command, reads, deps):
        self.targets = [*self.targets]
        self.targets[index] = (command, reads, tuple(sorted(dep for dep in deps if dep < index)))

    @precondition(lambda self: self.past)
    @rule(back=st.integers(0, 20))
    def revert(self, back):
        self.files, self.targets = self.past[back % len(self.past)]

    @rule(index=TARGETS, remove=st.booleans())
    def spoil_an_output(self, index, remove):
        path = self.workspace / f"out/t{index}/result"
        path.unlink() if remove else path.write_text("?" * path.stat().st_size)

    @invariant()
    def builds_as_the_model_says(self):
        self.write()
        outputs, new = {}, set()
        for index, (command, reads, deps) in enumerate(self.targets):
            sources = sorted(self.files.items()) if reads else []
            inputs = [outputs[f"t{dep}/result"].decode() for dep in deps]
            outputs[f"t{index}/result"] = FILTERS[command](
                "".join([text for _, text in sources] + inputs)
            ).encode()
            if (action := repr((index, command, sources, deps, inputs))) not in self.done:
                self.done.add(action)
                new.add(f"//:t{index}")
        for name, value in self.values.items():
            if (name, value) not in self.done:
                self.done.add((name, value))
                new.add(f"//{name}:t")
        assert self.workspace.build("//...", env=self.world.env).built == new
        files = self.workspace.outputs()
        assert {name: files[name] for name in files if name.partition("/")[0] not in DISCOVERED} == outputs
        assert {name: int(self.world.value(name)) for name in DISCOVERED} == self.values
        self.past.append((self.files, self.targets))

    def write(self):
        for name in self.written.keys() - self.files.keys():
            (self.workspace / f"src/{name}").unlink()
        for name, text in self.files.items() - self.written.items():
            # Every file gets the same mtime, so that only content can tell them apart.
            os.utime(self.workspace.write(f"src/{name}", text), (10**9, 10**9))
        self.written = self.files
        self.workspace.write("buildfile.toml", '[workspace]\nrules = ["rules.py"]\n')
        for index, (command, reads, deps) in enumerate(self.targets):
            paths = ["/dev/null", *["src/*"] * reads, *(f"${{:t{dep}}}/result" for dep in deps)]
            script = f"cat {' '.join(paths)} | {command} > ${{out}}/result # {index}"
            self.workspace.command(f"t{index}", script, srcs=["src"] * reads)

    def teardown(self):
        if self.past:
            clean = self.workspace.copy(self.folder / "clean")
            clean.build("//...", env=self.world.env)
            assert clean.outputs() == self.workspace.outputs()
        shutil.rmtree(self.folder)


TestBuilds = Builds.TestCase
TestBuilds.settings = settings(
    max_examples=5,
    stateful_step_count=20,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
