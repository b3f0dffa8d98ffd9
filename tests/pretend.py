"""Makes Python processes believe that they are on another machine. Each function gives their environment."""

import os


def _at_startup(folder, code):
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(folder)}


def kernel_says(folder, **files):
    """Gives files of /proc/self, such as `mountinfo`, other content."""
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    moved = {f"/proc/self/{name}": str(folder / name) for name in files}
    code = f"""
import builtins
real = builtins.open
builtins.open = lambda file, *args, **options: real({moved!r}.get(file, file), *args, **options)
"""
    return _at_startup(folder, code)


def mounted(folder, kind, path):
    """The file system that holds `path` is of this kind."""
    device = os.stat(path).st_dev
    line = f"40 1 {os.major(device)}:{os.minor(device)} / /home rw shared:7 - {kind} server:/home rw\n"
    return kernel_says(folder, mountinfo=f"39 1 999:999 / /other rw - nfs server:/other rw\n{line}")


def system_is(folder, platform):
    """Hides what only Linux has, and TVM. Libraries that would notice the pretence are imported first."""
    code = f"""
import builtins, concurrent.futures.thread, ctypes, importlib.metadata, os, signal, subprocess, sys, tempfile
import numpy, safetensors.numpy

sys.platform = {platform!r}
hidden = {{os: "sched_getaffinity sched_setaffinity memfd_create pipe2 O_PATH O_TMPFILE"}}
absent = ["tvm", "tvm_ffi"]
if sys.platform == "win32":
    hidden[os] += " uname fork register_at_fork killpg getuid major minor O_CLOEXEC O_ACCMODE RTLD_NOW"
    hidden[signal] = "SIGKILL SIGPIPE SIGSTOP"
    absent += ["fcntl", "pwd", "resource", "termios"]
else:
    import fcntl
    hidden[fcntl] = "F_OFD_GETLK F_OFD_SETLK F_OFD_SETLKW F_SETSIG"
for module, names in hidden.items():
    for name in names.split():
        delattr(module, name)
sys.modules.update(dict.fromkeys(absent))

def without_proc(file, *args, real=builtins.open, **options):
    if str(file).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(2, "No such file or directory", file)
    return real(file, *args, **options)

builtins.open = without_proc
"""
    return _at_startup(folder, code)
