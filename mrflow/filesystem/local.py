"""Locations on local filesystems."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Self

from fsspec.implementations.local import LocalFileSystem

from mrflow.filesystem.path import FileInfo, Location

BROKEN_LINK = FileInfo(size=0, version_token="broken link")
_UNSUPPORTED_ERRNOS = (errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF)


@contextmanager
def lock_local_directory(directory: str) -> Iterator[None]:
    """Create `directory` if necessary, and hold an exclusive `flock` on it for the duration of the context."""
    os.makedirs(directory, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _link_exclusively(temp_path: str, path: str) -> None:
    """Make the file `temp_path` available as `path`. Raise `FileExistsError` if `path` exists.

    If hard links are unsupported, a directory lock makes the existence check and the rename atomic.
    """
    try:
        os.link(temp_path, path)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        with lock_local_directory(os.path.dirname(path)):
            if os.path.lexists(path):
                raise FileExistsError(path) from None
            os.replace(temp_path, path)


def _read_file_info(get_stat: Callable[[], os.stat_result]) -> FileInfo | None:
    """Return the metadata from `get_stat()`, or None for a directory or a missing file."""
    try:
        stat_result = get_stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISDIR(stat_result.st_mode):
        return None
    content_token = f"{stat_result.st_size}:{stat_result.st_mtime_ns}"
    return FileInfo(
        stat_result.st_size,
        f"{content_token}:{stat_result.st_ctime_ns}",
        stat_result.st_ctime,
        content_token=content_token,
    )


class LocalLocation(Location):
    """A local path. It uses system calls directly, because fsspec's local writes are neither atomic nor durable."""

    def __init__(self, path: str) -> None:
        self._filesystem_spec = LocalFileSystem, (), {}
        self.path = path

    def with_path(self, path: str) -> Self:
        return type(self)(path)

    @property
    def url(self) -> str:
        return self.path

    def get_canonical_url(self) -> str:
        return os.path.realpath(self.path)

    def get_info(self) -> FileInfo | None:
        return _read_file_info(lambda: os.stat(self.path))

    def is_directory(self) -> bool:
        try:
            return stat.S_ISDIR(os.stat(self.path).st_mode)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def list_directory(self) -> dict[str, FileInfo | None]:
        try:
            with os.scandir(self.path) as iterator:
                entries = list(iterator)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        listing: dict[str, FileInfo | None] = {}
        for entry in entries:
            if entry.is_dir():
                listing[entry.name] = None
            elif info := _read_file_info(entry.stat):
                listing[entry.name] = info
            elif entry.is_symlink():
                listing[entry.name] = BROKEN_LINK
        return listing

    def open(self, *, seekable: bool = True) -> IO[bytes]:
        return open(self.path, "rb")

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(start or 0)
            return file.read(-1 if stop is None else stop - (start or 0))

    @contextmanager
    def create(self, *, exclusive: bool = False, durable: bool = True) -> Iterator[IO[bytes]]:
        self.parent.make_directory()
        temp_location = self.parent / f".mrflow-{uuid.uuid4().hex}.tmp"
        try:
            with open(temp_location.path, "wb") as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            (_link_exclusively if exclusive else os.replace)(temp_location.path, self.path)
        finally:
            temp_location.remove()
        if durable:
            self.parent.sync_directory()

    def copy_to(self, target: Location) -> None:
        # Hard-link a file at most once, so that editing one output cannot modify another.
        if self.has_same_filesystem(target) and os.stat(self.path).st_nlink == 1:
            target.parent.make_directory()
            with suppress(OSError):  # The target is on another device, or hard links are unsupported.
                return os.link(self.path, target.path)
        return self.stream_to(target)

    def move_to(self, target: Location) -> None:
        target.parent.make_directory()
        os.replace(self.path, target.path)
        self.remove()  # rename() is a no-op if both paths are hard links to the same file.

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path)

    def make_private_directory(self) -> None:
        os.makedirs(self.path, mode=0o700, exist_ok=True)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    def sync_directory(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
        finally:
            os.close(descriptor)

    def make_directory(self) -> None:
        os.makedirs(self.path, exist_ok=True)
