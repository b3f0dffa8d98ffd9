"""Connections to a board's TVM RPC server."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelbuild.api import MachineError
from modelbuild.runtime.api import Device, without_torch

with without_torch():
    from tvm import rpc

#: A server takes one client at a time, and leaves the next waiting without a word.
PATIENCE_SECONDS = 30


@contextlib.contextmanager
def connect(address: str, device: Device) -> Iterator[rpc.RPCSession]:
    """A session with the server at `HOST:PORT`, which runs kernels on all of the device's cores.

    Raises `MachineError` if the board does not answer, or cannot give that many threads.
    """
    session = _open(address, device)
    try:
        session.get_function("runtime.config_threadpool")(1, device.cores)
        if (threads := session.get_function("runtime.NumThreads")()) != device.cores:
            raise MachineError(
                f"the board at {address} runs {threads} threads, and '{device.name}' has {device.cores} "
                f"cores. Start its server with TVM_NUM_THREADS={device.cores}, or correct `cores`."
            )
        yield session
    finally:
        with contextlib.suppress(RuntimeError):
            session.get_function("CloseRPCConnection")()


def load(session: rpc.RPCSession, library: Path, device: Device) -> Any:
    """Uploads a library and returns it as a remote module. A session loads one library of each name."""
    session.upload(str(library))
    try:
        return session.load_module(library.name)
    except RuntimeError as error:
        raise MachineError(
            f"the board cannot load a library for '{device.name}' ({device.triple}, glibc "
            f"{device.glibc}). Check that `rpc` names such a device. It said: {last_line(error)}"
        ) from None


def last_line(error: BaseException) -> str:
    """TVM's messages end with the cause, after a stack trace."""
    return str(error).strip().rpartition("\n")[2]


def _open(address: str, device: Device) -> rpc.RPCSession:
    host, _, port = address.rpartition(":")
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def attempt() -> None:
        try:
            answers.put(rpc.connect(host.strip("[]"), int(port)))
        except Exception as error:  # TVM reports one failure as any of several classes.
            answers.put(last_line(error))

    # TVM's client has no time limit of its own.
    threading.Thread(target=attempt, daemon=True).start()
    try:
        answer = answers.get(timeout=PATIENCE_SECONDS)
    except queue.Empty:
        answer = f"no answer in {PATIENCE_SECONDS} s; it may be serving someone else"
    if isinstance(answer, str):
        raise MachineError(
            f"cannot reach the board of '{device.name}' at {address} ({answer}). Start its server with "
            f"`TVM_NUM_THREADS={device.cores} python -m tvm.exec.rpc_server --host ADDRESS --port {port}`."
        )
    return answer
