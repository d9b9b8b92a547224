"""Functions that create a `Dataset` from files or from a sequence."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, Unpack, overload

import luigi

from mrflow.api.dataset import Dataset
from mrflow.api.input_staging import stage_input
from mrflow.api.reader_options import (
    CsvOptions,
    JsonlOptions,
    ParquetOptions,
    TextOptions,
    build_reader_options,
    expects_header,
)
from mrflow.api.validation import get_call_site, make_usage_error, validate_integer
from mrflow.batch.base import get_even_span
from mrflow.errors import InputError
from mrflow.filesystem.path import Location
from mrflow.filesystem.urls import parse_location
from mrflow.fingerprint.closure_cache import LARGE_PICKLE_BYTES
from mrflow.fingerprint.hasher import compute_shallow_digest
from mrflow.fingerprint.serialized_function import SerializedFunction, hash_unordered
from mrflow.formats import create_reader
from mrflow.formats.compression import detect_codec
from mrflow.formats.output_reader import get_reader_options
from mrflow.plan import physical as ops
from mrflow.plan.partitioner import Partitioner
from mrflow.plan.sources import FileListing, FileSource, ItemSource
from mrflow.tasks.outputs import TableTarget
from mrflow.tasks.targets import DatasetTarget, get_target_location, has_passthrough_format

T = TypeVar("T")
Path = str | os.PathLike[str] | luigi.Target
Paths = Path | Iterable[Any]
StorageOptions = Mapping[str, Any] | None
_MAX_DEFAULT_PARTITIONS = 8


@dataclass
class InMemoryInput:
    """A test double for an input target. Every reader and scan function returns `records` for it."""

    records: Any  # A list or, for a table, a DataFrame.


def from_sequence(items: Iterable[T], partitions: int | None = None) -> Dataset[T]:
    """Return a dataset of `items`, which are in the driver's memory.

    `partitions` defaults to the number of items, up to 8. With n items and k partitions, partition i contains
    `items[i*n//k:(i+1)*n//k]`.
    """
    if hasattr(items, "itertuples"):
        raise make_usage_error(
            "items is a DataFrame, and iterating over it yields its column names. Pass frame.to_dict('records')."
        )
    if isinstance(items, set | frozenset):  # A set's iteration order differs between processes.
        items = sorted(items, key=compute_shallow_digest)
    sequence = items if isinstance(items, range) else list(items)
    if partitions is None:
        partitions = max(1, min(_MAX_DEFAULT_PARTITIONS, len(sequence)))
    count = validate_integer("partitions", partitions)
    slices = [
        SerializedFunction.from_value(sequence[slice(*get_even_span(len(sequence), index, count))], get_call_site())
        for index in range(count)
    ]
    is_small = sum(len(serialized_slice.pickled) for serialized_slice in slices) <= LARGE_PICKLE_BYTES
    source = ItemSource(slices, hash_unordered((sequence, count), "") if is_small else "")
    return Dataset(ops.ReadItems(call=get_call_site(), items=source))


@overload
def read_text(
    paths: Paths,
    *,
    include_path: Literal[False] = False,
    storage_options: StorageOptions = None,
    **options: Unpack[TextOptions],
) -> Dataset[str]: ...
@overload
def read_text(
    paths: Paths, *, include_path: Literal[True], storage_options: StorageOptions = None, **options: Unpack[TextOptions]
) -> Dataset[tuple[str, str]]: ...
def read_text(
    paths: Paths, *, include_path: bool = False, storage_options: StorageOptions = None, **options: Unpack[TextOptions]
) -> Dataset[Any]:
    """Return a dataset of the lines of text files, without their line terminators.

    `paths` is a path, directory, glob, URL or Luigi file target, or a list of them. If `include_path` is true, the
    records are `(path, record)` pairs. `storage_options` is passed to fsspec.
    """
    return _read_paths("text", paths, build_reader_options(TextOptions, options), include_path, storage_options)


def read_csv(
    paths: Paths, *, include_path: bool = False, storage_options: StorageOptions = None, **options: Unpack[CsvOptions]
) -> Dataset[Any]:
    """Return a dataset of the rows of CSV files, as dicts whose values are strings unless `types` converts them.

    With `header=False` and no `names`, the rows are tuples. The other parameters are as for `read_text`.
    """
    return _read_paths("csv", paths, build_reader_options(CsvOptions, options), include_path, storage_options)


def read_jsonl(
    paths: Paths, *, include_path: bool = False, storage_options: StorageOptions = None, **options: Unpack[JsonlOptions]
) -> Dataset[Any]:
    """Return a dataset of the JSON value on each non-blank line. The parameters are as for `read_text`."""
    return _read_paths("jsonl", paths, build_reader_options(JsonlOptions, options), include_path, storage_options)


def read_parquet(
    paths: Paths,
    *,
    include_path: bool = False,
    storage_options: StorageOptions = None,
    **options: Unpack[ParquetOptions],
) -> Dataset[Any]:
    """Return a dataset of the rows of Parquet files, as dicts. The parameters are as for `read_text`."""
    return _read_paths("parquet", paths, build_reader_options(ParquetOptions, options), include_path, storage_options)


def read_files(
    paths: Paths, binary: bool = False, *, storage_options: StorageOptions = None, **options: Unpack[TextOptions]
) -> Dataset[tuple[str, Any]]:
    """Return a dataset of one `(path, content)` pair per file.

    The content is decompressed text or, if `binary` is true, the raw stored bytes. The other parameters are as for
    `read_text`.
    """
    if not isinstance(binary, bool):
        raise make_usage_error(
            f"binary={binary!r} must be True or False. The split_size setting determines the partition count."
        )
    reader_options = {"binary": binary} | build_reader_options(TextOptions, options)
    path_list = flatten_paths(paths)
    if all(isinstance(path, InMemoryInput) for path in path_list):
        return _create_in_memory_dataset(path_list, include_path=False)
    listings = create_listings(path_list, None, False, storage_options)
    return _create_file_dataset("whole", listings, reader_options, include_path=True)


def read(paths: Paths, *, include_path: bool = False, storage_options: StorageOptions = None) -> Dataset[Any]:
    """Return a dataset of the records in the job outputs at `paths`, in any format.

    A partitioned output in the `records` format retains its partitioner. The parameters are as for `read_text`.
    """
    return union_datasets([_read_output(path, include_path, storage_options) for path in flatten_paths(paths)])


def union_datasets(datasets: Sequence[Dataset[T]]) -> Dataset[T]:
    """Return the union of `datasets`. A single dataset is returned unchanged, and so retains its partitioner."""
    first, *rest = datasets
    return first.union(*rest) if rest else first


def _read_output(path: Any, include_path: bool, storage_options: StorageOptions) -> Dataset[Any]:
    if isinstance(path, InMemoryInput):
        return _create_in_memory_dataset([path], include_path)
    listing = FileListing(_resolve_input_location(path, storage_options))
    manifest = listing.manifest
    if manifest is None and not isinstance(path, DatasetTarget):
        raise InputError(
            f"{get_call_site()}: {listing.pattern} has no manifest, so it is not a job's output. "
            "Use read_text, read_csv, read_jsonl or read_parquet."
        )
    format = manifest.format if manifest else path.format
    if manifest and manifest.bucket_count and not manifest.table_schema and not include_path:
        partitioner = Partitioner("hash", manifest.bucket_count, manifest.partition_count)
        source = FileSource([listing], create_reader(format, {}))
        return Dataset(ops.ReadBuckets(call=get_call_site(), partitioner=partitioner, files=source))
    return _create_file_dataset(format, [listing], get_reader_options(format, manifest), include_path)


def _read_paths(
    format: str, paths: Paths, options: dict[str, Any], include_path: bool, storage_options: StorageOptions
) -> Dataset[Any]:
    path_list = flatten_paths(paths)
    if all(isinstance(path, InMemoryInput) for path in path_list):
        return _create_in_memory_dataset(path_list, include_path)
    listings = create_listings(path_list, format, expects_header(options), storage_options)
    return _create_file_dataset(format, listings, options, include_path, include_ancestor_partitions=format != "text")


def create_listings(
    paths: list[Any], format: str | None, header: bool, storage_options: StorageOptions
) -> list[FileListing]:
    """Return one listing per path. Raise `UsageError` if a job's output conflicts with `format` or `header`."""
    for target in (path for path in paths if isinstance(path, DatasetTarget)):
        if format and target.format != format and {target.format, format} & {"records", "parquet"}:
            raise make_usage_error(
                f"{target} has the format {target.format!r}. Use mrflow.read, or mrflow.scan for a table."
            )
    listings = [FileListing(_resolve_input_location(path, storage_options)) for path in paths]
    for listing in listings if header else ():
        if (
            (manifest := listing.manifest)
            and not manifest.has_header
            and any(part.record_count for part in manifest.parts)
        ):
            raise make_usage_error(
                f"{listing.pattern} was written with no header. Pass header=False, or use mrflow.read."
            )
    return listings


