"""Runs a `command` and keeps its declared outputs."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from modelbuild.api import ActionError, Context
from modelbuild_rules.command.steps import CommandArguments
from modelbuild_rules.command.template import substitute

_PASSED_ON = ("PATH", "HOME")


def run(context: Context) -> None:
    args = CommandArguments.of(context)
    folder = context.input("srcs") / args.folder
    if args.folder:
        folder.mkdir(parents=True, exist_ok=True)
    for name in args.outs:
        if "/" in name:
            (context.out / name).parent.mkdir(parents=True, exist_ok=True)
    env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}

    top = os.path.dirname(context.scratch)
    with _plainly_named(top) as base:

        def plain(path: Path) -> str:
            return base + str(path).removeprefix(top)

        argv = [
            substitute(argument, lambda name: plain(context.out if name == "out" else context.input(name)))
            for argument in args.run
        ]
        # The locale's other parts are the same as C's, and a program would read a file for each.
        env |= {"TMPDIR": plain(context.scratch), "LC_CTYPE": "C.UTF-8", "TZ": "UTC", **context.env}
        try:
            code = subprocess.call(argv, cwd=folder, env=env, stdin=subprocess.DEVNULL)
        except (FileNotFoundError, PermissionError) as error:
            raise ActionError(
                f"cannot run '{args.run[0]}': {error.strerror}. "
                "A script must be among `srcs`, and executable."
            ) from None
        if code:
            raise ActionError(f"`{shlex.join(args.run)[:300]}` {_ending(code)}")
        _keep(context, args.outs, folder)


@contextlib.contextmanager
def _plainly_named(folder: str) -> Iterator[str]:
    """A path to `folder` that a shell reads as one word, so `sh -c "cp a ${out}"` works in any cache."""
    if shlex.quote(folder) == folder:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="modelbuild-", dir="/tmp") as parent:
        os.symlink(folder, f"{parent}/step")
        yield f"{parent}/step"


def _ending(code: int) -> str:
    if code > 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name}{', most likely for lack of memory' if -code == signal.SIGKILL else ''}"


def _keep(context: Context, outs: list[str], folder: Path) -> None:
    out = context.out
    for name in outs:
        if not (out / name).exists():
            if (folder / name).exists():
                raise ActionError(
                    f"the command left '{name}' in its working folder. Write it to ${{out}}/{name}."
                )
            found = ", ".join(sorted(os.listdir(out))[:10]) or "nothing"
            raise ActionError(f"the command did not write '{name}', which is in `outs`. It wrote: {found}")
    if sorted(os.listdir(out)) != outs:
        _prune(outs, out, context.scratch)


def _prune(outs: list[str], out: Path, scratch: Path) -> None:
    """Leaves only `outs`. Links become copies, since what they lead to may not be among them."""
    kept = Path(tempfile.mkdtemp(dir=scratch))
    linked = {file: os.path.realpath(file) != str(file) for name in outs for file in _files(out / name)}
    # Links go first, while the files that they lead to are still in place.
    for file in sorted(linked, key=linked.__getitem__, reverse=True):
        destination = kept / file.relative_to(out)
        destination.parent.mkdir(parents=True, exist_ok=True)
        if linked[file] and file.is_file():
            shutil.copy(file, destination)
        else:
            file.rename(destination)
    out.rename(tempfile.mkdtemp(dir=scratch))
    kept.rename(out)


def _files(path: Path) -> list[Path]:
    if path.is_dir() and not path.is_symlink():
        return [file for child in path.iterdir() for file in _files(child)]
    return [path]
