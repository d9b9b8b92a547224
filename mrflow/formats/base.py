"""The `Reader` and `Writer` interfaces that every format implements, and their options."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from mrflow.batch.base import SourceLocation
from mrflow.batch.pickling import are_immutable, take_snapshot
from mrflow.batch.row_batch import RowBatch
from mrflow.errors import InputError, OutputError, UsageError, is_transient_error, truncated_repr
from mrflow.formats.compression import EXTENSION_BY_CODEC, open_compressor, open_decompressor
from mrflow.formats.file_listing import InputFile
from mrflow.formats.hive_partitioning import decode_partition_values
from mrflow.formats.options import WriteOptions
from mrflow.formats.record_conversion import make_unsupported_value_error, to_dicts, transpose_to_columns
from mrflow.formats.splits import Split
from mrflow.formats.types.converters import make_converter, needs_conversion
from mrflow.formats.types.value_parsers import make_parser

if TYPE_CHECKING:
    from mrflow.formats.types.schema_enforcement import SchemaEnforcer


def format_source_location(location: SourceLocation) -> str:
    return f"{location.file}, line {location.line}: {truncated_repr(location.record)}"


def format_conversion_error(column: object, value: object, error: Exception) -> str:
    is_empty = isinstance(value, str) and not value.strip()
    hint = (
        "For empty fields, use an optional type, such as int | None."
        if is_empty
        else "Fix the value, or give the column another type or a function that parses it."
    )
    return (
        f"types= cannot convert {truncated_repr(value)} in column {column!r} ({type(error).__name__}: {error}). {hint}"
    )


def _raise_bad_record(location: SourceLocation, message: str) -> None:
    raise InputError(f"{format_source_location(location)}\n{message}")


@dataclass(frozen=True)
class ReadOptions:
    """Size limits for a read, and the callback for a record that cannot be parsed."""

    batch_bytes: int = 1 << 20
    max_record_size: int = 1 << 62
    on_bad_record: Callable[[SourceLocation, str], None] = _raise_bad_record
    on_bytes_read: Callable[[InputFile, int], object] = lambda file, offset: None  # Receives the end of each block.
    on_filtered_rows: Callable[[int], object] = int  # Receives the number of rows that a scan read and dropped.


class Reader(ABC):
    """A parser of input splits into row batches.

    `types` maps a column to its type. `defaults` maps a column to its value in records where it is missing.
    """

    has_multiline_records = False  # Whether a record can span lines, so that a split needs its initial quote state.
    is_line_based = False  # Whether it reads only through `LineReader`, so that appended bytes change no earlier split.
    columns: Sequence[Any] | None = None  # The projection. None selects all columns.
    types: Mapping[Any, Any] = {}
    defaults: Mapping[str, Any] = {}
    hive_partitioning = True  # Whether `column=value` directories add columns.

    def _set_columns(self, columns: Sequence[Any] | None, types: Any, defaults: Any) -> None:
        for parameter, argument in ("types", types), ("defaults", defaults):
            if not isinstance(argument, Mapping | None):
                raise UsageError(f"{parameter}={argument!r} must be a dict keyed by column.")
        if not all(isinstance(name, str) for name in defaults or ()):
            raise UsageError(
                f"defaults={defaults!r} must be keyed by column name. For a file with no header, pass names=."
            )
        self.columns, self.types = columns, dict(types or {})
        self.defaults = {name: value for name, value in (defaults or {}).items() if self.is_column_requested(name)}
        for dtype in self.types.values():
            make_parser(dtype)  # Raises UsageError for an invalid type.

    def is_column_requested(self, column: str) -> bool:
        return self.columns is None or column in self.columns

    @abstractmethod
    def can_split(self, file: InputFile) -> bool: ...

    @abstractmethod
    def read(self, split: Split, read_options: ReadOptions) -> Iterator[RowBatch]:
        """Yield the records that start in `split`, with their source locations."""

    def get_raw_partition_values(self, file: InputFile) -> dict[str, Any]:
        """Return the values of the requested Hive partition columns of `file`."""
        values = decode_partition_values(file.partition_values) if self.hive_partitioning else {}
        return {name: value for name, value in values.items() if self.is_column_requested(name)}

    def get_partition_values(self, file: InputFile) -> dict[str, Any]:
        """Return `get_raw_partition_values`, converted to `types`."""
        values = self.get_raw_partition_values(file)
        try:
            return values | {
                name: make_converter(self.types[name])(values[name]) for name in values if name in self.types
            }
        except Exception as error:
            raise InputError(
                f"{file.display_name}: types= cannot convert a Hive partition value in the path ({error})."
            ) from None

    def get_fill_values(self, file: InputFile) -> dict[str, Any]:
        """Return the value of each column for the records of `file` that lack it."""
        values = self.get_partition_values(file)
        return values | {name: value for name, value in self.defaults.items() if name not in values}

    def read_records(self, split: Split, read_options: ReadOptions) -> Iterator[RowBatch]:
        """Yield the batches of `read`, with missing partition values and `defaults` added to dict records."""
        fill_values = self.get_fill_values(split.file)
        for batch in filter(None, self.read(split, read_options)):
            for name, value in fill_values.items() if batch.keys is None else ():
                is_immutable = are_immutable([value])
                for record in batch.values:
                    if type(record) is dict and name not in record:
                        record[name] = value if is_immutable else take_snapshot(value)
            yield batch

    def convert_types(self, batch: RowBatch, read_options: ReadOptions) -> RowBatch:
        """Convert the already typed values of `batch` to `types` in place, and return it without the bad records."""
        bad_indices: set[int] = set()
        for name, dtype in self.types.items():
            convert = make_converter(dtype)
            with suppress(AttributeError):  # A record that is not a dict.
                if not needs_conversion([record.get(name) for record in batch.values], dtype):
                    continue
            for index, record in enumerate(batch.values):
                try:
                    if name in record and index not in bad_indices:
                        record[name] = convert(record[name])
                except Exception as error:
                    if is_transient_error(error):
                        raise
                    bad_indices.add(index)
                    location = batch.get_source_location(index)
                    assert location
                    bad_value = record[name] if type(record) is dict else record
                    read_options.on_bad_record(location, format_conversion_error(name, bad_value, error))
        return batch.take([index for index in range(len(batch)) if index not in bad_indices]) if bad_indices else batch

    def infer_column_types(self, files: list[InputFile]) -> list[Mapping[str, Any]] | None:
        """Return the column types of some or all of `files`, or None if they can be inferred only from the values."""
        file_schemas = self._get_file_schemas(files)
        if file_schemas is None:
            return None
        file_by_partition = {str(file.partition_values): file for file in files}
        partitions = [self.get_partition_values(file) for file in file_by_partition.values()]
        schemas = [
            *file_schemas,
            *({name: type(value) for name, value in values.items() if value is not None} for values in partitions),
        ]
        column_names = {name for schema in schemas for name in schema}
        schemas.append({name: type(value) for name, value in self.defaults.items() if name not in column_names})
        return [{name: self.types.get(name, dtype) for name, dtype in schema.items()} for schema in schemas]

    def _get_file_schemas(self, files: list[InputFile]) -> list[Mapping[str, Any]] | None:
        return None

    def scan_quote_state(self, split: Split, read_options: ReadOptions) -> list[bool]:
        """Return whether `split` ends inside quotes, for two initial states: outside quotes, then inside quotes."""
        raise NotImplementedError


class Chunk(NamedTuple):
    """A batch of records, encoded for writing."""

    columns: str
    data: Any  # An iterable of bytes or, for Parquet, an Arrow table.
    record_count: int
    size: int

    @classmethod
    def from_bytes(cls, data: bytes, record_count: int, columns: str = "") -> Chunk:
        return cls(columns, [data], record_count, len(data))

    @classmethod
    def from_stream(cls, fragments: Iterable[bytes], batch: RowBatch, columns: str = "") -> Chunk:
        """Return a chunk for a `batch` with large groups, whose `fragments` are encoded lazily during the write."""
        return cls(columns, fragments, len(batch), batch.estimate_size())


class Writer(ABC):
    """An encoder of batches into chunks, and of chunks with the same columns into a file.

    A `columns` parameter is the serialized header or schema. It is empty for formats that have neither.
    """

    extension: str
    can_split_chunks = False

    def __init__(self, options: WriteOptions) -> None:
        if options.compression is not None and options.compression not in EXTENSION_BY_CODEC:
            raise UsageError(f"compression={options.compression!r} is not one of {', '.join(EXTENSION_BY_CODEC)}.")
        self.options, self.compression = options, options.compression

    @property
    def suffix(self) -> str:
        return self.extension + (EXTENSION_BY_CODEC[self.compression] if self.compression else "")

    @cached_property
    def schema_enforcer(self) -> SchemaEnforcer | None:
        if not self.options.is_schema_declared:
            return None
        from mrflow.formats.types.schema_enforcement import SchemaEnforcer

        return SchemaEnforcer(self.options)

    @property
    def initial_columns(self) -> str:
        """The serialized columns that are known before the first record."""
        return ""

    @abstractmethod
    def encode_batch(self, batch: RowBatch, columns: str) -> Chunk:
        """Encode `batch` with `columns`, widened as needed. Raise `OutputError` for an unsupported value."""

    def prepare_records(self, batch: RowBatch) -> RowBatch:
        """Return `batch` cast to the declared schema, if any, and without the `partition_by` columns."""
        if self.schema_enforcer:
            return RowBatch(self.schema_enforcer.conform_records(batch.to_records()))
        if not self.options.partition_by:
            return batch
        records = list(map(dict.copy, to_dicts(batch.to_records(), self.options.format)))
        for name in self.options.partition_by:
            for record in records:
                del record[name]
        return RowBatch(records)

    def prepare_columns(self, batch: RowBatch, known_names: list[str]) -> dict[str, list[Any]]:
        """Return the data of `prepare_records` by column: first `known_names`, then any new columns."""
        format, partition_by = self.options.format, self.options.partition_by
        records = (
            self.schema_enforcer.conform_records(batch.to_records())
            if self.schema_enforcer
            else to_dicts(batch.to_records(), format)
        )
        columns = transpose_to_columns(records, [*known_names, *partition_by] if known_names else [], format)
        columns = {name: values for name, values in columns.items() if name not in partition_by}
        if not columns:
            raise OutputError(f"{format} output needs at least one column that is not in partition_by={partition_by}.")
        return columns

    def take_records(self, chunk: Chunk, indices: Sequence[int]) -> Chunk:
        """Return the records of `chunk` at `indices`. Requires `can_split_chunks`."""
        raise NotImplementedError

    def coalesce_chunks(self, chunks: Iterable[Chunk]) -> Iterable[Chunk]:
        """Return `chunks`, merged to the format's preferred write size."""
        return chunks

    def encode_header(self, columns: str) -> bytes:
        return b""

    def write(self, file: IO[bytes], columns: str, chunks: Iterable[Any]) -> None:
        with open_compressor(file, self.compression) as sink:
            sink.write(self.encode_header(columns))
            for fragment in chain.from_iterable(chunks):
                sink.write(fragment)

    def merge_columns(self, columns: str, other_columns: str) -> str:
        """Return serialized columns that can represent the records of both `columns` and `other_columns`."""
        return columns

    def finalize_columns(self, columns: str, fallback_types: Mapping[str, str] | None) -> str:
        """Validate the merged `columns` of all parts, and return those that the output has.

        If `fallback_types` is not None, a column of only nulls gets its type from there, or else is a string.
        """
        return columns

    def is_same_physical_schema(self, columns: str, other_columns: str) -> bool:
        return columns == other_columns

    def get_column_types(self, columns: str) -> dict[str, str]:
        """Return the type name of each column in `columns`, if the format stores types."""
        return {}

    def read_chunks(self, file: IO[bytes], file_columns: str, columns: str) -> Iterator[Chunk]:
        """Yield `file`, written with `file_columns`, as chunks with the wider `columns`.

        The chunks' `record_count` is not meaningful.
        """
        with open_decompressor(file, self.compression) as stream:
            stream.read(len(self.encode_header(file_columns)))
            while data := stream.read(1 << 20):
                yield Chunk.from_bytes(data, 0, columns)


def encode_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        excerpt = text[max(0, error.start - 20) : error.end + 20]
        raise make_unsupported_value_error(
            "UTF-8", excerpt, "Replace the lone surrogate, or use format='records'."
        ) from None
