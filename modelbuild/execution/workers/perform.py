"""Runs one step in a worker: stages its inputs, calls it, and stores what it wrote."""

import contextlib
import os
import time
import traceback
from pathlib import Path

from modelbuild.cache.blobs import Blobs
from modelbuild.cache.layout import part
from modelbuild.core import digests
from modelbuild.core.errors import OUT_OF_ROOM, Error, MachineError, machine_error
from modelbuild.core.retry import Lost
from modelbuild.execution.protocol import Job, Reply
from modelbuild.execution.workers.context import Context
from modelbuild.execution.workers.staging import collect, stage
from modelbuild.inputs.files import first_changed
from modelbuild.inputs.observer import function_named


def perform(job: Job, watching: contextlib.AbstractContextManager[None] | None = None) -> Reply:
    """A step of the user's code runs inside `watching`."""
    blobs = Blobs(part(job["cache"], "blobs"))
    started = time.monotonic()
    context = None
    try:
        out, scratch = Path(job["scratch"], "out"), Path(job["scratch"], "work")
        for folder in (out, scratch):
            os.makedirs(folder)
        context = Context(job, stage(job, blobs), out, scratch)
        os.chdir(scratch)
        _call(job, context, watching)
        context._result["files"] = collect(str(out), blobs, f"{job['scratch']}/spare")
        context._result["seconds"] = round(time.monotonic() - started, 3)
        digests.encode(context._result)  # A metric that is not JSON fails its own step.
        reply: Reply = {"result": context._result}
    except Lost as lost:
        located = job["located"].get(lost.args[0])
        return {"changed": located} if located else {"lost": lost.args[0]}
    except BaseException as error:  # Even `sys.exit` in the user's code fails only this step.
        reply = failure(error, job["root"])
        if context and isinstance(error, Error):
            reply["result"] = context._result
    # An edit may be the very cause of a failure, so it takes precedence.
    changed = first_changed(job["watched"])
    return {"changed": changed} if changed else reply


def _call(job: Job, context: Context, watching: contextlib.AbstractContextManager[None] | None) -> None:
    step = job["step"]
    if "user_code" not in step and "preload" not in step:
        function_named(step["function"])(context)
        return
    # Only a forked child gets here, so it may change the process at will.
    for name in step.get("env", {}):
        os.environ.pop(name, None)
    os.environ.update(job["env"])
    if watching is None:
        function_named(step["function"])(context)
        return

    from modelbuild.inputs.usercode import load

    with watching:
        own = ".py:" in step["function"]
        (load(step["function"], job["root"], "") if own else function_named(step["function"]))(context)


def failure(error: BaseException, root: str = "") -> Reply:
    """Describes an exception, and writes an unexpected one's traceback to the log."""
    if isinstance(error, OSError) and error.errno in OUT_OF_ROOM:
        error = machine_error(error)
    elif isinstance(error, MemoryError):
        error = MachineError("out of memory; try a smaller -j")
    if isinstance(error, Error):
        return {"error": str(error), "exit_code": error.exit_code}
    with contextlib.suppress(OSError):
        frames = traceback.TracebackException.from_exception(error)
        first = next((i for i, frame in enumerate(frames.stack) if _is_users(frame.filename, root)), 0)
        del frames.stack[:first]
        print("".join(frames.format()), end="")
    return {"error": "".join(traceback.format_exception_only(error)).strip()}


def _is_users(path: str, root: str) -> bool:
    engine = __file__.rsplit("/", 3)[0]
    return path.startswith(f"{root}/") and not path.startswith(f"{engine}/") and "site-packages" not in path
