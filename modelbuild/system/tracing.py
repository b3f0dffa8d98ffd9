"""Sees each file that a process and all its descendants name, before the kernel acts on it.

A seccomp filter stops the process at the calls that name a file, and its parent reads them through
ptrace. Other calls run at full speed. Unlike a preloaded library, this sees static programs and can begin
in a process that has been forked already. Unlike seccomp's notifications, it never lets a signal
interrupt a call, which shells do not expect of `open`.
"""

import contextlib
import ctypes
import functools
import os
import posix
import signal
import stat
import struct
import time
from collections.abc import Callable
from typing import Protocol

from modelbuild.system import syscalls
from modelbuild.system.syscalls import Operation, checked

#: Set to `off`, it turns tracing off.
SWITCH = "MODELBUILD_TRACE"

_CONT, _SEIZE, _INTERRUPT, _LISTEN, _GET_SYSCALL_INFO = 7, 0x4206, 0x4207, 0x4208, 0x420E
#: Follow fork, vfork and clone; stop where the filter says; kill the tracees if the tracer dies.
_OPTIONS = 0x2 | 0x4 | 0x8 | 0x80 | 0x100000
_EVENT_SECCOMP, _EVENT_STOP = 7, 128
_STOPPING = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_WAIT_FOR_THREADS = 0x40000000
_AT_FDCWD = -100
#: The number and the arguments in `struct ptrace_syscall_info`.
_CALL = struct.Struct("24x7Q")
_MESSAGE = b"/dev/null/modelbuild:"
_MAX_OPEN = 128
#: How long processes that outlive the first get to clean up, as multiprocessing's helpers do.
_GRACE_SECONDS = 0.5

_ptrace = syscalls.libc.ptrace
_ptrace.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_ptrace.restype = ctypes.c_long


class Watcher(Protocol):
    """The thread that made a call waits while it is told here."""

    def access(self, operation: Operation, base: str, path: str, thread: int) -> None:
        """`base` is the real folder that a relative path starts from."""

    def arguments(self, words: list[str]) -> None:
        """The command line of the program that is about to be executed."""

    def message(self, text: str, thread: int) -> None: ...

    def hindered(self, need: str) -> None:
        """A process is about to do what it cannot while it is traced."""


def send(text: str) -> None:
    """From a traced process to its watcher, in order with its calls."""
    posix.access(_MESSAGE + text.encode(), os.F_OK)


def run(function: Callable[[], object], watcher: Watcher | None = None) -> int:
    """Calls `function` in a child, and gives its exit code, which is negative for a signal.

    With a watcher, the child is traced from when it calls `syscalls.install_filter`, and the processes that
    it leaves behind are killed: without their tracer they could open no file.
    """
    wait, attached = os.pipe()
    child = os.fork()
    if child == 0:
        code = 1
        try:
            os.close(attached)
            os.read(wait, 1)
            os.close(wait)
            function()
            code = 0
        finally:
            os._exit(code)
    os.close(wait)
    try:
        tracer = watcher and _Tracer(child, watcher)
    except OSError:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        raise
    finally:
        os.close(attached)
    return os.waitstatus_to_exitcode(tracer.follow() if tracer else os.waitpid(child, 0)[1])


@functools.cache
def is_possible() -> bool:
    """Tries it, in a child, since a sandbox may kill the process that asks."""
    return os.environ.get(SWITCH) != "off" and run(_try) == 0


class _Trial:
    heard = False

    def access(self, operation: Operation, base: str, path: str, thread: int) -> None: ...

    def arguments(self, words: list[str]) -> None: ...

    def message(self, text: str, thread: int) -> None:
        self.heard = True

    def hindered(self, need: str) -> None: ...


def _try() -> None:
    def speak() -> None:
        syscalls.install_filter()
        send("")

    if run(speak, trial := _Trial()) != 0 or not trial.heard:
        raise OSError("the tracer heard nothing")


def _changes_identity(program: str) -> bool:
    """Whether it runs as another user or group, as `sudo` does."""
    status = os.stat(program)
    return bool(
        (status.st_mode & stat.S_ISUID and status.st_uid != os.geteuid())
        or (status.st_mode & stat.S_ISGID and status.st_gid != os.getegid())
    )


