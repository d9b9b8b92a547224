"""Luigi targets on any fsspec URL."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import luigi
import luigi.format
import luigi.target

from mrflow.commit import garbage_collection, output_committer
from mrflow.errors import MissingInputError, UsageError, redact_credentials
from mrflow.filesystem.path import Location
from mrflow.filesystem.urls import parse_location
from mrflow.formats import FORMATS, FORMATS_WITH_SCHEMAS, create_writer
from mrflow.formats.compression import detect_codec
from mrflow.formats.file_listing import find_manifest, list_files
from mrflow.formats.options import WriteOptions
from mrflow.formats.output_reader import read_output
from mrflow.stack_roles import StackRole
from mrflow.storage.manifest import MANIFEST_NAME, SUCCESS_NAME
from mrflow.storage.metadata_files import compute_digest
from mrflow.tasks.config import parse_size
from mrflow.tasks.filesystem import UrlAtomicFile, UrlFileSystem
from mrflow.tokens import fingerprint_token

STACK_ROLE = StackRole.STORAGE

Url = str | os.PathLike[str]
_FORMAT_BY_EXTENSION = {"csv": "csv", "tsv": "tsv", "parquet": "parquet"} | dict.fromkeys(
    ["json", "jsonl", "ndjson"], "jsonl"
)
_UNLIMITED_PART_SIZE = 1 << 62


class _UrlTarget(luigi.target.FileSystemTarget):
    def __init__(self, url: Url, storage_options: Mapping[str, Any] | None) -> None:
        super().__init__(os.fspath(url))
        self.storage_options = storage_options
        self._location: Location | None = None

    @property
    def location(self) -> Location:
        return self._location or parse_location(self.path, self.storage_options)

    @property
    def fs(self) -> UrlFileSystem:
        return UrlFileSystem(self.storage_options)

    def __str__(self) -> str:
        return redact_credentials(self.path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class FileTarget(_UrlTarget):
    """A Luigi target for one file at any fsspec URL.

    Writes are atomic: the file appears when it is closed, and does not appear if an exception is raised.

    Args:
        url: The path or fsspec URL of the file.
        format: `"csv"`, `"jsonl"` or `"parquet"` as the format in which a job writes the file, or a Luigi format such
            as `luigi.format.Gzip`. By default, a job infers the format from the file extension.
        compression: The codec of a Parquet file, as for `DatasetTarget`.
        schema: The columns that a job writes, as a dict of column name to dtype or as an Arrow schema. It requires
            CSV, JSON Lines or Parquet output.
        storage_options: Keyword arguments for the fsspec filesystem, such as credentials.
    """

    compression: str | None = None

    def __init__(
        self,
        url: Url,
        format: Any = None,
        *,
        schema: Any = None,
        compression: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(url, storage_options)
        if isinstance(format, str) and format not in FORMATS_WITH_SCHEMAS:
            raise UsageError(
                f"FileTarget does not support format={format!r}. Pass {', '.join(map(repr, FORMATS_WITH_SCHEMAS))} or "
                "a Luigi format such as luigi.format.Gzip, or use a DatasetTarget."
            )
        self.format, self.schema = format, schema
        if compression is not None:  # Fingerprints include the instance attributes, so the default is not one.
            self.compression = compression
            if (options := get_file_write_options(self)).format != "parquet":
                raise UsageError("compression= applies only to Parquet. Other files get the codec of their extension.")
            create_writer(options)

    @classmethod
    def from_location(cls, location: Location) -> FileTarget:
        target = cls(location.url)
        target._location = location
        return target

    def exists(self) -> bool:
        """Return True if a file or directory exists at the target's URL."""
        return self.location.get_info() is not None or self.location.is_directory()

    def open(self, mode: str = "r") -> Any:
        """Open the file for reading (`mode="r"`) or atomic writing (`mode="w"`). Append `b` to `mode` for bytes."""
        format = self.format
        if format is None or isinstance(format, str):
            format = luigi.format.Nop if "b" in mode or format == "parquet" else luigi.format.get_default_format()
        if mode.strip("bt") == "w":
            return format.pipe_writer(UrlAtomicFile(self.location))
        if mode.strip("bt") == "r":
            file: Any = self.location.open()
            return format.pipe_reader(luigi.format.FileWrapper(io.BufferedReader(file)))
        raise UsageError(f"FileTarget.open does not support mode={mode!r}. Use 'r' or 'w'.")


