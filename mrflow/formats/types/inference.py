"""Type inference for columns without a declared type.

Each batch infers the narrowest type for its values, and `widen_type` merges those types, so the result does not depend
on the partitioning. Files use the corresponding wide storage type, so the result rarely depends on the values either.
"""

import datetime as dt
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any

import pyarrow as pa

from mrflow.errors import OutputError
from mrflow.formats.record_conversion import (
    SEQUENCE_TYPES,
    make_unsupported_value_error,
    to_builtin,
    to_dict,
    to_dicts,
    to_list,
    transpose_to_columns,
)
from mrflow.formats.types.casting import cast_values_exact, get_nanoseconds, get_type_family
from mrflow.formats.types.schemas import ARROW_TYPE_BY_CLASS, EMPTY_STRUCT_PLACEHOLDER, WIDE_DECIMAL, map_leaf_types

_TYPE_HINT = "Use a single primitive type in the column, declare its type with schema=, or use format='records'."
_INFERRED_METADATA = {b"inferred": b"true"}
# Sentinel type for floats that are all NaN, which may be pandas' missing values of another type.
# No array is built with this type.
_ALL_NAN_TYPE = pa.float16()
_FAST_PATH_TYPES: dict[frozenset[type], pa.DataType] = {
    frozenset({cls}): ARROW_TYPE_BY_CLASS[cls] for cls in (bool, int, bytes, dt.date)
}
_INT64_DIGITS = 19


def infer_column(values: list[Any], name: str) -> tuple[pa.Field, pa.Array]:
    """Return the narrowest field `name` for `values`, and `values` as an array of that field's storage type."""
    first_value = values[0]
    with suppress(pa.ArrowException, ValueError, OverflowError):  # Fast path for the most common column types.
        if type(first_value) is str and (array := pa.array(values)).type == pa.string():
            return pa.field(name, pa.string(), metadata=_INFERRED_METADATA), array
        classes = frozenset(map(type, values)) - {type(None)}
        is_float = classes == {float} and first_value is not None and first_value == first_value
        if dtype := pa.float64() if is_float else _FAST_PATH_TYPES.get(classes):
            return pa.field(name, dtype, metadata=_INFERRED_METADATA), pa.array(values, dtype)
    field = pa.field(name, _infer_type(values, name), metadata=_INFERRED_METADATA)
    return field, cast_values_exact(values, _to_storage_field(field))


def _infer_type(values: list[Any], column_name: str) -> pa.DataType:
    if not set(map(type, values)) <= {type(None), list, dict, *ARROW_TYPE_BY_CLASS}:
        values = list(map(to_builtin, values))
    classes = sorted(set(map(type, values)) - {type(None)}, key=lambda cls: cls.__name__)
    dtype = pa.null()
    for cls in classes:
        class_dtype = _infer_homogeneous_type([value for value in values if type(value) is cls], column_name)
        dtype = widen_type(dtype, class_dtype, column_name)
    return dtype


def _infer_homogeneous_type(values: list[Any], column_name: str) -> pa.DataType:
    """Return the narrowest type for `values`, which are non-null and all of one class."""
    first_value = values[0]
    if to_dict(first_value) is not None:
        fields = transpose_to_columns(to_dicts(values, "parquet"), [], "parquet")
        return pa.struct(
            {name: _infer_type(field_values, f"{column_name}.{name}") for name, field_values in fields.items()}
        )
    if isinstance(first_value, SEQUENCE_TYPES):
        return pa.list_(_infer_type(list(chain.from_iterable(map(to_list, values))), column_name))
    if isinstance(first_value, float) and all(value != value for value in values):
        return _ALL_NAN_TYPE
    if isinstance(first_value, Decimal):
        return _infer_decimal_type(values, column_name)
    unit = "ns" if isinstance(first_value, dt.datetime | dt.timedelta) and any(map(get_nanoseconds, values)) else "us"
    if isinstance(first_value, dt.timedelta):
        return pa.duration(unit)
    if isinstance(first_value, dt.datetime | dt.time):
        is_aware_flags = {value.utcoffset() is not None for value in values}
        if len(is_aware_flags) > 1 or (isinstance(first_value, dt.time) and True in is_aware_flags):
            hint = "Only datetimes can have a time zone, and a column cannot mix aware and naive values."
            raise make_unsupported_value_error("parquet", first_value, hint, column_name)
        if isinstance(first_value, dt.datetime):
            return pa.timestamp(unit, "UTC" if True in is_aware_flags else None)
    for cls, dtype in ARROW_TYPE_BY_CLASS.items():
        if isinstance(first_value, cls):
            return dtype
    raise make_unsupported_value_error("parquet", first_value, _TYPE_HINT, column_name)