class _Tracer:
    def __init__(self, child: int, watcher: Watcher) -> None:
        self._child = child
        self._watcher = watcher
        self._calls = syscalls.watched()
        self._info = ctypes.create_string_buffer(_CALL.size)
        self._threads = {child}
        #: Descriptors of threads' memory.
        self._memory: dict[int, int] = {}
        checked(_ptrace(_SEIZE, child, None, _OPTIONS))

    def follow(self) -> int:
        """The child's wait status."""
        while True:
            thread, status = os.waitpid(-1, _WAIT_FOR_THREADS)
            self._handle(thread, status)
            if thread == self._child and not os.WIFSTOPPED(status):
                break
        with contextlib.suppress(ChildProcessError):  # Nothing is left.
            self._linger(killing=False)
            self._linger(killing=True)
        for thread in list(self._memory):
            self._forget_memory(thread)
        return status

    def _linger(self, killing: bool) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline:
            for thread in self._threads if killing else ():
                # This fails unless the id is still a tracee's.
                if _ptrace(_INTERRUPT, thread, None, None) == 0:
                    os.kill(thread, signal.SIGKILL)
            thread, status = os.waitpid(-1, _WAIT_FOR_THREADS | os.WNOHANG)
            if thread:
                self._handle(thread, status)
            else:
                time.sleep(0.001)

    def _handle(self, thread: int, status: int) -> None:
        if not os.WIFSTOPPED(status):
            self._threads.discard(thread)
            self._forget_memory(thread)
            return
        self._threads.add(thread)
        event, number = status >> 16, os.WSTOPSIG(status)
        if event == _EVENT_SECCOMP:
            try:
                self._report(thread)
            except (OSError, OverflowError):  # It was killed meanwhile, or the call will fail as well.
                self._forget_memory(thread)
        stopped = event == _EVENT_STOP and number in _STOPPING
        _ptrace(_LISTEN if stopped else _CONT, thread, None, 0 if event else number)

    def _report(self, thread: int) -> None:
        checked(_ptrace(_GET_SYSCALL_INFO, thread, _CALL.size, self._info))
        number, *arguments = _CALL.unpack_from(self._info)
        call = self._calls.get(number)
        if call in (syscalls.PTRACE, syscalls.HIDDEN_CLONE):
            self._watcher.hindered("ptrace, as debuggers and leak checkers do")
        for operation, position, at in call.paths if call else ():
            name = self._string(thread, arguments[position])
            if name.startswith(_MESSAGE):
                self._watcher.message(name.removeprefix(_MESSAGE).decode(), thread)
                return
            if operation is None:
                flags = arguments[position + 1]
                operation = syscalls.operation_of(
                    self._word(thread, flags) if call is syscalls.OPENAT2 else flags
                )
            base = ""
            if not name.startswith(b"/"):
                folder = ctypes.c_int(arguments[position - 1]).value if at else _AT_FDCWD
                base = os.readlink(f"/proc/{thread}/{'cwd' if folder == _AT_FDCWD else f'fd/{folder}'}")
            self._watcher.access(operation, base, os.fsdecode(name), thread)
            if operation == "execute":
                self._watcher.arguments(self._strings(thread, arguments[position + 1]))
                self._forget_memory(thread)
                if _changes_identity(path := os.path.join(base, os.fsdecode(name))):
                    self._watcher.hindered(f"the privileges of {path}")

    def _strings(self, thread: int, address: int) -> list[str]:
        words: list[str] = []
        while pointer := self._word(thread, address + 8 * len(words)):
            words.append(os.fsdecode(self._string(thread, pointer)))
        return words

    def _string(self, thread: int, address: int) -> bytes:
        text, ended = b"", b""
        while not ended:
            more, ended, _ = self._read(thread, address + len(text), 256 + len(text)).partition(b"\0")
            text += more
        return text

    def _word(self, thread: int, address: int) -> int:
        return int.from_bytes(self._read(thread, address, 8), "little")

    def _read(self, thread: int, address: int, size: int) -> bytes:
        # A descriptor gives nothing once another of the process's threads has executed a program.
        if thread in self._memory and (data := os.pread(self._memory[thread], size, address)):
            return data
        self._forget_memory(thread)
        if len(self._memory) >= _MAX_OPEN:
            self._forget_memory(next(iter(self._memory)))
        self._memory[thread] = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
        if data := os.pread(self._memory[thread], size, address):
            return data
        raise ProcessLookupError(thread)

    def _forget_memory(self, thread: int) -> None:
        if thread in self._memory:
            os.close(self._memory.pop(thread))
