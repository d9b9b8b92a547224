"""Arrow schemas: conversion from user-specified types, serialization, and unification across files."""

from __future__ import annotations

import base64
import datetime as dt
import json
import typing
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa

from mrflow.errors import UsageError
from mrflow.formats.types.value_parsers import is_polars_type, unwrap_optional

ENUM_VALUES_KEY = b"mrflow:allowed"
# Parquet has no empty struct. A part has this type until other partitions supply the fields.
EMPTY_STRUCT_PLACEHOLDER = pa.struct({"mrflow:empty": pa.null()})
WIDE_DECIMAL = pa.decimal128(38, 18)
ARROW_TYPE_BY_CLASS: dict[Any, pa.DataType] = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    bytes: pa.binary(),
    Decimal: WIDE_DECIMAL,
    dt.date: pa.date32(),
    dt.datetime: pa.timestamp("us"),
    dt.time: pa.time64("us"),
    dt.timedelta: pa.duration("us"),
    uuid.UUID: pa.uuid(),
}
# Maps each column name to a user-specified type, or to None if the type must be inferred from the values.
SourceSchema = Mapping[str, Any]


def to_arrow_type(dtype: Any) -> pa.DataType:
    """Convert `dtype`: a Python type such as `int` or `list[str] | None`, a Polars type or an Arrow type."""
    if isinstance(dtype, pa.DataType):
        return dtype
    if is_polars_type(dtype):
        return _convert_polars_type(dtype)
    dtype = unwrap_optional(dtype)
    origin, type_arguments = typing.get_origin(dtype), typing.get_args(dtype)
    if origin is list and len(type_arguments) == 1:
        return pa.list_(to_arrow_type(type_arguments[0]))
    if origin is dict and len(type_arguments) == 2:
        return pa.map_(*map(to_arrow_type, type_arguments))
    if isinstance(dtype, type) and dtype in ARROW_TYPE_BY_CLASS:
        return ARROW_TYPE_BY_CLASS[dtype]
    raise UsageError(
        f"{dtype!r} is not a valid column type. Pass a Polars or Arrow type, list[...], dict[..., ...], or one of "
        f"{', '.join(cls.__name__ for cls in ARROW_TYPE_BY_CLASS)}."
    )


def _convert_polars_type(dtype: Any) -> pa.DataType:
    import polars as pl  # Deferred to save start-up time in jobs that do not use Polars.

    try:
        schema = pl.Schema({"column": dtype() if isinstance(dtype, type) else dtype})
        return schema.to_arrow(compat_level=pl.CompatLevel.oldest()).field(0).type
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise UsageError(f"{dtype!r} is not a valid column type: {error}") from None


def make_field(name: str, dtype: Any) -> pa.Field:
    """Return the Arrow field for `dtype`. Arrow has no enum type, so enum categories go in the field metadata."""
    is_enum = is_polars_type(dtype) and type(dtype).__name__ == "Enum"
    metadata = {ENUM_VALUES_KEY: json.dumps(list(dtype.categories))} if is_enum else None
    return pa.field(name, to_arrow_type(dtype), metadata=metadata)


def parse_declared_schema(user_schema: Any) -> pa.Schema:
    """Validate and convert `user_schema`, which is a dict of column name to type or an Arrow schema."""
    if isinstance(user_schema, Mapping) and all(isinstance(name, str) for name in user_schema):
        schema = pa.schema([make_field(name, dtype) for name, dtype in user_schema.items()])
    elif hasattr(user_schema, "__arrow_c_schema__"):
        schema = pa.schema(user_schema).remove_metadata()
    else:
        raise UsageError(
            f"schema={user_schema!r} must be a dict of column to type, as in {{'id': int}}, or an Arrow schema."
        )
    if not schema.names or len(set(schema.names)) < len(schema.names):
        raise UsageError(f"schema= must have at least one column and no duplicate names, but has {schema.names}.")
    return schema


def unify_source_schemas(source_schemas: Iterable[SourceSchema]) -> pa.Schema:
    """Return the union of the columns of `source_schemas`. Unknown or conflicting types become the null type."""
    dtypes_by_column: dict[str, dict[pa.DataType | None, None]] = {}
    for source_schema in source_schemas:
        for name, dtype in source_schema.items():
            dtypes_by_column.setdefault(name, {})[_get_static_type(dtype)] = None
    return pa.schema({name: unify_types(list(dtypes)) or pa.null() for name, dtypes in dtypes_by_column.items()})


def _get_static_type(dtype: Any) -> pa.DataType | None:
    """Return the Arrow type for `dtype`, or None if it depends on the values (decimal precision, time zone)."""
    if not isinstance(dtype, pa.DataType) and unwrap_optional(dtype) in (Decimal, dt.datetime):
        return None
    with suppress(UsageError):  # `dtype` may be an arbitrary parser function.
        return to_arrow_type(dtype)
    return None


def unify_types(dtypes: list[pa.DataType | None]) -> pa.DataType | None:
    """Return the common supertype of `dtypes`, such as int64 for int32 and int64, or None if there is none."""
    if any(dtype is None for dtype in dtypes):
        return None
    with suppress(pa.ArrowException):
        schemas = [pa.schema({"column": dtype}) for dtype in dtypes]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return None


def map_leaf_types(dtype: pa.DataType, transform: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Return `dtype` with `transform` applied to the scalar types at every depth."""
    if not dtype.num_fields:
        return transform(dtype)
    fields = []
    for field in map(dtype.field, range(dtype.num_fields)):
        mapped_type = map_leaf_types(field.type, transform)
        # Metadata, such as an Enum's categories, describes only the original type.
        fields.append(field if mapped_type == field.type else field.with_type(mapped_type).remove_metadata())
    if pa.types.is_struct(dtype):
        return pa.struct(fields)
    if pa.types.is_map(dtype):
        return pa.map_(*fields[0].type, keys_sorted=dtype.keys_sorted)
    if pa.types.is_fixed_size_list(dtype):
        return pa.list_(fields[0], dtype.list_size)
    return pa.large_list(fields[0]) if pa.types.is_large_list(dtype) else pa.list_(fields[0])


def remove_encoding(dtype: pa.DataType) -> pa.DataType:
    """Return the scalar `dtype` without its dictionary or view encoding."""
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    if isinstance(dtype, pa.BaseExtensionType):
        return dtype
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(dtype, dtype)


def serialize_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def deserialize_schema(encoded_schema: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded_schema))) if encoded_schema else pa.schema([])