def _infer_decimal_type(values: list[Any], column_name: str) -> pa.DataType:
    if non_finite_values := [value for value in values if not value.is_finite()]:
        raise make_unsupported_value_error(
            "parquet", non_finite_values[0], "Use None for a missing number.", column_name
        )
    scale = max(0, -min(value.as_tuple().exponent for value in values))
    return _make_decimal_type(max(1, max(value.adjusted() for value in values) + 1), scale, column_name)


def _make_decimal_type(integer_digits: int, scale: int, column_name: str) -> pa.DataType:
    precision = integer_digits + scale
    if precision > 76:
        raise OutputError(
            f"parquet column {column_name!r} needs {precision} digits, but the maximum decimal precision is 76. "
            "Round its values."
        )
    return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)


def widen_type(left: pa.DataType, right: pa.DataType, column_name: str) -> pa.DataType:
    """Return the common supertype of `left` and `right`.

    Integers and floats widen to float64. The later cast checks that each integer is exactly representable.
    """
    if left == right:
        return left
    for first, second in (left, right), (right, left):
        families = get_type_family(first), get_type_family(second)
        if families[0] == "null":
            return second
        if families == ("int", "float"):
            return pa.float64()
        if first == _ALL_NAN_TYPE and families[1] not in ("null", "int"):
            return second
        if families == ("int", "decimal"):
            return widen_type(pa.decimal128(_INT64_DIGITS, 0), second, column_name)
    match get_type_family(left), get_type_family(right):
        case "list", "list":
            return pa.list_(widen_type(left.value_type, right.value_type, column_name))
        case "struct", "struct":
            return pa.struct(_widen_fields(left, right, f"{column_name}."))
        case "decimal", "decimal":
            integer_digits = max(left.precision - left.scale, right.precision - right.scale)
            return _make_decimal_type(integer_digits, max(left.scale, right.scale), column_name)
        case "duration", "duration":
            return pa.duration("ns")
        case "timestamp", "timestamp" if left.tz == right.tz:
            return pa.timestamp("ns", left.tz)
    raise OutputError(f"parquet column {column_name!r} holds both {left} and {right}. {_TYPE_HINT}")


def _widen_fields(left: Any, right: Any, name_prefix: str) -> list[pa.Field]:
    fields = {field.name: field for field in left}
    for field in right:
        existing_field = fields.setdefault(field.name, field)
        dtype = widen_type(existing_field.type, field.type, name_prefix + field.name)
        fields[field.name] = (existing_field if existing_field.metadata else field).with_type(dtype)
    return list(fields.values())


def widen_schema(left: pa.Schema, right: pa.Schema) -> pa.Schema:
    return pa.schema(_widen_fields(left, right, ""))


def _to_storage_field(field: pa.Field) -> pa.Field:
    if field.metadata == _INFERRED_METADATA:
        return pa.field(field.name, map_leaf_types(field.type, _to_storage_type))
    return field


def to_storage_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema(list(map(_to_storage_field, schema)))


def _to_storage_type(dtype: pa.DataType) -> pa.DataType:
    if get_type_family(dtype) == "decimal":
        max_integer_digits = WIDE_DECIMAL.precision - WIDE_DECIMAL.scale
        if dtype.precision - dtype.scale <= max_integer_digits and dtype.scale <= WIDE_DECIMAL.scale:
            return WIDE_DECIMAL
    if dtype == pa.struct([]):
        return EMPTY_STRUCT_PLACEHOLDER
    return pa.float64() if dtype == _ALL_NAN_TYPE else dtype
