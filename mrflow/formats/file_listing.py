"""Resolution of a file path, directory or glob to a list of data files."""

from __future__ import annotations

import glob
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO

from mrflow.errors import InputError, MissingInputError, UnreadableInputError, redact_credentials
from mrflow.filesystem.local import BROKEN_LINK, LocalLocation
from mrflow.filesystem.path import FileInfo, Location
from mrflow.formats import hive_partitioning
from mrflow.formats.compression import detect_codec, detect_unsupported_codec, is_corruption_error, open_decompressor
from mrflow.storage.artifacts import compute_checksum
from mrflow.storage.manifest import (
    MANIFEST_NAME,
    SUCCESS_NAME,
    TASK_OUTPUTS_DIRECTORY,
    Manifest,
    get_table_path,
    parse_task_output_id,
)
from mrflow.storage.metadata_files import escape_surrogates, load_document

# A glob skips known marker and metadata files, but not a name like `_abc.py`.
_MARKER_PATTERN = re.compile(
    r"(^|/)(\.|_(SUCCESS|mrflow|temporary|(common_|spark_)?metadata|(started|committed)_(vacuum)?\d+"
    r"|(counters|mrflow)\.json|([^/]*_)?bad_records\.jsonl)(/|$))"
)
# A directory listing skips every name that Hadoop treats as hidden.
_HIDDEN_PATTERN = re.compile(r"(^|/)(\.|_[^/=]*(/|$))")
_PARTIAL_COPY_PATTERN = re.compile(r"(\._COPYING_|\.crdownload|\.filepart|-luigi-tmp-\d+|_\$folder\$)(/|$)")
# These table formats retain deleted rows in their data files. Only the transaction log lists the current files.
_TRANSACTION_LOG_PATTERNS = {
    "a Delta table": re.compile(r"(^|/)_delta_log/"),
    "a Hudi table": re.compile(r"(^|/)\.hoodie/"),
    "an Iceberg table": re.compile(r"(^|/)metadata/snap-[^/]+\.avro$"),
}
_MAX_LISTING_ATTEMPTS = 5


@dataclass
class InputFile:
    location: Location
    info: FileInfo
    partition_values: hive_partitioning.PartitionValues = field(default_factory=list)  # From its directory names.
    digest: str = ""  # The content digest, set during planning.
    compression: str | None = None  # The reader's `compression` option, which overrides the file extension.
    typed_partition_columns: tuple[str, ...] = ()  # The partition columns whose types a manifest records.

    def set_typed_partition_values(self, values: hive_partitioning.PartitionValues) -> InputFile:
        self.partition_values, self.typed_partition_columns = values, tuple(column for column, _, _ in values)
        return self

    @property
    def codec(self) -> str | None:
        return None if self.compression == "none" else self.compression or detect_codec(self.location.name)

    @property
    def is_seekable(self) -> bool:
        return self.codec is None and self.location.is_seekable

    @property
    def display_name(self) -> str:
        return format_location(self.location)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file as a stream of decompressed bytes."""
        if re.search(r"\.(tar(\.\w+)?|tgz)$", self.location.name, re.IGNORECASE):
            raise InputError(
                f"{self.display_name} is a tar archive. "
                f"Read its members with tar://*::{self.display_name}, or extract it."
            )
        if not self.compression and (codec := detect_unsupported_codec(self.location.name)):
            raise InputError(
                f"{self.display_name} is compressed with {codec}, which mrflow cannot read. Write it with gzip or "
                "zstd, or decompress it first, for example with `hadoop fs -text`."
            )
        try:
            if self.codec and self.info.size == 0:
                raise EOFError("the file is empty")
            with (
                self.location.open(seekable=self.codec == "zip") as raw_stream,
                open_decompressor(raw_stream, self.codec) as stream,
            ):
                yield stream
        except FileNotFoundError:
            raise self._make_changed_error() from None
        except Exception as error:
            if self.codec is None or not is_corruption_error(error):
                raise
            lz4_hint = " Hadoop's lz4 codec is a different format, which mrflow cannot read." * (self.codec == "lz4")
            raise InputError(
                f"{self.display_name} is not a valid {self.codec} file: {error}. Download or generate it again, or "
                f"specify its actual codec with compression=.{lz4_hint}"
            ) from None

    def include_ancestor_partitions(self) -> InputFile:
        """Return this file with the partition values of the directories above the listed path added.

        The working directory and its ancestors are ignored.
        """
        path = self.location.path.partition("?")[0] if self.location.is_http else self.location.path
        path = path.removeprefix(os.getcwd() + "/")
        if "=" not in path:
            return self
        existing_columns = {column for column, _, _ in self.partition_values}
        ancestor_values = [
            (column, type_name, text)
            for column, type_name, text in hive_partitioning.parse_partition_path(posixpath.dirname(path))
            if column and column not in existing_columns
        ]
        return replace(self, partition_values=ancestor_values + self.partition_values) if ancestor_values else self

    def raise_if_file_changed(self) -> None:
        """Raise `InputError` if the file has changed since planning, so that no result mixes two versions of it."""
        current_info = self.location.get_info()
        if current_info is None or (
            current_info.version_token != self.info.version_token and compute_checksum(self.location) != self.digest
        ):
            raise self._make_changed_error()

    def _make_changed_error(self) -> InputError:
        return InputError(
            f"{self.display_name} was modified or deleted while the job read it, or this worker cannot access it. "
            "Run the same command again when the file is stable and accessible to all workers."
        )


def format_location(location: Location) -> str:
    """Format `location` for messages, relative to the working directory if it is inside that directory."""
    return escape_surrogates(location.url.removeprefix(os.getcwd() + "/"))


def list_files(pattern: Location) -> list[InputFile]:
    """Return the files of `pattern` (a file, directory or glob), sorted by path. An existing path is never a glob."""
    with wrap_input_errors(pattern):
        files = _list_consistent_files(pattern)
        if not files and not find_manifest(pattern):
            raise MissingInputError(pattern.url)
    for file in files:
        if file.info is BROKEN_LINK:
            raise UnreadableInputError(
                f"Input path {file.display_name} is a broken symbolic link. Restore its target or delete the link."
            )
        if file.info.encoding:
            raise UnreadableInputError(
                f"{file.display_name} is stored with Content-Encoding: {file.info.encoding}, so its listed size "
                "differs from its downloaded size. Remove that header, and add the extension .gz if it is compressed."
            )
    return files


@contextmanager
def wrap_input_errors(location: Location) -> Iterator[None]:
    """Convert I/O and corruption errors from listing or checking `location` to `UnreadableInputError`."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError) and not is_corruption_error(error):
            raise
        raise UnreadableInputError(
            f"Cannot check the input {format_location(location)}: "
            f"{redact_credentials(str(error)) or type(error).__name__}. "
            "Restore the file or access to it, and run the same command."
        ) from None


