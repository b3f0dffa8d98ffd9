"""Makes a release's set of fixtures with that release's own code."""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from harness import REPOSITORY, Workspace  # noqa: E402
from released import surface  # noqa: E402


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="a commit or a tag, which also names the set")
    parser.add_argument(
        "--checkout", type=Path, help="a clean checkout of it with its .venv, to save installing"
    )
    args = parser.parse_args()
    if (HERE / args.commit).exists():
        sys.exit(f"{args.commit} has a set already, and a set never changes")
    with tempfile.TemporaryDirectory(prefix="modelbuild-release-") as temporary:
        top = Path(temporary).resolve()
        checkout = args.checkout.resolve() if args.checkout else install(args.commit, top / "checkout")
        require_release(checkout, args.commit)
        (top / "set").mkdir()
        make(checkout, top)
        shutil.copytree(top / "set", HERE / args.commit)


def git(folder, *arguments):
    return subprocess.check_output(["git", "-C", folder, *arguments], text=True).strip()


def install(commit, checkout):
    git(REPOSITORY, "clone", "--quiet", "--no-checkout", ".", checkout)
    git(checkout, "checkout", "--quiet", git(REPOSITORY, "rev-parse", commit))
    subprocess.run(["make", "-C", checkout, ".venv/installed-dev", f"PYTHON={sys.executable}"], check=True)
    return checkout


def require_release(checkout, commit):
    wanted = git(REPOSITORY, "rev-parse", f"{commit}^{{commit}}")
    if git(checkout, "rev-parse", "HEAD") != wanted or git(checkout, "status", "--porcelain"):
        sys.exit(f"{checkout} is not a clean checkout of {commit}")


def relocated_python(checkout, top):
    """A Python that has the checkout's code installed, and is wholly under `top`.

    A cache records where Python looked for modules, and a set must name no folder of this machine.
    """
    ask = [checkout / ".venv/bin/python", "-c", "import sys; print(sys.base_prefix)"]
    (top / "python").symlink_to(subprocess.check_output(ask, text=True).strip())
    subprocess.run([ask[0], "-m", "venv", "--without-pip", top / "venv"], check=True)
    (site,) = top.glob("venv/lib/*/site-packages")
    for entry in checkout.glob(".venv/lib/*/site-packages/*"):
        if "_editable_" not in entry.name:
            (site / entry.name).symlink_to(entry)
    project = tomllib.loads((checkout / "pyproject.toml").read_text())
    for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        shutil.copytree(checkout / package, site / Path(package).name)
    os.environ["PYTHONHOME"] = str(top / "python")
    return top / "venv/bin/python"


def make(checkout, top):
    live, held = top / "live", top / "held"
    shutil.copytree(HERE / "project", live / "workspace", ignore=shutil.ignore_patterns("__pycache__"))
    workspace = Workspace(live / "workspace", live / "cache", relocated_python(checkout, top))
    subprocess.run([workspace.python, "-B", "generate.py"], cwd=workspace.root, check=True)
    (workspace / "schedules.json").touch()
    require_every_attribute(workspace)

    tune(workspace)
    built = workspace.build(*surface.STORED)
    with hub() as address:
        workspace.run("lock", env={"HF_ENDPOINT": address, "HF_HOME": str(top / "hub"), "HF_TOKEN": "dummy"})

    # Logs and a workspace's own state describe this machine, and may be lost.
    shutil.copytree(live, held, ignore=shutil.ignore_patterns("*.log", ".modelbuild", "__pycache__"))
    (held / "build.json").write_text(built.stdout)
    stats = json.loads(workspace.run("cache", "stats", "--json").stdout)
    (held / "stats.json").write_text(
        json.dumps({name: stats[name] for name in ("results", "files", "records")})
    )
    manual = (checkout / "docs/runtime.md").read_text()
    for name, title in {"from_python.py": "From Python", "with_stock_tvm.py": "With stock TVM"}.items():
        (held / name).write_text(re.search(f"## {title}\n.*?```python\n(.*?)```", manual, re.DOTALL)[1])

    workspace.build(*surface.BUILT)
    with tarfile.open(workspace / surface.BUNDLE) as bundle:
        (held / "README.txt").write_bytes(bundle.extractfile("release/deploy/host/README.txt").read())
    for name, lister in surface.LISTS.items():
        (top / f"set/{name}.txt").write_text("".join(f"{line}\n" for line in sorted(set(lister(workspace)))))
    pack(held, top / "set/files.tar.xz", private=[checkout, REPOSITORY, Path.home(), sys.base_prefix])


def tune(workspace):
    """Raises the budget until several kernels have a record, since measurements decide which do."""
    for trials in (48, 96, 192, 384):
        workspace.build("//deploy:schedules")
        workspace.run("schedules", "export", "-o", "schedules.json")
        (device,) = json.loads((workspace / "schedules.json").read_text())["devices"]
        if sum(bool(kernel["record"]) for kernel in device["kernels"]) >= 2:
            return
        workspace.edit("buildfile.toml", f"trials = {trials}", f"trials = {2 * trials}")
    sys.exit("tuning found fewer than two records. Try again on a quieter machine.")


def require_every_attribute(workspace):
    def paths(path, value):
        for item in value if isinstance(value, list) else [value]:
            for name, child in item.items() if isinstance(item, dict) else ():
                yield f"{path}.{name}"
                yield from paths(f"{path}.{name}", child)

    document = tomllib.loads((workspace / "buildfile.toml").read_text())
    targets = [target for package in document.pop("target").values() for target in package.values()]
    used = set(paths("workspace", document.pop("workspace")))
    used |= {path for name, tables in document.items() for path in paths(name, list(tables.values()))}
    used |= {path for target in targets for path in paths(target["rule"], target)}
    # All rules share `timeout` and the keys of `check`, so one use of each will do.
    shared = re.compile(r"^\w+(?=\.(check\.|timeout$))")
    known = {shared.sub("", path) for path in surface.attributes(workspace) if " = " not in path}
    unused = known - {shared.sub("", path) for path in used} - {"pack.srcs", "pack.env"}
    if unused:
        sys.exit(f"add these to {HERE / 'project/buildfile.toml'}: {', '.join(sorted(unused))}")


@contextlib.contextmanager
def hub():
    """A hub on loopback, at which every revision is one commit."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"id": "example/net", "sha": "1" * 40}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def pack(folder, archive, private):
    """An archive, so that no formatter, search-and-replace or .gitignore reaches what is in it."""

    def anonymous(member):
        data = (folder / member.name).read_bytes() if member.isfile() else b""
        if leaked := [path for path in private if os.fsencode(f"{path}/") in data]:
            sys.exit(f"{member.name} names this machine's folder {leaked[0]}")
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "w:xz") as tar:
        tar.add(folder, ".", filter=anonymous)


if __name__ == "__main__":
    main()
