"""The Parquet scanner, which converts the Arrow batches of the Parquet decoder to frames."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Self

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from mrflow.batch.base import SourceLocation
from mrflow.batch.polars_batch import Schema
from mrflow.errors import InputError, OutputError, UsageError
from mrflow.formats import create_reader
from mrflow.formats.base import Reader, ReadOptions
from mrflow.formats.file_listing import InputFile
from mrflow.formats.parquet.dictionaries import EncodedFrame, find_dictionary_columns
from mrflow.formats.parquet.reader import (
    RowGroup,
    decode_batches,
    open_parquet_file,
    open_parquet_source,
    read_schemas,
    select_row_groups,
)
from mrflow.formats.parquet.statistics import prune_row_groups
from mrflow.formats.scanner import Frames, Scanner, drop_bad_rows
from mrflow.formats.splits import Split
from mrflow.formats.types.casting import cast_column_exact, cast_values_exact, to_python_values
from mrflow.formats.types.converters import make_converter
from mrflow.formats.types.schemas import (
    deserialize_schema,
    make_field,
    map_leaf_types,
    remove_encoding,
    serialize_schema,
    unify_types,
)
from mrflow.formats.types.series import RowErrors, convert_values, parse_texts, validate_python_compatible
from mrflow.formats.types.value_parsers import is_parser_function
from mrflow.tokens import fingerprint_token

_SAMPLE_ROW_COUNT = 16_384
_INITIAL_EXPANSION_FACTOR = 4  # Assumed ratio of a column's in-memory to encoded size, until a frame is measured.


@fingerprint_token("ParquetScanner", "format options in_files in_folders include_path types stored")
@dataclass(frozen=True, kw_only=True)
class ParquetScanner(Scanner):
    serialized_schema: str  # The serialized Arrow schema of the columns that neither `types` nor `defaults` overrides.

    @classmethod
    def from_files(cls, files: list[InputFile], options: dict[str, Any], include_path: bool) -> Self:
        reader = create_reader("parquet", options)
        fields = _unify_file_schemas(files, reader)
        declared_types = {name: dtype for name, dtype in reader.types.items() if reader.is_column_requested(name)}
        other_columns = {*reader.defaults, *(name for file in files for name in reader.get_raw_partition_values(file))}
        for name in [*(reader.columns or ()), *declared_types]:
            if name not in fields and name not in other_columns:
                names = ", ".join(read_schemas(files[:1])[0].names)
                raise InputError(f"{files[0].display_name} has no column {name!r}. Its columns are {names}.")
        selected_fields = [fields[name] for name in reader.columns or fields if name in fields]
        overridden_columns = {*reader.types, *reader.defaults}
        return cls(
            format="parquet",
            options=options,
            file_schema=_convert_fields(selected_fields, files[0]),
            include_path=include_path,
            declared_types=declared_types,
            serialized_schema=serialize_schema(
                pa.schema([field for field in selected_fields if field.name not in overridden_columns])
            ),
        )

    def get_arrow_types(self) -> dict[str, Any]:
        return {field.name: field.type for field in deserialize_schema(self.serialized_schema)}

    def estimate_row_count(self, files: list[InputFile]) -> float:
        largest_file = max(files, key=lambda file: file.info.size)
        total_bytes = sum(file.info.size for file in files)
        with open_parquet_file(largest_file) as parquet_file:
            return float(parquet_file.metadata.num_rows * total_bytes / largest_file.info.size)

    def has_unique_sample(self, files: list[InputFile], names: list[str]) -> bool:
        keys: list[tuple[Any, ...]] = []
        for index in sorted({0, len(files) // 2, len(files) - 1}):
            with open_parquet_file(files[index]) as file:
                types = {field.name: field.type for field in file.schema_arrow}
                if not names or any(name not in types or pa.types.is_nested(types[name]) for name in names):
                    return False
                for batch in islice(file.iter_batches(_SAMPLE_ROW_COUNT, None, names, use_threads=False), 1):
                    keys += zip(*map(_to_comparable_values, batch.columns), strict=True)
        return len(set(keys)) == len(keys)

    def read(self, split: Split, schema: Schema, predicates: list[pl.Expr], read_options: ReadOptions) -> Frames:
        batch_bytes = read_options.batch_bytes
        with open_parquet_source(split.file) as create_decoder:
            file = create_decoder(binary_type=pa.binary_view())
            stored_schema = _convert_fields([field for field in file.schema_arrow if field.name in schema], split.file)
            uncast_schema = {
                name: dtype
                for name, dtype in stored_schema.items()
                if dtype == schema[name] and not is_parser_function(self.declared_types.get(name))
            }
            groups = prune_row_groups(file, select_row_groups(file, split), predicates, uncast_schema)
            dictionary_columns = []
            # No value is larger than its row group, so a small group needs no care for time or memory.
            if any(group.metadata.num_rows * group.metadata.total_byte_size > 4 * batch_bytes for group in groups):
                dictionary_columns = find_dictionary_columns(file, groups, stored_schema)
                # pyarrow ignores `read_dictionary` for views. Without a buffer, it reads a column chunk at once.
                options: dict[str, Any] = {"read_dictionary": dictionary_columns}
                options |= {} if dictionary_columns else {"binary_type": pa.binary_view()}
                if all(group.metadata.total_byte_size <= 4 * batch_bytes for group in groups):
                    options["buffer_size"] = 0
                file = create_decoder(metadata=file.metadata, **options)
            for first_row, batch in decode_sized_batches(file, split, groups, stored_schema, batch_bytes):
                encoded = _to_encoded_frame(batch, stored_schema, dictionary_columns)
                if len(uncast_schema) < len(stored_schema):  # A bad row is reported even if it fails a predicate.
                    frame = encoded.decode_columns()
                    yield self._convert_frame(
                        frame, schema, partial(_locate_row, split.file, first_row, frame), read_options
                    )
                else:
                    encoded.drop_rows(predicates)
                    read_options.on_filtered_rows(len(batch) - encoded.frame.height)
                    yield encoded.decode_columns()

    def _convert_frame(self, frame: pl.DataFrame, schema: Schema, locate: Any, options: ReadOptions) -> pl.DataFrame:
        results = {column.name: self._convert_column(column, schema[column.name]) for column in frame}
        return drop_bad_rows(results, frame.height, lambda name, row: frame[name][row], locate, options)

    def _convert_column(self, column: pl.Series, dtype: pl.DataType) -> tuple[pl.Series, RowErrors]:
        name, declared_type = column.name, self.declared_types.get(column.name)
        convert = make_converter(declared_type or dtype, is_for_table=True, allow_rounding=declared_type is not None)
        if not is_parser_function(declared_type):
            if column.dtype in (dtype, pl.Null) or (dtype == pl.String and column.dtype.is_integer()):
                return column.cast(dtype), {}
            if isinstance(column.dtype, pl.String | pl.Categorical | pl.Enum):
                return parse_texts(column.cast(pl.String), dtype, convert)
            try:
                array = column.to_arrow(compat_level=pl.CompatLevel.oldest())
                return pl.Series(name, cast_column_exact(array, make_field(name, dtype))).cast(dtype), {}
            except (OutputError, ValueError, pl.exceptions.InvalidOperationError):
                pass  # `convert` accepts more, and locates the values that it does not accept.
        try:
            return convert_values(name, validate_python_compatible(column.to_frame())[name].to_list(), dtype, convert)
        except UsageError as error:
            raise InputError(f"The column {name!r} cannot be read as {dtype}: {error}") from None


def _to_comparable_values(array: pa.Array) -> list[Any]:
    """Return the values of `array`, with integers for dates and times, some of which Python cannot represent."""
    is_temporal = pa.types.is_temporal(array.type)
    return (array.view(f"int{array.type.bit_width}") if is_temporal else array).to_pylist()  # type: ignore[no-any-return]


def _locate_row(file: InputFile, first_row: int, frame: pl.DataFrame, index: int) -> SourceLocation:
    return SourceLocation(file.display_name, first_row + index + 1, frame.row(index, named=True))


def _to_supported_type(dtype: pa.DataType) -> pa.DataType:
    """Return the type with the same values that Polars supports. It has no fixed-offset zones or 256-bit decimals."""
    if isinstance(dtype, pa.BaseExtensionType):
        return map_leaf_types(dtype.storage_type, _to_supported_type)
    if pa.types.is_timestamp(dtype) and (dtype.tz or "").startswith(("+", "-")):
        return pa.timestamp(dtype.unit, "UTC")
    if pa.types.is_decimal(dtype):
        return pa.decimal128(dtype.precision, dtype.scale)
    return dtype


def to_supported_field(field: pa.Field) -> pa.Field:
    return field.with_type(map_leaf_types(field.type, _to_supported_type))


def _convert_fields(fields: Iterable[pa.Field], file: InputFile) -> Schema:
    schema: Schema = {}
    for field in fields:
        try:
            schema |= pl.Schema(pa.schema([to_supported_field(field)]))
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, ValueError):
            raise InputError(
                f"{file.display_name}: a table cannot hold the column {field.name!r} of type {field.type}. "
                "Exclude it with columns=, or use read_parquet."
            ) from None
    return schema


def decode_sized_batches(
    file: pq.ParquetFile, split: Split, groups: list[RowGroup], schema: Schema, batch_bytes: int
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Like `decode_batches`, but for any `groups`, and in batches of about `batch_bytes`."""
    row_bytes = _estimate_row_bytes(groups[0], schema) if groups else 0
    while groups:
        max_rows = max(1, int(batch_bytes / row_bytes))
        group_count = _count_contiguous_groups(groups, max_rows)
        selected_groups, groups = groups[:group_count], groups[group_count:]
        for first_row, batch in decode_batches(file, split, selected_groups, list(schema), max_rows):
            row_bytes = max(12 * len(schema), batch.get_total_buffer_size() / max(1, len(batch)), 1)
            yield first_row, batch


