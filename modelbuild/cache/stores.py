"""The places where a shared cache can be: a folder, S3, or any other store that fsspec knows."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from modelbuild.cache.layout import part
from modelbuild.core.plans import RemoteConfig
from modelbuild.system import atomic

CHUNK = 8 << 20


class ListingRefused(Exception):
    """The credentials may not list the store, though they may well read and write it."""


def connect(config: RemoteConfig, warn: Callable[[str], None]) -> "Store":
    """`warn` takes the rest of a sentence that begins with the cache's name."""
    import fsspec

    for library in ("s3fs", "botocore", "aiobotocore", "asyncio"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    url = config["url"]
    options = {"use_listings_cache": False, "default_block_size": CHUNK} if url.startswith("s3") else {}
    files, root = fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)
    kind = _Folder if "file" in files.protocol else _S3 if "s3" in files.protocol else Store
    return kind(files, root.rstrip("/"), config["writable"], warn)


class Store:
    """Files by their names within the cache. One that is absent is a `FileNotFoundError`."""

    def __init__(self, files: Any, root: str, writable: bool, warn: Callable[[str], None]) -> None:
        self._files = files
        self._root = root
        self._writable = writable
        self._warn = warn

    def check(self) -> None:
        """Raises if the cache is known not to be there."""

    def size(self, name: str) -> int:
        with self._looking_up():
            return int(self._files.size(part(self._root, name)))

    def reading(self, name: str) -> Any:
        with self._looking_up():
            return self._files.open(part(self._root, name), "rb")

    def names(self, folder: str, prefix: str) -> list[str]:
        """The names, from `folder`, of the files that are under a prefix of it."""
        found = self._files.find(part(self._root, f"{folder}/{prefix}"))
        return [path.rpartition(f"/{folder}/")[2] for path in found]

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Any]:
        """The file is stored only if the block succeeds."""
        path = part(self._root, name)
        self._prepare(os.path.dirname(path))
        file = self._files.open(path, "wb", block_size=CHUNK)
        try:
            yield file
            file.close()
        except BaseException:
            with contextlib.suppress(Exception):
                self._abandon(file, path)
            raise

    def _abandon(self, file: Any, path: str) -> None:
        from fsspec.spec import AbstractBufferedFile

        if isinstance(file, AbstractBufferedFile):
            # Closing it would commit what it has so far, even if the garbage collector did that.
            file.closed = True
            file.discard()
        else:
            file.close()
            self._files.rm_file(path)

    def _prepare(self, folder: str) -> None:
        self._files.makedirs(folder, exist_ok=True)

    def _looking_up(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class _Folder(Store):
    def check(self) -> None:
        if not os.path.exists(self._root):
            if not self._writable:
                raise FileNotFoundError("there is no such folder")
            os.makedirs(self._root, exist_ok=True)
            self._warn("did not exist; it was created")

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Any]:
        with atomic.replacing(part(self._root, name)) as temporary, open(temporary, "wb") as file:
            yield file


class _S3(Store):
    """Those who may not list a bucket get a 403 for a key that is absent, as for one they may not read.

    So writers leave a marker, and reading that tells a miss from a refusal.
    """

    _MARKER = "readable"
    _marked = False

    def check(self) -> None:
        if not self._writable:
            try:
                self._files.info(self._root)
            except FileNotFoundError:
                raise FileNotFoundError("there is no such bucket or prefix") from None
            except PermissionError:
                pass

    def names(self, folder: str, prefix: str) -> list[str]:
        try:
            return super().names(folder, prefix)
        except PermissionError as error:
            if _is_denial(error):
                raise ListingRefused from None
            raise

    def _prepare(self, folder: str) -> None:
        self._mark()

    @contextlib.contextmanager
    def _looking_up(self) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            if not self._may_read:
                self._warn(
                    "refuses to say what it holds, so what it refuses counts as missing; "
                    "if nothing ever comes from it, grant s3:GetObject"
                )
            raise FileNotFoundError from None

    def _mark(self) -> None:
        if self._writable and not self._marked:
            with contextlib.suppress(PermissionError):
                self._files.pipe_file(part(self._root, self._MARKER), b"\n")
            self._marked = True

    @cached_property
    def _may_read(self) -> bool:
        """Raises if the credentials themselves are bad."""
        self._mark()
        try:
            # A range makes it a GET, whose refusal has a reason. That of a HEAD has none.
            return bool(self._files.cat_file(part(self._root, self._MARKER), start=0, end=1))
        except FileNotFoundError:
            return False
        except PermissionError as error:
            if _is_denial(error):
                return False
            raise


def _is_denial(error: PermissionError) -> bool:
    """Whether S3 knew the caller and applied a policy, as opposed to rejecting a key, signature or token."""
    response = getattr(error.__cause__, "response", {})
    return bool(response.get("Error", {}).get("Code") == "AccessDenied")
