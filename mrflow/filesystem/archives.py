"""Read-only access to the members of a zip or tar archive, as in `zip://logs/*.txt::s3://bucket/logs.zip`."""

from __future__ import annotations

import glob
import os
import tarfile
import threading
from dataclasses import replace
from typing import IO, Any, Self, cast

import fsspec
from fsspec.utils import infer_compression

from mrflow.errors import UsageError
from mrflow.filesystem.path import FileInfo, Location

ARCHIVE_PROTOCOLS = ("zip", "tar")
# fsspec closes an archive with its filesystem. A forked child must not share the parent's file offset.
_thread_state = threading.local()


class ArchiveLocation(Location):
    def __init__(self, protocol: str, path: str, archive: Location) -> None:
        self._protocol, self.path, self._archive = protocol, path.strip("/"), archive
        self._filesystem_spec = fsspec.get_filesystem_class(protocol), (archive.identity,), {}

    def _get_archive_info(self) -> FileInfo:
        if (info := self._archive.get_info()) is None:
            if glob.has_magic(self._archive.name):
                raise UsageError(
                    f"{self.url}: only the member path can be a glob. Pass a list with one URL per archive."
                )
            raise FileNotFoundError(self._archive.url)
        return info

    @property
    def fs(self) -> Any:
        version = os.getpid(), self._get_archive_info().version_token
        open_archives = vars(_thread_state)
        if open_archives.get(cache_key := repr(self._filesystem_spec), [None])[0] != version:
            expanded_name = self._archive.name.replace(".tgz", ".tar.gz")
            options = {"compression": infer_compression(expanded_name)} if self._protocol == "tar" else {}
            fs = self._filesystem_spec[0](self._archive.open(), skip_instance_cache=True, **options)
            if self._protocol == "tar":
                _validate_end_marker(fs.tar)
                _strip_dot_prefixes(fs)
            open_archives[cache_key] = version, fs
        return open_archives[cache_key][1]

    @property
    def url(self) -> str:
        return f"{self._protocol}://{self.path}::{self._archive.url}"

    @property
    def is_resolvable_by_url(self) -> bool:
        return self._archive.is_resolvable_by_url

    @property
    def is_seekable(self) -> bool:
        return False

    def require_writable(self, role: str) -> Self:
        raise UsageError(
            f"{self.url} cannot be {role}: a {self._protocol} archive is read-only. Use a local directory, S3 or SFTP."
        )

    def _apply_archive_version(self, member: FileInfo | None) -> FileInfo | None:
        """Return `member` with the archive's version, since a member's mtime does not show that it was replaced."""
        return member and replace(self._get_archive_info(), size=member.size, etag="")

    def get_info(self) -> FileInfo | None:
        return self._apply_archive_version(super().get_info())

    def list_directory(self) -> dict[str, FileInfo | None]:
        return {name: self._apply_archive_version(info) for name, info in super().list_directory().items()}

    def open(self, *, seekable: bool = True) -> IO[bytes]:
        return cast(IO[bytes], self._call_filesystem("open", self.path, "rb"))


def _validate_end_marker(tar: tarfile.TarFile) -> None:
    """Raise `ReadError` if `tar` has no end marker. `tarfile` treats a corrupt header or truncation as the end."""
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("the archive is corrupt or truncated")


def _strip_dot_prefixes(fs: Any) -> None:
    """Remove the "./" prefix, which `tar -c .` adds to every member name, from the index of `fs`."""
    members = {name.removeprefix("./"): entry for name, entry in fs.index.items() if name != "."}
    fs.index = {name: (details | {"name": name}, *rest) for name, (details, *rest) in members.items()}
