"""The Parquet writer. `columns` is a serialized Arrow schema, with the narrowest sufficient inferred types."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mrflow.batch.row_batch import RowBatch
from mrflow.errors import OutputError, UsageError
from mrflow.formats.base import Chunk, Writer
from mrflow.formats.options import WriteOptions
from mrflow.formats.types.casting import cast_values_exact, conform_table
from mrflow.formats.types.inference import infer_column, to_storage_schema, widen_schema
from mrflow.formats.types.schemas import deserialize_schema, serialize_schema

_CODECS = ("snappy", "gzip", "zstd", "lz4", "brotli", "none")
_ROW_GROUP_BYTES = 16 << 20
_DICTIONARY_BYTES = _ROW_GROUP_BYTES // 128  # The default of 1 MiB assumes 128 MiB row groups.
_TABLE_OVERHEAD_BYTES = 2048

_parse_schema = lru_cache(64)(deserialize_schema)


def _make_chunk(table: pa.Table, columns: str) -> Chunk:
    return Chunk(columns, table, len(table), table.nbytes + _TABLE_OVERHEAD_BYTES)


class ParquetWriter(Writer):
    extension = ".parquet"
    can_split_chunks = True

    def __init__(self, options: WriteOptions) -> None:
        if options.compression is not None and options.compression not in _CODECS:
            raise UsageError(f"Parquet's compression={options.compression!r} is not one of {', '.join(_CODECS)}.")
        self.options, self.compression = options, None
        self.initial_schema = pa.schema(
            [field for field in deserialize_schema(options.schema) if field.name not in options.partition_by]
        )
        self.typed_fields = {field.name: field for field in self.initial_schema if field.type != pa.null()}

    @property
    def initial_columns(self) -> str:
        return serialize_schema(self.initial_schema) if self.initial_schema else ""

    def encode_batch(self, batch: RowBatch, columns: str) -> Chunk:
        if self.schema_enforcer:
            return _make_chunk(self.schema_enforcer.build_table(batch.to_records()), columns)
        fields, arrays = [], {}
        for name, values in self.prepare_columns(batch, _parse_schema(columns).names).items():
            typed_field = self.typed_fields.get(name)
            field, arrays[name] = (
                (typed_field, cast_values_exact(values, typed_field)) if typed_field else infer_column(values, name)
            )
            fields.append(field)
        return _make_chunk(pa.table(arrays), self.merge_columns(columns, serialize_schema(pa.schema(fields))))

    def take_records(self, chunk: Chunk, indices: Sequence[int]) -> Chunk:
        size = chunk.size * len(indices) // chunk.record_count + _TABLE_OVERHEAD_BYTES
        return Chunk(chunk.columns, chunk.data.take(np.asarray(indices)), len(indices), size)

    def coalesce_chunks(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Merge `chunks` into row groups, which are large so that the schema rarely widens after the first one."""
        target_bytes = min(_ROW_GROUP_BYTES, (self.options.part_size or 2 * _ROW_GROUP_BYTES) // 2)
        buffered_chunks: list[Chunk] = []
        size = 0
        for chunk in chunks:
            buffered_chunks.append(chunk)
            size += chunk.size
            if size >= target_bytes:
                yield _merge_chunks(buffered_chunks)
                buffered_chunks, size = [], 0
        if buffered_chunks:
            yield _merge_chunks(buffered_chunks)

    def write(self, file: IO[bytes], columns: str, chunks: Iterable[pa.Table]) -> None:
        codec = self.options.compression or "snappy"
        schema = to_storage_schema(_parse_schema(columns))
        try:
            with pq.ParquetWriter(
                file, schema, compression=codec, dictionary_pagesize_limit=_DICTIONARY_BYTES
            ) as writer:
                for table in chunks:
                    writer.write_table(table)
        except pa.ArrowNotImplementedError as error:
            raise OutputError(f"parquet output cannot represent a column: {error} Use format='records'.") from None

    def merge_columns(self, columns: str, other_columns: str) -> str:
        if columns == other_columns:
            return columns
        return serialize_schema(widen_schema(_parse_schema(columns), _parse_schema(other_columns)))

    def finalize_columns(self, columns: str, fallback_types: Mapping[str, str] | None) -> str:
        schema = _parse_schema(columns)
        for index, field in enumerate(schema):
            if "struct<>" in str(field.type):
                raise OutputError(
                    f"parquet output cannot represent the column {field.name!r}, which has only empty dicts. "
                    "Declare its type with schema=, or use format='jsonl' or 'records'."
                )
            if fallback_types is not None and field.type == pa.null():
                schema = schema.set(
                    index, pa.field(field.name, _parse_type_name(fallback_types.get(field.name, "string")))
                )
        return columns if schema is _parse_schema(columns) else serialize_schema(schema)

    def is_same_physical_schema(self, columns: str, other_columns: str) -> bool:
        if columns == other_columns:
            return True
        return bool(to_storage_schema(_parse_schema(columns)) == to_storage_schema(_parse_schema(other_columns)))

    def read_chunks(self, file: IO[bytes], file_columns: str, columns: str) -> Iterator[Chunk]:
        parquet_file = pq.ParquetFile(file)
        for index in range(parquet_file.num_row_groups):
            yield _make_chunk(parquet_file.read_row_group(index, use_threads=False), columns)

    def get_column_types(self, columns: str) -> dict[str, str]:
        schema = to_storage_schema(_parse_schema(columns))
        return {field.name: str(field.type).replace("large_", "") for field in schema if field.type != pa.null()}


def encode_table(table: pa.Table, writer: ParquetWriter) -> Chunk:
    """Return `table` as a chunk for `writer`. A column passed through unchanged is cast back to its source type."""
    if writer.schema_enforcer:
        # The declared schema can have field IDs, which an otherwise equal table lacks.
        return _make_chunk(writer.schema_enforcer.conform_table(table), writer.initial_columns)
    table = conform_table(table, pa.schema([writer.typed_fields.get(field.name, field) for field in table.schema]))
    return _make_chunk(table, serialize_schema(table.schema))


def _parse_type_name(name: str) -> pa.DataType:
    """Return the scalar type that `get_column_types` formats as `name`, or the null type for a nested one."""
    if match := re.fullmatch(r"decimal128\((\d+), (\d+)\)", name):
        return pa.decimal128(*map(int, match.groups()))
    if match := re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", name):
        return pa.timestamp(*match.groups())
    with suppress(ValueError):
        return pa.type_for_alias(name)
    return pa.null()


def _merge_chunks(chunks: list[Chunk]) -> Chunk:
    columns = chunks[-1].columns
    schema = to_storage_schema(_parse_schema(columns))
    return _make_chunk(pa.concat_tables(conform_table(chunk.data, schema) for chunk in chunks), columns)
