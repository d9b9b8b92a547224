"""`Location`: a path on any filesystem, with the operations that mrflow needs and uniform semantics over fsspec."""

from __future__ import annotations

import copy
import datetime as dt
import errno
import glob
import io
import math
import os
import posixpath
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from fnmatch import fnmatchcase
from http import HTTPStatus
from typing import IO, Any, Self, TypeVar, cast

import fsspec
from fsspec.asyn import AsyncFileSystem
from fsspec.utils import glob_translate
from xxhash import xxh3_64_hexdigest

from mrflow.errors import UsageError, get_http_status, redact_credentials
from mrflow.filesystem.range_reader import RangeReader
from mrflow.filesystem.retry import retry_transient_errors

T = TypeVar("T")
R = TypeVar("R")
# A filesystem's class and constructor arguments. An instance is not fork-safe, and fsspec caches instances per process.
FilesystemSpec = tuple[Any, tuple[Any, ...], dict[str, Any]]
_TIME_FIELDS = ("mtime", "LastModified", "Last-Modified", "last_modified", "updated", "modify", "created")
_NOT_FOUND_STATUSES = (404, 410)
_AZURE_PREFIXES = ("abfs://", "abfss://", "az://")
# Some gateways return the same ETag for every file, such as "000...0-1".
_PLACEHOLDER_ETAG = re.compile(r'"?(.)\1*(-\d+)?"?')
_UPLOAD_CHUNK_BYTES, _UPLOAD_BUFFER_BYTES, _MAX_SMALL_UPLOAD_BYTES = 8 << 20, 32 << 20, 2 << 20
_MAX_UPLOAD_CHUNKS = 10_000  # The limit of S3.
_large_upload_slots = threading.BoundedSemaphore(2)
_READ_AHEAD_BYTES = 4 << 20


@dataclass(frozen=True)
class FileInfo:
    """The metadata of a file, as reported by a directory listing."""

    size: int
    version_token: str  # Changes whenever the file does. Empty if the store reports no ETag or modification timestamp.
    modified_time: float = 0.0  # Seconds since the epoch, or 0 if unknown.
    etag: str = ""  # Changes only when the content does.
    encoding: str = ""  # The object's Content-Encoding.
    content_token: str = ""  # Like `version_token`, but unaffected by a new hard link or a mode change.

    def has_stable_version(self, now: float) -> bool:
        """Return True if `version_token` is reliable at time `now`.

        Within one tick of the filesystem's clock, a file could change again without changing its token.
        """
        resolution_seconds = 0.05 if self.modified_time % 1 else 2
        return bool(self.version_token and self.modified_time) and now - self.modified_time > resolution_seconds


