"""Locations on file servers: SFTP, FTP, and HDFS or any other Arrow filesystem.

Unlike in an object store, a partially written file is visible, so files are written under a temporary name and renamed.
"""

from __future__ import annotations

import errno
import ftplib
import os
import re
import shutil
import threading
import uuid
from contextlib import suppress
from typing import Any

from mrflow.filesystem.path import FileInfo, Location, parse_file_info
from mrflow.filesystem.retry import retry_transient_errors

_MISSING = object()
_TIMEOUT_SECONDS = 30
_UNKNOWN_COMMAND_CODES = "500", "502"  # FTP reply codes.
_connections = threading.local()  # Each connection belongs to one thread of one process.


class ServerLocation(Location):
    race_window_seconds = 0.5

    @property
    def fs(self) -> Any:
        connections, key = vars(_connections), self._connection_key
        if key not in connections:
            cls, args, options = self._filesystem_spec
            connections[key] = self._open_connection(cls, args, {"skip_instance_cache": True, **options})
        connection = connections[key]
        connection.invalidate_cache()
        return connection

    @property
    def _connection_key(self) -> str:
        return f"{os.getpid()} {self._filesystem_spec}"

    def _open_connection(self, cls: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return cls(*args, **options)

    def disconnect(self) -> None:
        vars(_connections).pop(self._connection_key, None)

    @retry_transient_errors
    def _upload_file(self, source: str, exclusive: bool) -> None:
        temp_location = self.parent / f".mrflow-{uuid.uuid4().hex}.tmp"
        try:
            temp_location._put_file(source)
            if exclusive and self.get_info():
                raise FileExistsError(self.url)
            temp_location._rename_to(self, exclusive)
        except Exception:
            with suppress(Exception):
                self.fs.rm_file(temp_location.path)
            raise

    def _put_file(self, source: str) -> None:
        with open(source, "rb") as local_file, self.fs.open(self.path, "wb") as remote_file:
            shutil.copyfileobj(local_file, remote_file, 1 << 20)

    def _rename_to(self, target: Location, exclusive: bool) -> None:
        self.fs.mv(self.path, target.path)

    @retry_transient_errors
    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        with self.fs.open(self.path, "rb") as file:
            file.seek(start or 0)
            return bytes(file.read() if stop is None else file.read(stop - (start or 0)))

    def copy_to(self, target: Location) -> None:
        self.stream_to(target)

    def move_to(self, target: Location) -> None:
        if self.has_same_filesystem(target):
            target.parent.make_directory()
            retry_transient_errors(type(self)._rename_to)(self, target, False)
        else:
            super().move_to(target)

    def make_directory(self) -> None:
        if self.path.strip("/") and not self.is_directory():
            self.parent.make_directory()
            try:
                self._call_filesystem("mkdir", self.path, create_parents=False)
            except OSError:
                if self.is_directory():  # Another process created it concurrently.
                    return
                if self.get_info():
                    raise NotADirectoryError(
                        errno.ENOTDIR, "Expected a directory, but the path is a file", self.url
                    ) from None
                raise

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            if not self.list_directory() and self.is_directory():  # Arrow's rmdir is recursive.
                self._call_filesystem("rmdir", self.path)


class SftpLocation(ServerLocation):
    race_window_seconds = 0.0

    def _open_connection(self, cls: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Connect with timeouts, because by default paramiko waits indefinitely for a stalled server."""
        fs = cls(*args, **{"timeout": _TIMEOUT_SECONDS, "channel_timeout": _TIMEOUT_SECONDS, **options})
        fs.ftp.get_channel().settimeout(options.get("timeout", _TIMEOUT_SECONDS))
        return fs

    def _put_file(self, source: str) -> None:
        self.fs.ftp.put(source, self.path)

    def _rename_to(self, target: Location, exclusive: bool) -> None:
        """Rename this file to `target`. `exclusive` uses SFTP's standard rename, which fails if `target` exists."""
        try:
            (self.fs.ftp.rename if exclusive else self.fs.ftp.posix_rename)(self.path, target.path)
        except OSError:
            if exclusive and target.get_info():
                raise FileExistsError(target.url) from None
            raise

    @retry_transient_errors
    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        """Read the range with pipelined requests, because sequential requests cost a round trip per 32 KB."""
        with self.fs.ftp.open(self.path, "rb") as file:
            size = file.stat().st_size
            length = min(size, size if stop is None else stop) - (start or 0)
            return b"".join(file.readv([(start or 0, length)])) if length > 0 else b""

    @retry_transient_errors
    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.fs.ftp.remove(self.path)


class FtpLocation(ServerLocation):
    """A path on an FTP server.

    It uses fsspec's connection directly, because fsspec's methods return cached results and report a permission error
    as a missing file.
    """

    def _list_entries(self) -> dict[str, FileInfo | None] | None:
        """Return the entries as `list_directory` does, or None if the directory does not exist."""
        try:
            entries = list(self.fs.ftp.mlsd(self.path or "/"))
        except ftplib.error_perm as error:
            if str(error).startswith(_UNKNOWN_COMMAND_CODES):
                return super().list_directory()
            if self.is_directory():
                raise
            return None
        return {
            name: parse_file_info(details) if details["type"] == "file" else None
            for name, details in entries
            if details["type"] not in ("cdir", "pdir")
        }

    @retry_transient_errors
    def list_directory(self) -> dict[str, FileInfo | None]:
        return self._list_entries() or {}

    @retry_transient_errors
    def _get_entry(self) -> object:
        """Return the file's metadata, None for a directory, or `_MISSING` if the path does not exist."""
        try:
            mlst_line = self.fs.ftp.sendcmd(f"MLST {self.path or '/'}").splitlines()[1].split()[0]
        except ftplib.error_perm as error:
            if re.search("denied|privileges|permission", str(error), re.IGNORECASE):
                raise PermissionError(str(error)) from None
            return (
                self.parent.list_directory().get(self.name, _MISSING)
                if str(error).startswith(_UNKNOWN_COMMAND_CODES)
                else _MISSING
            )
        details = {name.lower(): value for name, _, value in (field.partition("=") for field in mlst_line.split(";"))}
        return parse_file_info(details) if details["type"] == "file" else None

    def get_info(self) -> FileInfo | None:
        return entry if isinstance(entry := self._get_entry(), FileInfo) else None

    def is_directory(self) -> bool:
        return not self.path.strip("/") or self._get_entry() is None

    def _put_file(self, source: str) -> None:
        with open(source, "rb") as local_file:
            self.fs.ftp.storbinary(f"STOR {self.path}", local_file, 1 << 20)

    def _rename_to(self, target: Location, exclusive: bool) -> None:
        self.fs.ftp.rename(self.path, target.path)

    @retry_transient_errors
    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        connection = self.fs.ftp
        connection.voidcmd("TYPE I")
        try:
            with (
                connection.transfercmd(f"RETR {self.path}", start or None) as data_socket,
                data_socket.makefile("rb") as stream,
            ):
                data = bytes(stream.read(-1 if stop is None else stop - (start or 0)))
        except ftplib.error_perm:
            if self.get_info() is None:
                raise FileNotFoundError(self.url) from None
            raise
        try:
            connection.voidresp()
        except ftplib.error_temp:  # The server also reports an error if the client stops before the end of the file.
            if stop is None or len(data) < stop - (start or 0):
                raise
        return data

    @retry_transient_errors
    def remove(self) -> None:
        try:
            self.fs.ftp.delete(self.path)
        except ftplib.error_perm:
            if self.get_info():
                raise
