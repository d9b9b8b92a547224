"""Lossless casts to Arrow types. Where pyarrow would truncate 1.5 to 1 or drop a struct field, these raise an error."""

from __future__ import annotations

import datetime as dt
import json
import math
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import accumulate, chain
from typing import Any, cast

import pyarrow as pa

from mrflow.errors import ConversionError, OutputError, truncated_repr
from mrflow.formats.record_conversion import SEQUENCE_TYPES, to_builtin, to_dict, to_list
from mrflow.formats.types.schemas import EMPTY_STRUCT_PLACEHOLDER, ENUM_VALUES_KEY
from mrflow.formats.types.value_parsers import NanosecondTimestamp

_CAST_ERRORS = (pa.ArrowException, ArithmeticError, ValueError, TypeError)
_NONE_TYPE = type(None)
_FAMILY_PREDICATES: dict[str, tuple[Callable[[pa.DataType], bool], ...]] = {
    "null": (pa.types.is_null,),
    "bool": (pa.types.is_boolean,),
    "int": (pa.types.is_integer,),
    "float": (pa.types.is_floating,),
    "decimal": (pa.types.is_decimal,),
    "string": (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view),
    "binary": (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view, pa.types.is_fixed_size_binary),
    "date": (pa.types.is_date,),
    "timestamp": (pa.types.is_timestamp,),
    "time": (pa.types.is_time,),
    "duration": (pa.types.is_duration,),
    "list": (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list),
    "struct": (pa.types.is_struct,),
    "map": (pa.types.is_map,),
    "dictionary": (pa.types.is_dictionary,),
    "extension": (lambda dtype: isinstance(dtype, pa.BaseExtensionType),),
}
# For each family, the only Python class whose values pyarrow either converts exactly or rejects.
_NATIVE_CLASSES: dict[str, type] = {
    "bool": bool,
    "int": int,
    "float": float,
    "string": str,
    "binary": bytes,
    "date": dt.date,
}
_TEMPORAL_CLASSES = {"timestamp": dt.datetime, "time": dt.time, "duration": dt.timedelta}


def get_type_family(dtype: pa.DataType) -> str:
    """Return the family name of `dtype`. Types in one family differ only in range, precision or memory layout."""
    for family, predicates in _FAMILY_PREDICATES.items():
        if any(predicate(dtype) for predicate in predicates):
            return family
    return "other"


def cast_values_exact(values: list[Any], field: pa.Field) -> pa.Array:
    """Cast `values` to the type of `field`, or raise `OutputError` naming the column and the first invalid value."""
    try:
        return _build_field_array(values, field)
    except _CAST_ERRORS as error:
        for value in values:
            try:
                _build_field_array([value], field)
            except _CAST_ERRORS:
                raise _make_cast_error(value, field) from None
        raise OutputError(f"The column {field.name!r} ({field.type}) cannot hold its values: {error}") from None


def _make_cast_error(value: object, field: pa.Field) -> OutputError:
    type_name = f"{field.type}{'' if field.nullable else ' not null'}"
    return ConversionError(
        f"The column {field.name!r} has the type {type_name}, which cannot hold the {type(value).__name__} "
        f"{truncated_repr(value)}."
    )


def _build_field_array(values: list[Any], field: pa.Field) -> pa.Array:
    array = _build_array(values, field.type)
    if array.null_count and not field.nullable:
        raise ValueError("null value in a non-nullable field")
    if ENUM_VALUES_KEY in (field.metadata or ()):
        allowed_values = {None, *json.loads(field.metadata[ENUM_VALUES_KEY])}
        if not allowed_values.issuperset(array.unique().to_pylist()):
            raise ValueError("the value is not a category of the enum")
    return array


def _build_array(values: list[Any], dtype: pa.DataType) -> pa.Array:
    family, classes = get_type_family(dtype), set(map(type, values)) - {_NONE_TYPE}
    if not classes or (classes == {_NATIVE_CLASSES.get(family)} and (family != "float" or dtype == pa.float64())):
        if family in _NATIVE_CLASSES or family in _NESTED_BUILDERS:
            return pa.array(values, dtype)
        return pa.nulls(len(values), dtype)
    if not classes <= {list, dict, Decimal, dt.datetime}:
        values = list(map(to_builtin, values))
        if family != "float":  # pandas uses NaN for a missing value of any type.
            values = [None if type(value) is float and value != value else value for value in values]
    if family == "dictionary":
        return _build_array(values, dtype.value_type).dictionary_encode().cast(dtype)
    if family == "extension":
        storage_values = [value.bytes if isinstance(value, uuid.UUID) else value for value in values]
        return pa.ExtensionArray.from_storage(dtype, _build_array(storage_values, dtype.storage_type))
    if family in _NESTED_BUILDERS:
        return _build_nested_array(values, dtype, _NESTED_BUILDERS[family])
    if family in _TEMPORAL_CLASSES:
        return _build_temporal_array(values, dtype, _TEMPORAL_CLASSES[family])
    convert_value = _CONVERTERS.get(family, _reject_value)
    array = pa.array([None if value is None else convert_value(value) for value in values], dtype)
    if family == "float" and dtype != pa.float64():
        _raise_if_overflow(values, array)
    return array


