"""The Parquet reader, which returns each row as a dict."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from mrflow.batch.base import SourceLocation
from mrflow.batch.row_batch import MAX_BATCH_RECORDS, RowBatch
from mrflow.errors import InputError
from mrflow.formats.base import Reader, ReadOptions
from mrflow.formats.file_listing import InputFile
from mrflow.formats.parquet.schema_cache import load_schemas
from mrflow.formats.record_conversion import transpose_to_dicts
from mrflow.formats.splits import Split
from mrflow.formats.types.casting import iter_leaf_arrays, to_python_values

_MAGIC = b"PAR1"
_ARROW_ERRORS = (pa.ArrowException, *pa.ArrowException.__subclasses__())
_INT96_RANGE = range(-62_135_596_800_000, 253_402_300_800_000)  # The years 1 to 9999, in milliseconds.
_MAX_BATCH_CELLS = 8192  # Rows are built column by column, so a batch should fit in the CPU cache.


class _ParquetFile(pq.ParquetFile):  # type: ignore[misc]
    schema_arrow = cached_property(lambda self: self.reader.schema_arrow)  # pyarrow converts it on every access.


@contextmanager
def open_parquet_file(file: InputFile, **options: Any) -> Iterator[pq.ParquetFile]:
    with open_parquet_source(file) as create_decoder:
        yield create_decoder(**options)


@contextmanager
def open_parquet_source(file: InputFile) -> Iterator[Callable[..., pq.ParquetFile]]:
    """Open `file`, and yield a function from options to a decoder. Raise `InputError` if it is not valid Parquet.

    Spark's and Hive's INT96 timestamps are read as microseconds, because nanoseconds cover only the years 1677 to 2262.
    """
    try:
        with _open_seekable(file) as stream:
            yield partial(
                _ParquetFile,
                stream,
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",
            )
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None) or type(error) not in (OSError, *_ARROW_ERRORS):
            raise
        raise InputError(f"{file.display_name} {_describe_failure(file, error)}") from None


def _describe_failure(file: InputFile, error: Exception) -> str:
    if isinstance(error, pa.ArrowNotImplementedError):
        import polars as pl  # Only to name the column, which pyarrow does not.

        with _open_seekable(file) as stream, suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException):
            for name, dtype in pl.read_parquet_schema(stream).items():
                if "Int128" in str(dtype):
                    return f"has the column {name!r} of type {dtype}. Arrow has no such type. Write it as a decimal."
    return f"is not a valid Parquet file: {error}"


@contextmanager
def _open_seekable(file: InputFile) -> Iterator[IO[bytes]]:
    if file.codec:  # In a name such as df.parquet.gzip, the suffix usually names the internal column codec.
        with file.location.open(seekable=False) as stream:
            file = replace(file, compression="none") if stream.read(len(_MAGIC)) == _MAGIC else file
    if file.is_seekable:
        with file.location.open() as stream:
            yield stream
        return
    with tempfile.TemporaryFile(prefix="mrflow-") as local_copy:
        with file.open() as stream:
            shutil.copyfileobj(stream, local_copy)
        yield local_copy


def read_schemas(files: list[InputFile]) -> list[pa.Schema]:
    def read_schema(file: InputFile) -> pa.Schema:
        with open_parquet_file(file) as parquet_file:
            return parquet_file.schema_arrow.remove_metadata()

    return load_schemas(files, read_schema)


def get_leaf_indices(file: pq.ParquetFile) -> dict[str, int]:
    """Return the index of the column chunk of each column of `file` that is not nested."""
    # The path of the field `b` of a struct `a` is also "a.b", but its name is not.
    return {leaf.name: index for index, leaf in enumerate(file.schema) if leaf.path == leaf.name}


class RowGroup(NamedTuple):
    group_index: int
    first_row: int
    metadata: pq.RowGroupMetaData


def select_row_groups(file: pq.ParquetFile, split: Split) -> list[RowGroup]:
    """Return the row groups whose first row is in `split`, estimating byte offsets from a uniform row size."""
    all_groups, groups, first_row = list(map(file.metadata.row_group, range(file.num_row_groups))), [], 0
    row_count = sum(group.num_rows for group in all_groups)  # Some writers leave the file's own count at 0.
    for index, group in enumerate(all_groups):
        offset = split.file.info.size * first_row // max(1, row_count)
        if group.num_rows and offset >= split.start and (split.stop is None or offset < split.stop):
            groups.append(RowGroup(index, first_row, group))
        first_row += group.num_rows
    return groups


def decode_batches(
    file: pq.ParquetFile, split: Split, groups: list[RowGroup], names: list[str], batch_size: int
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield the columns `names` of the contiguous `groups` in batches, each with the index of its first row."""
    file_name, row_index = split.file.display_name, groups[0].first_row
    if len(set(file.schema_arrow.names)) < len(file.schema_arrow):
        raise InputError(f"{file_name} has duplicate column names: {file.schema_arrow.names}. Rename the duplicates.")
    group_indices = [group.group_index for group in groups]
    _validate_column_types(file, split.file, group_indices, names)
    try:
        for batch in file.iter_batches(batch_size, group_indices, names, use_threads=False):
            for name in (field.name for field in batch.schema if re.search(r"time\d\d\[", str(field.type))):
                if any(map(_has_end_of_day, iter_leaf_arrays(batch[name]))):
                    raise _make_column_error(split.file, name, "has the time 24:00:00, which is not a time of day")
            yield row_index, batch.select(names) if names else batch
            row_index += len(batch)
    except pa.ArrowInvalid:
        for name in names:  # pyarrow does not say which column failed.
            try:
                deque(file.iter_batches(batch_size, group_indices, [name], use_threads=False), maxlen=0)
            except pa.ArrowInvalid as error:
                raise _make_column_error(split.file, name, f"cannot be decoded ({error})") from None
        raise
    if row_index != (expected_end := groups[-1].first_row + groups[-1].metadata.num_rows):
        raise InputError(
            f"{file_name}: its pages end at row {row_index}, but its footer declares {expected_end} rows up to there. "
            "Write the file again."
        )


