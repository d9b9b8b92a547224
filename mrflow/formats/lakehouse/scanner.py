"""The scanner of a table's data files, which applies its deletes and the evolution of its schema."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, cast

import numpy as np
import polars as pl
import pyarrow as pa

from mrflow.batch.polars_batch import Schema
from mrflow.errors import InputError
from mrflow.formats.base import ReadOptions
from mrflow.formats.file_listing import InputFile
from mrflow.formats.lakehouse.snapshot import FIELD_ID_KEY, STORED_NAMES_KEY, Snapshot, SnapshotFile
from mrflow.formats.parquet.reader import open_parquet_file, select_row_groups
from mrflow.formats.parquet.scanner import ParquetScanner, decode_sized_batches, to_frame, to_supported_field
from mrflow.formats.parquet.statistics import prune_by_bounds, prune_row_groups
from mrflow.formats.scanner import Frames
from mrflow.formats.splits import Split
from mrflow.formats.types.schemas import deserialize_schema, serialize_schema
from mrflow.tokens import fingerprint_token


def to_polars_schema(fields: Sequence[pa.Field]) -> Schema:
    return dict(pl.Schema(pa.schema(map(to_supported_field, fields))))


@fingerprint_token("SnapshotScanner", "format options in_files in_folders include_path types stored fields")
@dataclass(frozen=True, kw_only=True)
class SnapshotScanner(ParquetScanner):
    table_fields: str  # The serialized Arrow schema of the table, with each field's ID and stored names.

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        schema = to_polars_schema(snapshot.schema)
        return cls(
            format="parquet",
            file_schema={name: dtype for name, dtype in schema.items() if name not in snapshot.unstored_columns},
            partition_schema={name: schema[name] for name in snapshot.unstored_columns},
            serialized_schema="",
            table_fields=serialize_schema(snapshot.schema),
        )

    def estimate_row_count(self, files: list[InputFile]) -> float:
        return sum(cast(SnapshotFile, file).record_count or file.info.size / 20 for file in files)

    def prune_files(self, files: list[InputFile], predicates: list[pl.Expr]) -> list[InputFile]:
        def get_bounds(file: InputFile, name: str) -> tuple[Any, Any]:
            return cast(SnapshotFile, file).bounds.get(name, (None, None))

        return prune_by_bounds(files, predicates, self.file_schema, get_bounds)

    def read(self, split: Split, schema: Schema, predicates: list[pl.Expr], read_options: ReadOptions) -> Frames:
        assert isinstance(split.file, SnapshotFile)
        fields = [field for field in deserialize_schema(self.table_fields) if field.name in schema]
        with open_parquet_file(split.file) as file:
            find_stored_field = partial(_find_stored_field, list(file.schema_arrow), split.file)
            pairs = [(field, stored) for field in fields if (stored := find_stored_field(field))]
            unchanged_schema = {
                field.name: schema[field.name]
                for field, stored in pairs
                if not field.type.num_fields and to_polars_schema([stored]) == {field.name: schema[field.name]}
            }
            if split.file.has_deleted_rows or len(unchanged_schema) < len(pairs):
                deleted_positions = split.file.load_deleted_positions()
                groups = prune_row_groups(file, select_row_groups(file, split), predicates, unchanged_schema)
                stored_schema = {stored.name: schema[field.name] for field, stored in pairs}
                for start, batch in decode_sized_batches(file, split, groups, stored_schema, read_options.batch_bytes):
                    arrays = {
                        field.name: _project_array(batch[stored.name], field, split.file) for field, stored in pairs
                    }
                    frame = to_frame(pa.record_batch(arrays) if arrays else batch)
                    first, stop = deleted_positions.searchsorted([start, start + len(batch)])
                    is_live = np.ones(len(batch), bool)
                    is_live[deleted_positions[first:stop] - start] = False
                    yield frame.filter(is_live) if arrays else pl.DataFrame(height=int(is_live.sum()))
                return
        yield from super().read(split, unchanged_schema, predicates, read_options)


def _find_stored_field(stored_fields: list[pa.Field], file: InputFile, field: pa.Field) -> pa.Field | None:
    """Return the one of `stored_fields` that has the values of the table's `field`, if any."""
    stored_ids = {(stored.metadata or {}).get(FIELD_ID_KEY): stored for stored in stored_fields}
    if FIELD_ID_KEY in field.metadata and stored_ids.keys() != {None}:
        return stored_ids.get(field.metadata[FIELD_ID_KEY])
    if not (names := json.loads(field.metadata[STORED_NAMES_KEY])):
        raise InputError(f"{file.display_name} has no field IDs, and its table's name mapping lacks {field.name!r}.")
    matches = [stored for stored in stored_fields if stored.name in names]
    # Delta's names are not case-sensitive.
    matches += [
        stored
        for stored in stored_fields
        if FIELD_ID_KEY not in field.metadata and stored.name.lower() == names[0].lower()
    ]
    return next(iter(matches), None)


def _project_array(array: pa.Array, field: pa.Field, file: InputFile) -> pa.Array:
    """Return the stored `array` with the type of `field`. Struct fields are matched as columns are."""
    dtype = field.type
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), to_supported_field(field).type)
    if not dtype.num_fields:
        return array.cast(to_supported_field(field).type)
    array = pa.concat_arrays([array]) if array.offset else array  # `from_arrays` takes no mask for a slice.
    if pa.types.is_map(dtype):
        keys, items = (
            _project_array(array.keys, dtype.key_field, file),
            _project_array(array.items, dtype.item_field, file),
        )
        return pa.MapArray.from_arrays(array.offsets, keys, items, mask=array.is_null())
    if not pa.types.is_struct(dtype):
        array = array.cast(pa.large_list(array.type.value_field))
        values = _project_array(array.values, dtype.value_field, file)
        return pa.LargeListArray.from_arrays(array.offsets, values, mask=array.is_null())
    children = []
    for child in dtype:
        stored = _find_stored_field(list(array.type), file, child)
        children.append(_project_array(array.field(stored.name) if stored else pa.nulls(len(array)), child, file))
    return pa.StructArray.from_arrays(children, [child.name for child in dtype], mask=array.is_null())