class Location:
    """A file or directory. It contains credentials, so it is displayed only as `url` and is never persisted."""

    # For a store without atomic exclusive creation: how long after the existence check a file can still appear.
    race_window_seconds = 0.0

    def __init__(self, filesystem_spec: FilesystemSpec, prefix: str, path: str) -> None:
        self._filesystem_spec, self._prefix, self.path = filesystem_spec, prefix, path

    @classmethod
    def from_filesystem(cls, fs: fsspec.AbstractFileSystem, path: str) -> Self:
        return cls((type(fs), fs.storage_args, fs.storage_options), fs.unstrip_protocol(path).removesuffix(path), path)

    @property
    def fs(self) -> Any:
        cls, args, options = self._filesystem_spec
        return cls(*args, **options)

    def disconnect(self) -> None:
        """Drop the cached connection, which fsspec retains even if it is dead. Async clients reconnect on their own."""
        if not self._filesystem_spec[0].async_impl:
            self._filesystem_spec[0].clear_instance_cache()

    def require_writable(self, role: str) -> Self:
        """Return this location. Raise `UsageError` if it is read-only, naming its `role`, such as "an output"."""
        if self.is_http:
            raise UsageError(
                f"{self.url} cannot be {role}: a web server is read-only. Use a local directory, S3 or SFTP."
            )
        return self

    @property
    def is_seekable(self) -> bool:
        return not self.is_http

    @property
    def url(self) -> str:
        """The URL without credentials. It stays unique, because it includes the host, and a digest of any query."""
        url, options = self._prefix + self.path, self._filesystem_spec[2]
        if self.is_http and (query := url.partition("?")[2]):
            return redact_credentials(url) + xxh3_64_hexdigest(query.encode())[:12]
        host, port = options.get("host"), options.get("port")
        if host and not self.is_http:
            return f"{url.partition('://')[0]}://{host}{f':{port}' if port else ''}/{self.path.lstrip('/')}"
        return redact_credentials(url)

    @property
    def is_resolvable_by_url(self) -> bool:
        """Whether `url` alone, without a query or storage options, resolves to this location."""
        _, args, options = self._filesystem_spec
        return "***" not in self.url and not args and options.keys() <= {"use_listings_cache"}

    @property
    def identity(self) -> tuple[str, str]:
        """A key that distinguishes locations within a process, even if their `url` is equal."""
        return repr(self._filesystem_spec), self.path

    @property
    def name(self) -> str:
        return posixpath.basename(self.path.partition("?")[0] if self.is_http else self.path)

    @property
    def parent(self) -> Self:
        return self.with_path(posixpath.dirname(self.path))

    @property
    def is_http(self) -> bool:
        """Whether this is an HTTP URL. An HTTP server has no directories, and may not support range requests."""
        return self.path.startswith(("http://", "https://"))

    def with_path(self, path: str) -> Self:
        location = copy.copy(self)
        location.path = path
        return location

    def __truediv__(self, name: str) -> Self:
        # The path is not normalized, because an object key may contain consecutive slashes.
        return self.with_path(f"{self.path.rstrip('/')}/{name}" if self.path else name)

    def __repr__(self) -> str:
        return self.url

    def has_same_filesystem(self, other: Location) -> bool:
        return self._filesystem_spec == other._filesystem_spec

    def get_canonical_url(self) -> str:
        """Return the URL in canonical form, so that different paths to the same file compare equal."""
        return self.url

    def contains_location(self, other: Location) -> bool:
        """Return True if `other` is this location or a descendant of it. This location may be a glob."""
        pattern, other_url = self.get_canonical_url(), other.get_canonical_url()
        parts = other_url.split("/")
        ancestors = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
        if pattern in ancestors or self.is_http or not glob.has_magic(pattern):
            return pattern in ancestors
        normalized_pattern = re.sub(r"(?<=[^/])\*{2,}|\*{2,}(?=[^/])", "*", pattern)
        return any(map(re.compile(glob_translate(normalized_pattern)).match, ancestors))

    @property
    def is_object_store(self) -> bool:
        return bool(self._filesystem_spec[0].async_impl)

    def parallel_map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Map the I/O-bound `function` over `items`. On an object store, the calls run concurrently."""
        if not self.is_object_store:  # Each thread would need a separate connection.
            return list(map(function, items))
        with ThreadPoolExecutor(16) as executor:
            return list(executor.map(function, items))

    @retry_transient_errors
    def get_info(self) -> FileInfo | None:
        """Return the file's metadata, or None for a directory or a missing file. Any other error is raised."""
        try:
            details = self.fs.info(self.path)
        except FileNotFoundError as error:
            # fsspec raises FileNotFoundError for every failed HTTP request, with the actual error as its cause.
            cause = error.__cause__
            if self.is_http and cause and get_http_status(cause) not in _NOT_FOUND_STATUSES:
                raise cause from None
            return None
        return parse_file_info(details) if details["type"] == "file" else None

    @retry_transient_errors
    def is_directory(self) -> bool:
        try:
            return not self.is_http and self.fs.info(self.path)["type"] == "directory"
        except FileNotFoundError:
            return False

    @retry_transient_errors
    def list_directory(self) -> dict[str, FileInfo | None]:
        """Return this directory's entries by name, with None for a subdirectory, or {} if it does not exist."""
        try:
            entries = self.fs.ls(self.path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        listing: dict[str, FileInfo | None] = {}
        for details in entries:
            path = details["name"].rstrip("/")
            if path == self.path:
                continue
            if details["type"] == "link":
                info = self.with_path(path).get_info()
            else:
                info = parse_file_info(details) if details["type"] == "file" else None
            listing[posixpath.basename(path)] = info
        return listing

    @property
    def _has_prefix_listing(self) -> bool:
        """Whether the store lists a whole tree in one request. Otherwise fsspec walks it and suppresses errors."""
        cls = self._filesystem_spec[0]
        return getattr(cls, "_find", AsyncFileSystem._find) is not AsyncFileSystem._find

    def list_files(self) -> dict[str, FileInfo]:
        """Return all files under this directory by relative path. Raise `OSError` if a directory cannot be listed."""
        if self._has_prefix_listing:
            entries = self._call_filesystem("find", self.path, detail=True)
            prefix = self.path + "/"
            file_paths = (path for path in entries if path.startswith(prefix) and not path.endswith("/"))
            return {path.removeprefix(prefix): parse_file_info(entries[path]) for path in file_paths}
        files = {}
        for name, info in self.list_directory().items():
            if info:
                files[name] = info
            else:
                files.update(
                    {f"{name}/{subpath}": file_info for subpath, file_info in (self / name).list_files().items()}
                )
        return files

    def glob(self) -> dict[str, FileInfo | None]:
        """Return the paths that match this path as a pattern, each with the result that `get_info` would have."""
        # A prefix that is an existing directory is literal, even if its name contains glob characters.
        root = self.parent
        while glob.has_magic(root.path) and not root.is_directory():
            root = root.parent
        relative_pattern = self.path.removeprefix(root.path)
        if self._has_prefix_listing:
            matches = self._call_filesystem("glob", glob.escape(root.path) + relative_pattern, detail=True)
            return {
                path: parse_file_info(details) if details["type"] == "file" else None
                for path, details in matches.items()
            }
        return dict(root._iter_matches(relative_pattern.strip("/").split("/")))

    @retry_transient_errors
    def _call_filesystem(self, method: str, *args: Any, **options: Any) -> Any:
        return getattr(self.fs, method)(*args, **options)

    def _iter_matches(self, patterns: list[str]) -> Iterator[tuple[str, FileInfo | None]]:
        """Yield the entries under this directory that match `patterns`, one per level. Wildcards skip dotfiles."""
        pattern, *rest = patterns
        if rest and not glob.has_magic(pattern):
            yield from (self / pattern)._iter_matches(rest)
            return
        if pattern == "**":
            yield from self._iter_matches(rest or ["*"])
        for name, info in self.list_directory().items():
            if not fnmatchcase(name, pattern) or (name.startswith(".") and not pattern.startswith(".")):
                continue
            if pattern == "**":
                if info is None:
                    yield from (self / name)._iter_matches(patterns)
            elif not rest:
                yield (self / name).path, info
            elif info is None:
                yield from (self / name)._iter_matches(rest)

    def open(self, *, seekable: bool = True) -> IO[bytes]:
        if self.is_http:
            return cast(
                IO[bytes],
                self._call_filesystem("open", self.path, "rb", block_size=_READ_AHEAD_BYTES if seekable else 0),
            )
        if (info := self.get_info()) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.url)
        return io.BufferedReader(RangeReader(self.read, info.size), _READ_AHEAD_BYTES)

    @retry_transient_errors
    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        return self.fs.cat_file(self.path, start=start, end=stop)  # type: ignore[no-any-return]

    @contextmanager
    def create(self, *, exclusive: bool = False, durable: bool = True) -> Iterator[IO[bytes]]:
        """Yield a file to write, which is published atomically on exit, or discarded if the block raises.

        If `exclusive` is true, the first writer wins and later writers get `FileExistsError`.
        """
        # An fsspec file commits even partial data when it is closed, so buffer all data locally and then upload it.
        with tempfile.NamedTemporaryFile(prefix="mrflow-") as buffer:
            yield buffer.file
            buffer.flush()
            self.parent.make_directory()
            self._upload_file(buffer.name, exclusive)

    @retry_transient_errors
    def _upload_file(self, source: str, exclusive: bool) -> None:
        options: dict[str, Any] = {"mode": "create"} if exclusive else {}
        size = os.path.getsize(source)
        if "s3" in self.fs.protocol:  # By default s3fs holds ten chunks of 50 MiB in memory.
            chunk_bytes = max(_UPLOAD_CHUNK_BYTES, math.ceil(size / _MAX_UPLOAD_CHUNKS))
            options |= {"chunksize": chunk_bytes, "max_concurrency": max(1, _UPLOAD_BUFFER_BYTES // chunk_bytes)}
        try:
            with _large_upload_slots if size > _MAX_SMALL_UPLOAD_BYTES else nullcontext():
                self.fs.put_file(source, self.path, **options)
        except Exception as error:
            # s3fs recognizes only AWS's wording of a failed precondition. The file may have been deleted since.
            is_rejected = HTTPStatus.PRECONDITION_FAILED in map(get_http_status, [error, error.__cause__])
            if exclusive and (is_rejected or (isinstance(error, OSError) and self.get_info())):
                raise FileExistsError(self.url) from None
            raise

    def write(self, data: bytes, *, exclusive: bool = False, durable: bool = True) -> None:
        with self.create(exclusive=exclusive, durable=durable) as file:
            file.write(data)

    def copy_to(self, target: Location) -> None:
        # adlfs copies asynchronously, and returns before the copy is complete.
        if self.has_same_filesystem(target) and not self._prefix.startswith(_AZURE_PREFIXES):
            target.parent.make_directory()
            self._call_filesystem("cp_file", self.path, target.path)
        else:
            self.stream_to(target)

    def stream_to(self, target: Location) -> None:
        with self.open() as source, target.create() as sink:
            shutil.copyfileobj(source, sink, 1 << 20)

    def move_to(self, target: Location) -> None:
        self.copy_to(target)
        self.remove()

    @retry_transient_errors
    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def remove_empty_parents(self, paths: Iterable[str]) -> None:
        """Remove the subdirectories that are empty after the removal of the files at the relative `paths`."""
        for directory in sorted(set(map(posixpath.dirname, paths)), reverse=True):
            while directory:
                (self / directory).remove_if_empty()
                directory = posixpath.dirname(directory)

    def make_private_directory(self) -> None:
        """Create this directory with owner-only permissions, if the filesystem has directories and owners."""

    def remove_if_empty(self) -> None:
        """Remove this directory if it is empty and the filesystem has directories."""

    def sync_directory(self) -> None:
        """Make the renames and removals in this directory durable."""

    @retry_transient_errors
    def make_directory(self) -> None:
        # Object stores have no directories, and `makedirs` would create a mistyped bucket.
        if not self._filesystem_spec[0].async_impl:
            self.fs.makedirs(self.path, exist_ok=True)


def parse_file_info(details: Mapping[str, Any]) -> FileInfo:
    """Return the file metadata in `details`, an entry of an fsspec listing."""
    etag = str(details.get("ETag") or details.get("etag") or "")
    etag = "" if len(etag) > 16 and _PLACEHOLDER_ETAG.fullmatch(etag) else etag
    modified_time = next((details[name] for name in _TIME_FIELDS if details.get(name)), "")
    size = -1 if details.get("size") is None else int(details["size"])
    version = etag.strip('"') or modified_time  # adlfs quotes the ETag in only some responses.
    version_token = f"{size}:{version}" if etag or modified_time else ""
    azure_encoding = (details.get("content_settings") or {}).get("content_encoding")
    encoding = details.get("contentEncoding") or azure_encoding or ""
    return FileInfo(
        size,
        version_token,
        _parse_timestamp(modified_time),
        etag,
        "" if encoding == "identity" else encoding,
        content_token=version_token,
    )


def _parse_timestamp(timestamp: Any) -> float:
    """Return a store's modification `timestamp` as seconds since the epoch, or 0 if it cannot be parsed."""
    if isinstance(timestamp, int | float):
        return float(timestamp)
    try:
        if isinstance(timestamp, str):
            is_ftp_time = timestamp.isdigit()
            timestamp = (
                dt.datetime.strptime(timestamp + "Z", "%Y%m%d%H%M%S%z")
                if is_ftp_time
                else parsedate_to_datetime(timestamp)
            )
        return float(timestamp.timestamp())
    except ValueError:
        return 0.0