def _validate_column_types(file: pq.ParquetFile, source: InputFile, group_indices: list[int], names: list[str]) -> None:
    """Raise `InputError` if pyarrow would return the raw storage of one of `names`, or wrap its INT96 timestamps."""
    schema_text = str(file.schema)
    variant_names = re.findall(r"field_id=\S+ (.*) \(Variant", schema_text)
    int96_names = set()
    for leaf in file.schema if re.search("Variant|Interval|int96", schema_text) else ():
        name = leaf.path if leaf.path == leaf.name else leaf.path.partition(".")[0]
        if name in names and (leaf.converted_type == "INTERVAL" or set(leaf.path.split(".")) & set(variant_names)):
            raise _make_column_error(source, name, "has the type INTERVAL or VARIANT, which is not supported")
        if name in names and leaf.physical_type == "INT96":
            int96_names.add(name)
    for field in map(file.schema_arrow.field, names):
        if "pandas.period" in f"{field.type} {field.metadata}":
            raise _make_column_error(source, field.name, "has pandas' Period type, which is not supported")
    if not int96_names:
        return
    with open_parquet_file(source, coerce_int96_timestamp_unit="ms") as coarse_file:  # Milliseconds cannot overflow.
        for batch in coarse_file.iter_batches(row_groups=group_indices, columns=list(int96_names), use_threads=False):
            for name in int96_names:
                timestamps = (leaf for leaf in iter_leaf_arrays(batch[name]) if leaf.type == pa.timestamp("ms"))
                for milliseconds in (leaf.drop_null().view(pa.int64()).to_numpy() for leaf in timestamps):
                    if ((milliseconds < _INT96_RANGE.start) | (milliseconds >= _INT96_RANGE.stop)).any():
                        raise _make_column_error(source, name, "has an INT96 timestamp outside the years 1 to 9999")


def _has_end_of_day(leaf: pa.Array) -> bool:
    if not pa.types.is_time(leaf.type):
        return False
    return bool((leaf.drop_null().cast(pa.time64("ns")).view(pa.int64()).to_numpy() >= 86_400 * 10**9).any())


def _make_column_error(file: InputFile, name: str, reason: str) -> InputError:
    return InputError(f"{file.display_name}: column {name!r} {reason}. Omit it from columns=.")


class ParquetReader(Reader):
    def __init__(self, columns: Sequence[str] | None = None, types: Any = None, defaults: Any = None) -> None:
        self._set_columns(columns, types, defaults)

    def can_split(self, file: InputFile) -> bool:
        return file.is_seekable

    def _get_file_schemas(self, files: list[InputFile]) -> list[Mapping[str, Any]]:
        return [
            {name: schema.field(name).type for name in self.columns or schema.names if schema.names.count(name) == 1}
            for schema in dict.fromkeys(read_schemas(files))
        ]

    def read(self, split: Split, read_options: ReadOptions) -> Iterator[RowBatch]:
        with open_parquet_file(split.file) as file:
            names = self._select_columns(file, split)
            max_rows = max(512, min(MAX_BATCH_RECORDS, _MAX_BATCH_CELLS // max(1, len(names))))
            for group in select_row_groups(file, split):
                group_bytes = max(1, group.metadata.total_byte_size)
                batch_size = min(max_rows, read_options.batch_bytes * group.metadata.num_rows // group_bytes + 1)
                for first_row, batch in decode_batches(file, split, [group], names, batch_size):
                    records = transpose_to_dicts(
                        names, [_convert_column(batch, name, split.file) for name in names], len(batch)
                    )
                    origin = partial(_locate_record, split.file.display_name, first_row + 1, records)
                    yield self.convert_types(RowBatch(records, origin=origin), read_options)

    def _select_columns(self, file: pq.ParquetFile, split: Split) -> list[str]:
        names: list[str] = file.schema_arrow.names
        for name in [*(self.columns or ()), *filter(self.is_column_requested, self.types)]:
            if name not in names and name not in self.get_partition_values(split.file) and name not in self.defaults:
                raise InputError(
                    f"{split.file.display_name} has no column {name!r}. Its columns are {', '.join(names)}. "
                    "If only some files have the column, set its value in defaults=."
                )
        return names if self.columns is None else [name for name in self.columns if name in names]


def _convert_column(batch: pa.RecordBatch, name: str, file: InputFile) -> list[Any]:
    try:
        return to_python_values(batch[name])
    except (OverflowError, KeyError, TypeError, ValueError) as error:
        raise _make_column_error(file, name, f"has a value that Python cannot represent: {error}") from None


def _locate_record(file_name: str, first_row: int, records: list[Any], index: int) -> SourceLocation:
    return SourceLocation(file_name, first_row + index, records[index])
