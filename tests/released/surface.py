"""What scripts may rely on, as sets of lines. The same code lists a release's and today's."""

import json
import re
import signal
import subprocess
import tarfile
from pathlib import Path

from harness import finish, wait_until

#: What a set's caches hold. The bundle is too large for them.
STORED = [
    "//data/...",
    "//model/...",
    "//own/...",
    "//deploy:schedules",
    "//deploy:host",
    "//deploy:separate",
]
BUILT = [*STORED, "//deploy:release"]
BUNDLE = "out/deploy/release/release.tar.gz"
#: Whether these appear, and what is in them, depends on the machine and its timings.
_VARYING = re.compile(r"\.tuning_curves\.|(?<!//own:packed)\.warnings")


def python_names(workspace):
    script = Path(__file__).with_name("python_names.py")
    return subprocess.check_output([workspace.python, "-P", script], text=True).splitlines()


def flags(workspace):
    waiting = [[name] for name in re.findall(r"^  (\w+) ", workspace.run("--help").stdout, re.MULTILINE)]
    while waiting:
        words = waiting.pop()
        command, text = " ".join(words), workspace.run(*words, "--help", env={"COLUMNS": "400"}).stdout
        yield command
        waiting += [[*words, verb] for verb in re.findall(r"^    (\w+) ", text, re.MULTILINE)]
        for option in re.findall(r"^  (\S.*?)(?:  |$)", text, re.MULTILINE):
            names = re.findall(r"(?<![\w-])--?[a-z][\w-]*", option)
            yield from (f"{command} {name}" for name in names)
            for choices in re.findall(r"\{(.*?)\}", option):
                yield from (" ".join([command, *names[-1:], choice]) for choice in choices.split(","))


def exit_codes(workspace):
    for case, arguments in {
        "done": ["--version"],
        "an action failed": ["build", "//faults:action"],
        "an unknown flag": ["build", "--no-such-flag", "//own:words"],
        "an unknown target": ["build", "//own:nothing"],
        "a missing program": ["build", "//faults:machine"],
    }.items():
        yield f"{case}: {workspace.run(*arguments, code=None).code}"
    started = workspace.root.parent / "started"
    build = workspace.start("build", "//faults:endless", env={"STARTED": str(started)})
    wait_until(lambda: started.exists() or build.poll() is not None, "the endless step")
    build.send_signal(signal.SIGINT)
    yield f"interrupted: {finish(build, None).code}"
    started.unlink()


def attributes(workspace):
    """Every key of a build file, and every value of those that offer a choice."""
    schema = json.loads(workspace.run("schema").stdout)

    def below(path, node):
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        yield from (f"{path} = {value}" for value in node.get("enum", ()))
        for name, child in node.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from below(f"{path}.{name}", child)
        for child in (*node.get("anyOf", ()), node.get("items"), node.get("additionalProperties")):
            if isinstance(child, dict):
                yield from below(path, child)

    for name, section in schema["properties"].items():
        if name != "target":
            yield from below(name, section)
    for case in schema["$defs"]["targetOrPackage"]["then"]["allOf"]:
        yield from below(case["if"]["properties"]["rule"]["const"], case["then"])


def json_keys(workspace):
    """With the metrics and each target's files, which are keys of `build --json`."""
    for name, arguments in {
        "build": BUILT,
        "build -n": ["//faults:action"],
        "build -k": ["//faults:action"],
        "build //own:nothing": [],
        "explain": ["//own:packed", "//faults:action"],
        "query": ["//..."],
        "doctor": ["//faults:machine"],
        "reproduce": ["//own:words"],
        "cache stats": [],
        "cache verify": [],
        "cache gc": [],
        "schedules list": [],
        "bench": ["//deploy:host", "--no-pytorch", "--seconds", "0.1", "--threads", "1"],
        "inspect net.pt": [],
        "inspect linear.onnx": [],
        "inspect out/deploy/separate": [],
    }.items():
        outcome = workspace.run(*name.split(), *arguments, "--json", code=None)
        yield from _keys(f"{name} --json: ", json.loads(outcome.stdout))
    for name in ("separate/manifest.json", "release/release.intoto.json"):
        yield from _keys(f"{name}: ", json.loads((workspace / f"out/deploy/{name}").read_text()))


def bundled_files(workspace):
    with tarfile.open(workspace / BUNDLE) as bundle:
        return [name for name in bundle.getnames() if not re.search("/(include|licenses)/", name)]


def _keys(path, value):
    if _VARYING.search(path) or value is None:
        return
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _keys(f"{path}.{name}", item)
    elif isinstance(value, list):
        yield f"{path} is a list"
        for item in value:
            yield from _keys(f"{path}[]", item)
    else:
        yield f"{path} is a {({str: 'string', bool: 'boolean'}).get(type(value), 'number')}"


LISTS = {
    lister.__name__: lister
    for lister in (python_names, flags, exit_codes, attributes, json_keys, bundled_files)
}
