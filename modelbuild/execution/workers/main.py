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
from typing import BinaryIO

from modelbuild.core import digests
from modelbuild.execution.protocol import Job, Reply
from modelbuild.execution.workers.perform import failure, perform
from modelbuild.system import atomic
from modelbuild.system.processes import ending


def serve() -> None:
    loading, forks, preload = int(sys.argv[1]), sys.argv[2:3] == ["fork"], sys.argv[3:]
    del sys.argv[1:]
    jobs, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    _redirect(os.devnull, 0)
    _redirect(os.devnull, 1, 2)
    os.umask(0o022)
    faulthandler.enable()
    gc.disable()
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
            reply = _in_child(job, jobs, replies) if forks else perform(job)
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


def _in_child(job: Job, *channels: BinaryIO) -> Reply:
    # A file in memory, since processes that the step leaves behind would hold a pipe open.
    with open(os.memfd_create("reply"), "w+b") as answer:
        child = os.fork()
        if child == 0:
            try:
                for channel in channels:
                    os.close(channel.fileno())
                own = os.getpid()
                reply = digests.encode(perform(job)).encode()
                if os.getpid() == own:
                    answer.write(reply)
                    answer.flush()
            finally:
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        answer.seek(0)
        data = answer.read()
    return json.loads(data) if data and code == 0 else {"error": f"its worker {ending(code)}"}