def find_manifest(directory: Location) -> Manifest | None:
    """Return the manifest of `directory`, or None if no job wrote it.

    For a table that several tasks write, return the manifest of the first task that has parts.
    """
    if directory.is_http or directory.get_info():
        return None
    if manifest := load_document(directory / MANIFEST_NAME, Manifest):
        return manifest
    for task_output_id in sorted((directory / TASK_OUTPUTS_DIRECTORY).list_directory()):
        manifest = (
            load_document(directory / TASK_OUTPUTS_DIRECTORY / task_output_id / MANIFEST_NAME, Manifest) or manifest
        )
        if manifest and manifest.parts:
            break
    return manifest


def _list_consistent_files(pattern: Location) -> list[InputFile]:
    """List the files of `pattern`, retrying until no task has replaced its parts during the listing."""
    files = _find_files(pattern)
    for _ in range(_MAX_LISTING_ATTEMPTS):
        table_roots = {_get_table_root(file.location.path) for file in files if file.location.name.startswith("part-")}
        if not pattern.is_http:
            pattern.parallel_map(_validate_table_root, map(pattern.with_path, sorted(table_roots)))
        metadata_directories = {_get_task_metadata_directory(file) for file in files} - {""}
        if not metadata_directories:
            return files
        _validate_task_outputs(pattern, files, metadata_directories)
        relisted_files = _find_files(pattern)
        comparable_files = [
            file for file in relisted_files if _get_task_metadata_directory(file) in metadata_directories | {""}
        ]
        if _get_version_tokens(files) == _get_version_tokens(comparable_files):
            return files
        files = relisted_files
    raise InputError(
        f"{format_location(pattern)} was modified during each of {_MAX_LISTING_ATTEMPTS} attempts to list it. "
        "Run the same command when it is stable."
    )


def _get_version_tokens(files: list[InputFile]) -> list[tuple[str, str]]:
    return [(file.location.path, file.info.content_token) for file in files]


def _get_task_metadata_directory(file: InputFile) -> str:
    """Return the metadata directory of the task that wrote `file` to a shared table, or "" for any other file."""
    task_output_id = parse_task_output_id(file.location.path)
    return (
        f"{get_table_path(file.location.path, task_output_id)}/{TASK_OUTPUTS_DIRECTORY}/{task_output_id}"
        if task_output_id
        else ""
    )