def _reject_value(value: object) -> Any:
    raise TypeError(f"cannot cast a value of type {type(value).__name__}")


def _make_type_check(*classes: type) -> Callable[[Any], Any]:
    """Return a function that returns its argument if it is an instance of `classes`, and raises `TypeError` if not."""
    return lambda value: value if isinstance(value, classes) else _reject_value(value)


def _require_number(value: Any) -> Any:
    return value if isinstance(value, int | float | Decimal) and not isinstance(value, bool) else _reject_value(value)


def _to_exact_int(value: Any) -> int:
    return int(value) if int(_require_number(value)) == value else cast(int, _reject_value(value))


def _to_exact_float(value: Any) -> float:
    number = float(_require_number(value))
    return number if number == value or number != number or Decimal(repr(number)) == value else _reject_value(value)


def _to_decimal(value: Any) -> Decimal:
    """Convert `value` to a `Decimal`. A float is converted from its `repr`, not from its binary value."""
    return Decimal(repr(value) if isinstance(value, float) else _require_number(value))


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "bool": _make_type_check(bool),
    "int": _to_exact_int,
    "float": _to_exact_float,
    "decimal": _to_decimal,
    "string": lambda value: str(value) if isinstance(value, uuid.UUID) else _make_type_check(str)(value),
    "binary": _make_type_check(bytes, bytearray),
    "date": lambda value: _reject_value(value) if isinstance(value, dt.datetime) else _make_type_check(dt.date)(value),
}


def _raise_if_overflow(values: list[Any], array: pa.Array) -> None:
    for input_value, cast_value in zip(values, array.cast(pa.float64()).to_pylist(), strict=True):
        if cast_value is not None and math.isinf(cast_value) and cast_value != input_value:
            raise OverflowError(f"the value overflows {array.type}")


def _build_temporal_array(values: list[Any], dtype: pa.DataType, cls: type) -> pa.Array:
    """Convert `values` in a lossless time unit, then cast to `dtype`. That cast raises if it would lose precision."""
    time_zone = getattr(dtype, "tz", None)
    if any(type(value) is NanosecondTimestamp for value in values):
        other_values = _build_temporal_array(
            [None if type(value) is NanosecondTimestamp else value for value in values], dtype, cls
        )
        counts = zip(values, other_values.view(pa.int64()).to_pylist(), strict=True)
        return pa.array([int(value) if type(value) is NanosecondTimestamp else count for value, count in counts], dtype)
    non_null_values = [_make_type_check(cls)(value) for value in values if value is not None]
    if cls is not dt.timedelta and any((value.utcoffset() is None) != (time_zone is None) for value in non_null_values):
        raise ValueError("the type and its values must be either all timezone-aware or all naive")
    unit = "ns" if any(map(get_nanoseconds, non_null_values)) else "us"
    if cls is dt.datetime:
        lossless_dtype = pa.timestamp(unit, time_zone)
    else:
        lossless_dtype = pa.time64(unit) if cls is dt.time else pa.duration(unit)
    return pa.array(values, lossless_dtype).cast(dtype)


def get_nanoseconds(value: object) -> int:
    """Return the nanosecond component of `value` if it is a pandas `Timestamp` or `Timedelta`, and 0 otherwise."""
    return getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)


def _build_nested_array(values: list[Any], dtype: pa.DataType, build_array: Callable[..., pa.Array]) -> pa.Array:
    """Call `build_array` with each null replaced by a masked placeholder, since Arrow requires valid child values."""
    null_mask = [value is None for value in values]
    if all(null_mask):
        return pa.array(values, dtype)
    if not any(null_mask):
        return build_array(values, dtype, None)
    is_fixed_width = pa.types.is_struct(dtype) or pa.types.is_fixed_size_list(dtype)
    placeholder = values[null_mask.index(False)] if is_fixed_width else []
    return build_array([placeholder if value is None else value for value in values], dtype, pa.array(null_mask))


def _build_offsets(lists: list[Any], dtype: pa.DataType) -> pa.Array:
    return pa.array([0, *accumulate(map(len, lists))], pa.int64() if pa.types.is_large_list(dtype) else pa.int32())


def _build_list_array(values: list[Any], dtype: pa.DataType, null_mask: pa.Array | None) -> pa.Array:
    lists = [value if type(value) is list else to_list(_make_type_check(*SEQUENCE_TYPES)(value)) for value in values]
    items = _build_field_array(list(chain.from_iterable(lists)), dtype.value_field)
    if pa.types.is_fixed_size_list(dtype):
        if any(len(list_value) != dtype.list_size for list_value in lists):
            raise ValueError(f"the list length is not {dtype.list_size}")
        return pa.FixedSizeListArray.from_arrays(items, type=dtype, mask=null_mask)
    cls = pa.LargeListArray if pa.types.is_large_list(dtype) else pa.ListArray
    return cls.from_arrays(_build_offsets(lists, dtype), items, type=dtype, mask=null_mask)


