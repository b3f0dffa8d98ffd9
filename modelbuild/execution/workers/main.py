"""A worker process: reads jobs, one JSON line each, and answers each with one line.

A forking worker imports its libraries once and runs every step in a child. The parent never runs a
step, so nothing of one, user modules least of all, is there for the next.
"""

import contextlib
import faulthandler
import gc
import importlib
import json
import os
import sys
from collections.abc import Callable

from modelbuild.core import digests
from modelbuild.execution.protocol import Job, Reply
from modelbuild.execution.workers.perform import failure, perform
from modelbuild.system import atomic


def serve() -> None:
    loading, forks, preload = int(sys.argv[1]), sys.argv[2:3] == ["fork"], sys.argv[3:]
    del sys.argv[1:]
    jobs, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    _redirect(os.devnull, 0)
    _redirect(os.devnull, 1, 2)
    os.umask(0o022)
    faulthandler.enable()
    gc.disable()
    run: Callable[[Job], Reply] = perform
    if forks:
        from modelbuild.execution.workers.forking import Forker

        run = Forker(jobs, replies).perform
    for module in preload:
        # If it matters, the step meets the same failure and reports it with its log.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    # Collecting what was preloaded would free nothing, and make each child copy its pages.
    gc.freeze()
    gc.enable()
    os.close(loading)
    for line in jobs:
        job: Job = json.loads(line)
        try:
            _redirect(job["log"], 1, 2)
            reply = run(job)
        except OSError as error:
            reply = failure(error)
        replies.write(digests.encode(reply).encode() + b"\n")
        replies.flush()
        # After the reply, so that the engine stores the result while this waits for the disk.
        atomic.discard_tree(job["scratch"])


def _redirect(path: str, *descriptors: int) -> None:
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)
    for descriptor in descriptors:
        os.dup2(file, descriptor)
    os.close(file)
