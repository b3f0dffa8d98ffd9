"""Writes files so that a reader, or a crash, sees all of the content or none."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields a temporary name beside `path`, which becomes `path` if the block succeeds."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    temporary = f"{folder}/.{os.urandom(8).hex()}.partial"
    try:
        yield temporary
        os.replace(temporary, path)
    except BaseException:
        discard(temporary)
        raise


def write(path: str, data: bytes, *, durable: bool = False) -> None:
    """With `durable` the content also survives a power cut, for what cannot be made again."""
    with replacing(path) as temporary, open(temporary, "wb") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def discard(path: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        os.unlink(path)


def discard_tree(folder: str) -> None:
    """Removes a folder that a step worked in, whatever permissions it left there."""
    import shutil

    shutil.rmtree(folder, ignore_errors=True)
    if os.path.exists(folder):
        for parent, folders, _ in os.walk(folder):
            for name in folders:
                if not os.path.islink(f"{parent}/{name}"):
                    with contextlib.suppress(OSError):
                        os.chmod(f"{parent}/{name}", 0o700)
        shutil.rmtree(folder, ignore_errors=True)