def _build_struct_array(values: list[Any], dtype: pa.DataType, null_mask: pa.Array | None) -> pa.Array:
    rows = [value if type(value) is dict else _make_type_check(Mapping)(to_dict(value)) for value in values]
    if set(chain.from_iterable(rows)) - {field.name for field in [*dtype, *EMPTY_STRUCT_PLACEHOLDER]}:
        raise ValueError("the value has a field that is not in the struct type")
    if not dtype.num_fields:
        return pa.array(rows, dtype, mask=null_mask)
    columns = [_build_field_array([row.get(field.name) for row in rows], field) for field in dtype]
    return pa.StructArray.from_arrays(columns, fields=list(dtype), mask=null_mask)


def _build_map_array(values: list[Any], dtype: pa.DataType, null_mask: pa.Array | None) -> pa.Array:
    """Build a map array from `values`, each of which is a dict or a list of (key, value) pairs."""
    maps = [list(value.items()) if isinstance(value, Mapping) else _make_type_check(list)(value) for value in values]
    pairs = [_make_type_check(tuple, list)(pair) for pair in chain.from_iterable(maps)]
    keys = _build_field_array([key for key, _ in pairs], dtype.key_field)
    items = _build_field_array([item for _, item in pairs], dtype.item_field)
    return pa.MapArray.from_arrays(_build_offsets(maps, dtype), keys, items, type=dtype, mask=null_mask)


_NESTED_BUILDERS = {"list": _build_list_array, "struct": _build_struct_array, "map": _build_map_array}


def cast_column_exact(column: Any, field: pa.Field) -> Any:
    """Cast the Arrow `column` to the type of `field`, by the same rules as `cast_values_exact`."""
    if not (column.null_count and not field.nullable) and ENUM_VALUES_KEY not in (field.metadata or ()):
        if column.type == field.type:
            return column
        if _is_lossless_cast(column.type, field.type):
            with suppress(pa.ArrowException):
                return column.cast(field.type)
    return cast_values_exact(to_python_values(column), field)


def _is_lossless_cast(source: pa.DataType, target: pa.DataType) -> bool:
    """Return True if Arrow's cast from `source` to `target` either preserves every value or raises."""
    source, target = (
        dtype.value_type if get_type_family(dtype) == "dictionary" else dtype for dtype in (source, target)
    )
    families = get_type_family(source), get_type_family(target)
    if families == ("list", "list"):
        return _is_lossless_cast(source.value_type, target.value_type)
    if families == ("map", "map"):
        are_keys_lossless = _is_lossless_cast(source.key_type, target.key_type)
        return are_keys_lossless and _is_lossless_cast(source.item_type, target.item_type)
    if families == ("struct", "struct"):
        has_same_names = [field.name for field in source] == [field.name for field in target]
        return has_same_names and all(
            _is_lossless_cast(source_field.type, target_field.type)
            for source_field, target_field in zip(source, target, strict=True)
        )
    if families == ("timestamp", "timestamp"):
        return (source.tz is None) == (target.tz is None)
    if families == ("float", "float"):
        return bool(source.bit_width <= target.bit_width)
    return families[0] in (families[1], "null") or families == ("int", "float")


def conform_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `table` with exactly the columns and types of `schema`. Missing columns are filled with nulls."""
    if table.schema == schema and not any(ENUM_VALUES_KEY in (field.metadata or ()) for field in schema):
        return table
    column_names = set(table.schema.names)
    columns = [table[field.name] if field.name in column_names else pa.nulls(len(table)) for field in schema]
    return pa.table(list(map(cast_column_exact, columns, schema)), schema=schema)


def to_python_values(column: Any) -> list[Any]:
    dtype = column.type
    is_numeric = pa.types.is_integer(dtype) or pa.types.is_float64(dtype)
    if pa.types.is_string(dtype) or (is_numeric and not column.null_count):  # NumPy converts these faster.
        return cast(list[Any], column.to_numpy(zero_copy_only=False).tolist())
    if "time64[ns]" in str(dtype):  # pyarrow silently truncates the nanoseconds if pandas is installed.
        times = (leaf for leaf in iter_leaf_arrays(column) if leaf.type == pa.time64("ns"))
        if any((leaf.drop_null().view(pa.int64()).to_numpy() % 1000).any() for leaf in times):
            raise ValueError("a time of day with nanoseconds")
    return cast(list[Any], column.to_pylist(maps_as_pydicts="strict") if "map<" in str(dtype) else column.to_pylist())


def iter_leaf_arrays(column: Any) -> Iterator[pa.Array]:
    """Yield the scalar values at every depth of the Arrow `column`."""
    if isinstance(column, pa.ChunkedArray):
        children = column.chunks
    elif pa.types.is_nested(column.type):
        children = column.flatten() if pa.types.is_struct(column.type) else [column.values]
    else:
        children = []
        yield column
    for child in children:
        yield from iter_leaf_arrays(child)