@fingerprint_token("PatternTarget")
class PatternTarget(FileTarget):
    """The output of `Files`. It exists if its pattern matches at least one file."""

    def exists(self) -> bool:
        try:
            return bool(list_files(self.location))
        except MissingInputError:
            return False


class DatasetTarget(_UrlTarget):
    """A Luigi target for a directory of `part-*` files, with `_SUCCESS` and `_counters.json`, at any fsspec URL.

    Args:
        url: The path or fsspec URL of the directory.
        format: The file format of the parts: `"text"`, `"tsv"`, `"csv"`, `"jsonl"`, `"parquet"` or `"records"`.
        compression: The codec: `"gzip"`, `"bz2"`, `"xz"`, `"zstd"`, `"lz4"` or `"zip"`. For Parquet: `"snappy"` (the
            default), `"gzip"`, `"zstd"`, `"lz4"`, `"brotli"` or `"none"`.
        partition_by: One or more columns to write as Hive-style `column=value` directories.
        single_file: Whether to write only one part, or one part per `partition_by` directory, on a single worker.
        schema: The columns of every part, as a dict of column name to dtype or as an Arrow schema. It requires the
            format `"csv"`, `"jsonl"` or `"parquet"`.
        part_size: The approximate size of each part, in bytes or as a string such as `"128MB"`. It cannot be combined
            with `single_file`.
        replace: The existing data that a job may replace. `"own"` allows only its own output, and `"all"` also
            allows another task's. With `"partitions"`, several tasks share one table, and each replaces only its own
            `partition_by` directories.
        storage_options: Keyword arguments for the fsspec filesystem, such as credentials.
    """

    def __init__(
        self,
        url: Url,
        format: str,
        compression: str | None = None,
        partition_by: str | Sequence[str] | None = None,
        single_file: bool = False,
        *,
        schema: Any = None,
        part_size: int | str | None = None,
        replace: Literal["own", "all", "partitions"] = "own",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(url, storage_options)
        if format not in FORMATS:
            raise UsageError(f"format={format!r} is not one of {', '.join(FORMATS)}.")
        if replace not in ("own", "all", "partitions"):
            raise UsageError(f"replace={replace!r} is not 'own', 'all' or 'partitions'.")
        self.format, self.single_file, self.replace = format, single_file, replace
        self.compression = "bz2" if compression == "bzip2" else compression
        self.partition_by = (partition_by,) if isinstance(partition_by, str) else tuple(partition_by or ())
        if self.partition_by and format in ("text", "tsv"):
            raise UsageError(
                f"partition_by requires named columns, but format={format!r} has none.  Use csv, jsonl or parquet."
            )
        if hidden_columns := [name for name in self.partition_by if name.startswith(("_", "."))]:
            raise UsageError(
                f"partition_by={hidden_columns[0]!r} starts with '_' or '.', so other tools skip its directories. "
                "Rename the column."
            )
        if replace == "partitions" and not self.partition_by:
            raise UsageError(
                "replace='partitions' requires partition_by, because each task owns separate partition directories."
            )
        if single_file and part_size is not None:
            raise UsageError(f"single_file=True and part_size={part_size!r} are mutually exclusive. Pass only one.")
        self.schema, self.part_size = schema, _parse_part_size(part_size)
        # Fingerprints include the names of a target's instance attributes, so renaming one reruns users' jobs.
        declared_schema = _serialize_declared_schema(schema, format, self.partition_by)
        self.layout = WriteOptions(
            format, self.compression, self.partition_by, declared_schema, bool(declared_schema), self.part_size
        )
        if compression is not None:
            create_writer(self.layout)

    def exists(self) -> bool:
        """Return True if the directory contains the `_SUCCESS` marker."""
        return (self.location / SUCCESS_NAME).get_info() is not None

    def read(self) -> Iterator[Any]:
        """Return an iterator over the records of all parts, in part order."""
        return read_output(self.location, self.format, find_manifest(self.location))

    def open(self, mode: str = "r") -> Any:
        """Raise `UsageError` for any `mode`, because a directory cannot be opened. Use `read` instead."""
        raise UsageError(
            f"{self} is a directory of part files, so it cannot be opened. "
            "Iterate over .read(), or write it with a Job."
        )

    def remove(self) -> None:
        """Delete the files that mrflow wrote. Raise `UsageError` if the target has `replace="partitions"`."""
        location = self.location
        if self.replace == "partitions":
            raise UsageError(
                f"{self} contains the output of many tasks. To recompute one of them, use `mrflow invalidate`. "
                "To remove them all, delete the directory."
            )
        owned_files = output_committer.OutputCommitter(location).list_owned_files()
        (location / SUCCESS_NAME).remove()
        garbage_collection.remove_files(location, owned_files - {MANIFEST_NAME})
        (location / MANIFEST_NAME).remove()
        location.remove_if_empty()


def _parse_part_size(part_size: object) -> int | None:
    with suppress(ValueError):
        if part_size is None or (size := parse_size(part_size)) > 0:
            return None if part_size is None else size
    raise UsageError(
        f"part_size={part_size!r} is invalid. Pass a positive size such as '128MB', '1GiB' or a number of bytes."
    )


def _serialize_declared_schema(schema: Any, format: str, partition_by: tuple[str, ...] = ()) -> str:
    if schema is None:
        return ""
    if format not in FORMATS_WITH_SCHEMAS:
        raise UsageError(f"schema= requires one of the formats {', '.join(FORMATS_WITH_SCHEMAS)}, not {format!r}.")
    # Imported here to save start-up time, because pyarrow is slow to import.
    from mrflow.formats.types.schemas import parse_declared_schema, serialize_schema

    declared_schema = parse_declared_schema(schema)
    if missing_columns := [name for name in partition_by if name not in declared_schema.names]:
        raise UsageError(
            f"partition_by names the column {missing_columns[0]!r}, which is not in schema=. Add it there."
        )
    if len(partition_by) == len(declared_schema):
        raise UsageError("schema= requires at least one column that is not in partition_by.")
    return serialize_schema(declared_schema)


def has_passthrough_format(target: Any) -> bool:
    """Return True if Luigi reads and writes the bytes of `target` unchanged, without a Luigi format such as gzip."""
    format = getattr(target, "format", None)
    return isinstance(format, str) or format in (None, luigi.format.Nop, luigi.format.Text, luigi.format.UTF8)


def get_file_write_options(target: Any) -> WriteOptions:
    """Return the options with which a job writes the single file `target`.

    The format is that of `target.format` or of the file extension, and otherwise the one of Luigi's `JobTask`.
    """
    name, target_format = target.path.lower(), getattr(target, "format", None)
    codec = detect_codec(name)
    extension = (name.rpartition(".")[0] if codec else name).rpartition(".")[2]
    format = target_format if isinstance(target_format, str) else _FORMAT_BY_EXTENSION.get(extension, "plain")
    declared_schema = _serialize_declared_schema(
        getattr(target, "schema", None) if isinstance(target, FileTarget) else None, format
    )
    if format == "plain":
        return WriteOptions(format)
    if format != "parquet" and not isinstance(target_format, str) and not declared_schema:
        format += "_file"
    compression = getattr(target, "compression", None) or (codec if has_passthrough_format(target) else None)
    return WriteOptions(format, compression, (), declared_schema, bool(declared_schema), part_size=_UNLIMITED_PART_SIZE)


class _PatternParameter(luigi.Parameter):
    """A URL parameter that serializes credentials as a digest, because Luigi displays and transmits parameters."""

    def normalize(self, x: Url) -> str:
        return os.fspath(x)

    def serialize(self, x: str) -> str:
        return x if redact_credentials(x) == x else f"{redact_credentials(x)} {compute_digest(x)[:8]}"


class Files(luigi.ExternalTask):
    """An external task for input files that another system creates. It is complete if `pattern` matches any file.

    Args:
        pattern: A file, directory or glob pattern, as a path or an fsspec URL.
        storage_options: Keyword arguments for the fsspec filesystem, such as credentials. They are private, and are
            not part of the task ID.
    """

    task_namespace = "mrflow"

    pattern = _PatternParameter()
    storage_options = luigi.OptionalDictParameter(
        default=None, positional=False, significant=False, visibility=luigi.parameter.ParameterVisibility.PRIVATE
    )

    def __init__(self, pattern: Url, *, storage_options: Mapping[str, Any] | None = None) -> None:
        super().__init__(pattern, storage_options=storage_options)

    def output(self) -> PatternTarget:
        """Return a target for the files that match `pattern`."""
        return PatternTarget(self.pattern, storage_options=luigi.freezing.recursively_unfreeze(self.storage_options))


def get_target_location(target: Any, storage_options: Mapping[str, Any] | None = None) -> Location | None:
    """Return the path of `target`, or None if fsspec cannot access it. `storage_options` override those of `target`."""
    if isinstance(target, _UrlTarget):
        return parse_location(target.path, storage_options or target.storage_options)
    if isinstance(target, luigi.LocalTarget):
        return parse_location(target.path)
    return None
