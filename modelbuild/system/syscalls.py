"""Linux's system calls that name a file, and the seccomp filter that stops a process at just those."""

import ctypes
import errno
import os
import struct
from typing import Literal, NamedTuple

#: What a call does with a path.
Operation = Literal[
    "stat",  # Asks whether it exists, or for its status.
    "readlink",
    "enter",  # Makes it the base of later paths.
    "read",  # A folder that is read is listed.
    "execute",
    "update",  # Opens it for reading and writing, and may create it.
    "write",  # Creates it if it is absent, and otherwise keeps what it holds.
    "replace",  # Nothing of what it held is left.
    "touch",  # Removes it, or changes its status.
    "move",  # Its content goes by another name from now on, or by one more.
]


class PathArgument(NamedTuple):
    #: None for an `open`, whose flags decide.
    operation: Operation | None
    #: The position of the path among the arguments.
    position: int
    #: Whether the argument before it is the descriptor of the folder that it is relative to.
    at: bool = False


class Syscall(NamedTuple):
    x86_64: int
    aarch64: int | None
    paths: tuple[PathArgument, ...]
    #: The position of flags with which `AT_EMPTY_PATH` makes it a call on a descriptor.
    flags: int | None = None


def _plain(*operations: Operation | None) -> tuple[PathArgument, ...]:
    return tuple(PathArgument(operation, position) for position, operation in enumerate(operations))


def _at(*operations: Operation | None) -> tuple[PathArgument, ...]:
    return tuple(PathArgument(operation, 2 * place + 1, True) for place, operation in enumerate(operations))


OPENAT2 = Syscall(437, 437, _at(None))
#: These name no file, but cannot work: nothing is traced twice, and a child that `CLONE_UNTRACED` hides
#: from the tracer keeps the filter. Other clones are not stopped.
PTRACE, HIDDEN_CLONE = Syscall(101, 117, ()), Syscall(56, 220, ())
_SYSCALLS = {
    "ptrace": PTRACE,
    "clone": HIDDEN_CLONE,
    "open": Syscall(2, None, _plain(None)),
    "openat": Syscall(257, 56, _at(None)),
    "openat2": OPENAT2,
    "creat": Syscall(85, None, _plain("replace")),
    "stat": Syscall(4, None, _plain("stat")),
    "lstat": Syscall(6, None, _plain("stat")),
    "newfstatat": Syscall(262, 79, _at("stat"), flags=3),
    "statx": Syscall(332, 291, _at("stat"), flags=2),
    "access": Syscall(21, None, _plain("stat")),
    "faccessat": Syscall(269, 48, _at("stat")),
    "faccessat2": Syscall(439, 439, _at("stat")),
    "readlink": Syscall(89, None, _plain("readlink")),
    "readlinkat": Syscall(267, 78, _at("readlink")),
    "chdir": Syscall(80, 49, _plain("enter")),
    "execve": Syscall(59, 221, _plain("execute")),
    "execveat": Syscall(322, 281, _at("execute")),
    "mkdir": Syscall(83, None, _plain("write")),
    "mkdirat": Syscall(258, 34, _at("write")),
    "truncate": Syscall(76, 45, _plain("write")),
    "symlink": Syscall(88, None, (PathArgument("write", 1),)),
    "symlinkat": Syscall(266, 36, (PathArgument("write", 2, True),)),
    "link": Syscall(86, None, _plain("move", "write")),
    "linkat": Syscall(265, 37, _at("move", "write")),
    "rename": Syscall(82, None, _plain("move", "replace")),
    "renameat": Syscall(264, 38, _at("move", "replace")),
    "renameat2": Syscall(316, 276, _at("move", "replace")),
    "unlink": Syscall(87, None, _plain("touch")),
    "unlinkat": Syscall(263, 35, _at("touch")),
    "rmdir": Syscall(84, None, _plain("touch")),
    "chmod": Syscall(90, None, _plain("touch")),
    "fchmodat": Syscall(268, 53, _at("touch")),
    "utimensat": Syscall(280, 88, _at("touch")),
}
#: For each architecture, its `AUDIT_ARCH` and the number of `seccomp`.
_ARCHITECTURES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
#: A call with this for its folder's descriptor is not stopped. No folder has it, and with an absolute path
#: the kernel does not look at it.
UNWATCHED = 0x7FFF4D42
_IO_URING_SETUP = 425
_AT_EMPTY_PATH = 0x1000
_CLONE_UNTRACED = 0x800000

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _TRACE, _FAIL = 0x7FFF0000, 0x7FF00000, 0x00050000
#: Offsets in `struct seccomp_data`.
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
#: Without it, kernels before 5.16 turn on a mitigation that slows all of a filtered process's code.
_SPEC_ALLOW = 4

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    if result == -1:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def watched() -> dict[int, Syscall]:
    """By their numbers on this machine."""
    machine = os.uname().machine
    if machine not in _ARCHITECTURES or struct.calcsize("P") != 8:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    return {number: call for call in _SYSCALLS.values() if (number := getattr(call, machine))}


def operation_of(flags: int) -> Operation:
    """What an `open` with these flags does."""
    if flags & os.O_PATH or flags & os.O_TMPFILE == os.O_TMPFILE:
        return "enter"
    if flags & os.O_TRUNC:
        return "replace"
    if flags & os.O_EXCL or flags & os.O_ACCMODE == os.O_WRONLY:
        return "write"
    return "update" if flags & (os.O_RDWR | os.O_CREAT) else "read"


def install_filter() -> None:
    """For good, and for all that this thread starts. The watched calls fail unless a tracer is attached."""
    calls = watched()
    architecture, seccomp = _ARCHITECTURES[os.uname().machine]
    allow, trace = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _TRACE)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), allow, (_LOAD, 0, 0, _NUMBER)]
    for number, call in calls.items():
        verdict = [trace]
        if call.flags is not None:
            flags = _ARGUMENTS + 8 * call.flags
            verdict = [(_LOAD, 0, 0, flags), (_IF_ANY_BIT, 0, 1, _AT_EMPTY_PATH), allow, trace]
        elif call is HIDDEN_CLONE:
            verdict = [(_LOAD, 0, 0, _ARGUMENTS), (_IF_ANY_BIT, 0, 1, _CLONE_UNTRACED), trace, allow]
        if len(call.paths) == 1 and call.paths[0].at:
            folder = _ARGUMENTS + 8 * (call.paths[0].position - 1)
            verdict = [(_LOAD, 0, 0, folder), (_IF_EQUAL, 0, 1, UNWATCHED), allow, *verdict]
        program += [(_IF_EQUAL, 0, len(verdict), number), *verdict]
    # io_uring opens files without a system call. Its users do without it, as they must under Docker.
    program += [(_IF_EQUAL, 0, 1, _IO_URING_SETUP), (_RETURN, 0, 0, _FAIL | errno.ENOSYS), allow]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    checked(libc.prctl(*map(ctypes.c_long, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))))
    checked(libc.syscall(*map(ctypes.c_long, (seccomp, _SET_MODE_FILTER, _SPEC_ALLOW)), header))