def _to_encoded_frame(batch: pa.RecordBatch, schema: Schema, dictionary_columns: list[str]) -> EncodedFrame:
    dictionaries = {}
    for index, field in enumerate(batch.schema):
        if field.name in dictionary_columns and pa.types.is_dictionary(field.type):
            values = to_frame(pa.RecordBatch.from_arrays([batch[index].dictionary], [field.name]))
            dictionaries[field.name] = values.to_series().cast(schema[field.name])
            batch = batch.set_column(index, field.name, batch[index].indices.view(pa.uint32()))
    return EncodedFrame(to_frame(batch), dictionaries)


def to_frame(batch: pa.RecordBatch) -> pl.DataFrame:
    if not batch.num_columns:
        return pl.DataFrame(height=len(batch))
    schema = pa.schema(list(map(to_supported_field, batch.schema)))
    for index, field in enumerate(schema):
        if "list_view" in str(batch.field(index).type):  # pyarrow's cast of this type gives an invalid array.
            batch = batch.set_column(index, field, cast_values_exact(to_python_values(batch[index]), field))
    frame = pl.DataFrame(batch if batch.schema == schema else batch.cast(schema))
    frame.columns = schema.names  # Polars renames a column whose name is empty.
    return frame


def _unify_file_schemas(files: list[InputFile], reader: Reader) -> dict[str, pa.Field]:
    """Return the union of the requested columns of `files`, each with the common supertype of its types."""
    pairs = {
        id(pair[0]): pair for pair in zip(read_schemas(files), files, strict=True)
    }  # Equal schemas are one object.
    variants: dict[str, dict[pl.DataType, tuple[pa.Field, InputFile]]] = {}
    for schema, file in pairs.values():
        for field in (field for field in schema if reader.is_column_requested(field.name)):
            variants.setdefault(field.name, {}).setdefault(_convert_fields([field], file)[field.name], (field, file))
    fields = {}
    for name, examples in variants.items():
        examples = {dtype: example for dtype, example in examples.items() if dtype != pl.Null} or examples
        plain_types = [
            map_leaf_types(to_supported_field(field).type, remove_encoding) for field, _ in examples.values()
        ]
        if len(examples) == 1 or name in reader.types:
            fields[name], _ = next(iter(examples.values()))
        elif (common_type := unify_types(plain_types)) and "Enum(" not in str(list(examples)):
            fields[name] = pa.field(name, common_type)
        else:
            description = " and ".join(f"{dtype} in {file.display_name}" for dtype, (_, file) in examples.items())
            raise InputError(f"The column {name!r} has incompatible types: {description}. Set one type with types=.")
    return fields


def _estimate_row_bytes(group: RowGroup, schema: Schema) -> float:
    chunks = map(group.metadata.column, range(group.metadata.num_columns))
    encoded_bytes = sum(
        chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema.partition(".")[0] in schema
    )
    return float(max(1, 16 * len(schema), _INITIAL_EXPANSION_FACTOR * encoded_bytes / group.metadata.num_rows))


def _count_contiguous_groups(groups: list[RowGroup], max_rows: int) -> int:
    """Return how many leading `groups` (at least 1) are contiguous in the file and total at most `max_rows` rows."""
    group_count, row_count = 1, groups[0].metadata.num_rows
    while group_count < len(groups) and groups[group_count].first_row == groups[0].first_row + row_count:
        row_count += groups[group_count].metadata.num_rows
        if row_count > max_rows:
            break
        group_count += 1
    return group_count
