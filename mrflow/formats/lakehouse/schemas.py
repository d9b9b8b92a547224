"""The reconciliation of a result's columns with those of the table that receives it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import polars as pl
import pyarrow as pa

from mrflow.errors import OutputError
from mrflow.formats.frame_writer import to_arrow_table
from mrflow.formats.lakehouse.snapshot import Layout, Snapshot, wrap_library_errors
from mrflow.formats.parquet.scanner import to_supported_field
from mrflow.formats.types.casting import conform_table, get_type_family
from mrflow.formats.types.schemas import deserialize_schema, map_leaf_types, remove_encoding
from mrflow.tokens import fingerprint_token

_SIGNED_TYPES = {pa.uint8(): pa.int16(), pa.uint16(): pa.int32(), pa.uint32(): pa.int64(), pa.uint64(): pa.int64()}
_PLAIN_TYPES = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary(), pa.float16(): pa.float32()}


def map_fields(schema: pa.Schema, transform: Callable[[pa.Field], pa.Field]) -> pa.Schema:
    """Return `schema` with `transform` applied to its fields at every depth, and with one kind of list."""

    def map_field(field: pa.Field) -> pa.Field:
        dtype = field.type
        if pa.types.is_map(dtype):
            dtype = pa.map_(map_field(dtype.key_field), map_field(dtype.item_field))
        elif pa.types.is_struct(dtype):
            dtype = pa.struct(map(map_field, dtype))
        elif dtype.num_fields:
            dtype = pa.list_(map_field(dtype.value_field))
        return transform(field.with_type(dtype))

    return pa.schema(map(map_field, schema))


def _to_table_field(field: pa.Field) -> pa.Field:
    """Return `field` with the types that both formats have. A value that they cannot hold fails when it is written."""

    def convert_type(dtype: pa.DataType) -> pa.DataType:
        dtype = remove_encoding(dtype)
        if pa.types.is_timestamp(dtype):
            return pa.timestamp("us", dtype.tz and "UTC")
        if pa.types.is_null(dtype) or pa.types.is_duration(dtype):
            raise OutputError(f"A table format cannot hold the type {dtype} of the column {field.name!r}. Cast it.")
        return pa.time64("us") if pa.types.is_time(dtype) else (_SIGNED_TYPES | _PLAIN_TYPES).get(dtype, dtype)

    return field.with_type(map_leaf_types(field.type, convert_type))


def _can_convert(source: pa.DataType, target: pa.DataType) -> bool:
    """Return True if converting a value from `source` to `target` either keeps it exactly or raises."""
    families = get_type_family(remove_encoding(source)), get_type_family(target)
    if families == ("struct", "struct"):
        return all(field.name in target.names and _can_convert(field.type, target[field.name].type) for field in source)
    if families == ("map", "map"):
        return _can_convert(source.key_type, target.key_type) and _can_convert(source.item_type, target.item_type)
    if families == ("list", "list"):
        return _can_convert(source.value_type, target.value_type)
    if families == ("float", "float"):
        return bool(source.bit_width <= target.bit_width)
    return families[0] in (families[1], "null") or families in (("int", "float"), ("int", "decimal"))


def plan_layout(snapshot: Snapshot, columns: pa.Schema, partition_by: Sequence[str]) -> Layout:
    """Return the layout with which `snapshot` takes rows of `columns`. Raise `OutputError` if it cannot."""
    if snapshot.exists and partition_by and tuple(partition_by) != snapshot.partition_by:
        raise OutputError(
            f"partition_by={list(partition_by)}, but {snapshot.name} is partitioned by {list(snapshot.partition_by)}."
        )
    table_fields = {field.name: field for field in snapshot.schema}
    for field in (field for field in columns if field.name in table_fields):
        if not _can_convert(field.type, to_supported_field(table_fields[field.name]).type):
            raise OutputError(
                f"The column {field.name!r} has the type {field.type}, but {table_fields[field.name].type} in "
                f"{snapshot.name}. Cast it."
            )
    new_fields = [_to_table_field(field) for field in columns if field.name not in table_fields]
    names = [*table_fields, *(field.name for field in new_fields)]
    if ambiguous_names := [name for name in names if list(map(str.lower, names)).count(name.lower()) > 1]:
        raise OutputError(f"In {snapshot.name}, the columns {ambiguous_names} would differ only in case. Rename one.")
    new_columns = pa.schema(field.with_nullable(field.nullable or snapshot.exists) for field in new_fields)
    partition_by = snapshot.partition_by if snapshot.exists else tuple(partition_by)
    if missing_names := [name for name in partition_by if name not in columns.names]:
        raise OutputError(f"The rows lack {missing_names[0]!r}, a partition column of {snapshot.name}.")
    with wrap_library_errors(f"Cannot write the columns {columns.names} to {snapshot.name}", OutputError):
        layout = snapshot.plan_layout(map_fields(new_columns, pa.Field.remove_metadata), partition_by)
    for field in map(layout.schema.field, partition_by):
        if not (get_type_family(field.type) in ("int", "string") or field.type in (pa.bool_(), pa.date32())):
            raise OutputError(
                f"mrflow partitions a table only by strings, integers, Booleans and dates, but {field.name!r} has the "
                f"type {field.type}."
            )
    return layout


@fingerprint_token("conform_frame")
def conform_frame(serialized_schema: str, frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with the columns of `serialized_schema`. Raise if a value would change."""
    table = to_arrow_table(frame)
    return pl.DataFrame(conform_table(table, pa.schema(map(to_supported_field, deserialize_schema(serialized_schema)))))