def _validate_task_outputs(pattern: Location, files: list[InputFile], metadata_directories: set[str]) -> None:
    """Raise if a task with a part in `files` is incomplete. Copy typed partition values from its manifest."""
    files_by_path = {file.location.path: file for file in files}

    def validate_task_output(metadata_directory: Location) -> None:
        table, manifest = metadata_directory.parent.parent, load_document(metadata_directory / MANIFEST_NAME, Manifest)
        if (
            manifest is None and not metadata_directory.parent.is_directory()
        ):  # The parts were copied out of their table.
            return
        parts = {(table / part.path).path: part for part in manifest.parts} if manifest else {}
        missing_paths = [path for path in parts if path.startswith(pattern.path + "/") and path not in files_by_path]
        if manifest is None or missing_paths or not (metadata_directory / SUCCESS_NAME).get_info():
            task_name = manifest.display_name if manifest else "a task"
            raise InputError(
                f"{format_location(table)} contains an incomplete or corrupt output of {task_name}. Run that task."
            )
        for path in parts.keys() & files_by_path.keys():
            files_by_path[path].set_typed_partition_values(parts[path].partition_values)

    pattern.parallel_map(validate_task_output, map(pattern.with_path, sorted(metadata_directories)))


def _find_files(pattern: Location) -> list[InputFile]:
    info = pattern.get_info()
    if pattern.is_http or (info and (info.size or isinstance(pattern, LocalLocation))):
        return [InputFile(pattern, info)] if info else []
    # In an object store, an empty object can have the same key as a directory.
    if files := _list_directory_files(pattern):
        return files
    if info:
        return [InputFile(pattern, info)]
    return _list_glob_files(pattern) if glob.has_magic(pattern.path) and not find_manifest(pattern) else []


def _list_directory_files(directory: Location) -> list[InputFile]:
    entries = directory.list_files()
    if MANIFEST_NAME in entries:
        return _list_output_files(directory, entries)
    for table_format, log_pattern in _TRANSACTION_LOG_PATTERNS.items():
        if any(map(log_pattern.search, entries)):
            raise _make_table_format_error(directory, table_format)
    names = sorted(
        name for name in entries if not _HIDDEN_PATTERN.search(name) and not _PARTIAL_COPY_PATTERN.search(name)
    )
    for subdirectory in (posixpath.dirname(name) for name in entries if name.endswith(f"/{MANIFEST_NAME}")):
        if f"{subdirectory}/{SUCCESS_NAME}" not in entries and not _HIDDEN_PATTERN.search(subdirectory):
            raise _make_incomplete_output_error(directory / subdirectory)
    return [
        InputFile(directory / name, entries[name], hive_partitioning.parse_partition_path(posixpath.dirname(name)))
        for name in names
    ]


def _list_output_files(directory: Location, entries: dict[str, FileInfo]) -> list[InputFile]:
    manifest = load_document(directory / MANIFEST_NAME, Manifest)
    if manifest is None or SUCCESS_NAME not in entries or any(part.path not in entries for part in manifest.parts):
        raise _make_incomplete_output_error(directory)
    return [
        InputFile(directory / part.path, entries[part.path]).set_typed_partition_values(part.partition_values)
        for part in manifest.parts
    ]


def _list_glob_files(pattern: Location) -> list[InputFile]:
    prefix_length = len(posixpath.dirname(re.split(r"[*?[]", pattern.path)[0]))
    exclusions = [
        regex for regex in (_MARKER_PATTERN, _PARTIAL_COPY_PATTERN) if not regex.search(pattern.path[prefix_length:])
    ]
    files: dict[str, InputFile] = {}
    for path, info in sorted(pattern.glob().items()):
        if any(regex.search(path[prefix_length:]) for regex in exclusions):
            continue
        for file in (
            [InputFile(pattern.with_path(path), info)] if info else _list_directory_files(pattern.with_path(path))
        ):
            path_values = hive_partitioning.parse_partition_path(posixpath.dirname(file.location.path[prefix_length:]))
            file.partition_values = (
                file.partition_values if len(file.partition_values) >= len(path_values) else path_values
            )
            files.setdefault(file.location.path, file)
    return list(files.values())


def _get_table_root(path: str) -> str:
    """Return the directory of `path` without its trailing `column=value` components."""
    return re.sub(r"(/[^/]*=[^/]*)+$", "", posixpath.dirname(path))


def _validate_table_root(directory: Location) -> None:
    """Raise if `directory` is an incomplete output or a Delta table, whose parts a glob or path list could select."""
    if (directory / MANIFEST_NAME).get_info() and not (directory / SUCCESS_NAME).get_info():
        raise _make_incomplete_output_error(directory)
    if (directory / "_delta_log").is_directory():
        raise _make_table_format_error(directory, "a Delta table")


def _make_incomplete_output_error(directory: Location) -> InputError:
    return InputError(f"{format_location(directory)} is an incomplete or corrupt output. Run the job that writes it.")


def _make_table_format_error(directory: Location, table_format: str) -> InputError:
    return UnreadableInputError(
        f"{format_location(directory)} contains {table_format}, whose data files include deleted rows. "
        "Read a Delta table with mrflow.scan_delta, and an Iceberg table with mrflow.scan_iceberg."
    )