def _create_file_dataset(
    format: str,
    listings: list[FileListing],
    options: dict[str, Any],
    include_path: bool,
    include_ancestor_partitions: bool = False,
) -> Dataset[Any]:
    source = FileSource(listings, create_reader(format, options), include_path, include_ancestor_partitions)
    call_site = get_call_site()
    return Dataset(
        ops.ReadFiles(
            call=call_site,
            files=source,
            format=format,
            options=SerializedFunction.from_value(options, call_site),
            include_path=include_path,
        )
    )


def _create_in_memory_dataset(inputs: list[InMemoryInput], include_path: bool) -> Dataset[Any]:
    records = [record for test_input in inputs for record in _require_record_list(test_input.records)]
    return from_sequence([("memory", record) for record in records] if include_path else records, 1)


def _require_record_list(records: Any) -> list[Any]:
    if not isinstance(records, list):
        raise make_usage_error(
            "the test input is a DataFrame, which only the scan functions accept. Pass a list of records."
        )
    return records


def flatten_paths(paths: Any) -> list[Any]:
    path_list: list[Any] = luigi.task.flatten(paths)
    if not path_list:
        raise make_usage_error("paths is empty. If it comes from self.input(), define requires() on the job.")
    # Every task that writes to a shared table has that table as its output, so deduplicate it.
    shared_tables = {
        path.path: path
        for path in path_list
        if isinstance(path, TableTarget) or (isinstance(path, DatasetTarget) and path.replace == "partitions")
    }
    return [path for path in path_list if getattr(path, "path", None) not in shared_tables] + list(
        shared_tables.values()
    )


def _resolve_input_location(path: Any, storage_options: StorageOptions) -> Location:
    if isinstance(path, str | os.PathLike):
        return parse_location(path, storage_options)
    if isinstance(path, TableTarget):
        raise make_usage_error(f"{path!r} is a table. Read it with mrflow.scan(...), or mrflow.scan(...).rows().")
    if not isinstance(path, luigi.target.FileSystemTarget):
        raise make_usage_error(
            f"expected a path, URL or Luigi file target, got {type(path).__name__}. For a task, pass its output()."
        )
    location = get_target_location(path, storage_options)
    if location and (has_passthrough_format(path) or detect_codec(location.name)):
        return location
    return stage_input(path)
