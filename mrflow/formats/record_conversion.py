"""Conversion of records to rows and columns, and of values to cell text."""

import dataclasses
import datetime as dt
import enum
import numbers
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain, groupby, repeat
from operator import countOf
from typing import Any

import numpy as np

from mrflow.batch.groups import TUPLE_TYPES, OutOfCoreTuple
from mrflow.batch.keys import make_sort_keys
from mrflow.batch.row_batch import MAX_BATCH_RECORDS
from mrflow.errors import BadKeyError, OutputError, truncated_repr

_STR_FORMATTED_TYPES = (str, numbers.Number, np.bool_, np.datetime64, dt.date, dt.time, dt.timedelta, uuid.UUID)
SEQUENCE_TYPES = (list, set, frozenset, np.ndarray, *TUPLE_TYPES)
_PANDAS_NULL_TYPE_NAMES = ("NaTType", "NAType")


def make_unsupported_value_error(format: str, value: object, hint: str, column: str | None = None) -> OutputError:
    column_clause = "" if column is None else f" in column {column!r}"
    return OutputError(
        f"{format} output cannot represent the {type(value).__name__} {truncated_repr(value)}{column_clause}. {hint}"
    )


def to_builtin(value: Any) -> Any:
    """Return the built-in equivalent of an enum, a numpy scalar or a pandas null. Return any other `value` as is."""
    if isinstance(value, enum.Enum):
        return to_builtin(value.value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _convert_numpy_time(value)
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is np.ndarray and not value.ndim:
        return to_builtin(value[()])
    return None if type(value).__name__ in _PANDAS_NULL_TYPE_NAMES else value


def _convert_numpy_time(value: Any) -> Any:
    if not isinstance(value.item(), int):  # numpy returns an int if the unit is finer than `datetime` supports.
        return value.item()
    import pyarrow as pa  # Deferred to save start-up time.

    return pa.scalar(value).as_py()


def to_list(sequence: Any) -> list[Any]:
    """Convert `sequence`, one of the `SEQUENCE_TYPES`, to a list. A set is sorted to make the output deterministic."""
    items: list[Any] = (
        sequence.tolist() if isinstance(sequence, np.ndarray) and sequence.dtype.kind in "biuf" else list(sequence)
    )
    if not isinstance(sequence, set | frozenset):
        return items
    try:
        sort_keys = make_sort_keys(items)
    except BadKeyError:
        raise make_unsupported_value_error(
            "This", sequence, "Its elements cannot be sorted. Convert it to a list."
        ) from None
    return [items[index] for index in sorted(range(len(items)), key=sort_keys.__getitem__)]


def format_cells(
    values: list[Any], format: str, hint: str, column: str | None = None, *, allow_none: bool = True
) -> list[str]:
    """Return `values` as text, with None as "" if `allow_none`. Raise `OutputError` for a non-scalar value."""
    types = set(map(type, values))
    if types <= {str}:
        return values
    if types <= {str, int, float, bool}:
        return list(map(str if str in types else repr, values))  # For numbers, `repr` equals `str` and is faster.

    def format_cell(value: object) -> str:
        if not isinstance(value, np.generic) or (isinstance(value, np.datetime64) and value != value):
            value = to_builtin(value)
        if isinstance(value, Decimal) and value.adjusted() < 0:  # `str` gives 0E-10 for a zero with ten decimals.
            return f"{value:f}"
        if isinstance(value, _STR_FORMATTED_TYPES):
            return str(value)
        if value is None and allow_none:
            return ""
        raise make_unsupported_value_error(format, value, hint, column)

    return list(map(format_cell, values))


def flatten_record(record: Any, container_types: tuple[type, ...] = TUPLE_TYPES) -> list[Any]:
    """Return the fields of `record`, flattened by one level: `(key, (a, b))` has three fields.

    Deeper tuples are not flattened, because the columns would shift where a join emits None instead of a tuple.
    """
    fields: list[Any] = []
    items: Any = record if isinstance(record, (list, *container_types)) else [record]
    for item in items:
        if isinstance(item, container_types):
            fields += item  # type: ignore[arg-type]
        else:
            fields.append(item)
    return fields


def has_large_group(record: Any) -> bool:
    """Return True if `record` is or contains a large group, so that its line should be encoded incrementally."""
    return isinstance(record, (list, *TUPLE_TYPES)) and (_is_large_group(record) or any(map(_is_large_group, record)))


def _is_large_group(value: object) -> bool:
    return isinstance(value, OutOfCoreTuple) or (isinstance(value, tuple) and len(value) > MAX_BATCH_RECORDS)


def iter_line_fragments(
    record: Any,
    encode_fields: Callable[[list[Any]], bytes],
    delimiter: str,
    container_types: tuple[type, ...] = TUPLE_TYPES,
) -> Iterator[bytes]:
    """Yield the line of the flattened `record` in fragments, calling `encode_fields` on one batch of fields each."""
    separator = b""
    for fields in filter(None, _iter_field_batches(record, container_types)):
        yield separator + encode_fields(fields)
        separator = delimiter.encode()
    yield b"\n"


def _iter_field_batches(record: Any, container_types: tuple[type, ...]) -> Iterator[list[Any]]:
    for items in _iter_slices(record):
        for is_large, run in groupby(items, _is_large_group):
            if is_large:
                yield from chain.from_iterable(map(_iter_slices, run))
            else:
                yield flatten_record(list(run), container_types)


def _iter_slices(values: Any) -> Iterator[list[Any]]:
    if isinstance(values, OutOfCoreTuple):
        return values.iter_chunks()
    return (list(values[start : start + MAX_BATCH_RECORDS]) for start in range(0, len(values), MAX_BATCH_RECORDS))


def to_dict(record: Any) -> dict[Any, Any] | None:
    """Return the fields of `record` by name, or None if it has no named fields."""
    if isinstance(record, dict):
        return record
    if isinstance(record, Mapping):
        return dict(record)
    if isinstance(record, tuple) and hasattr(record, "_fields"):
        return dict(zip(record._fields, record, strict=True))
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return None


def to_dicts(records: list[Any], format: str, names: Sequence[str] = ()) -> list[dict[Any, Any]]:
    """Convert `records` to dicts. With a schema's column `names`, a record may also be a tuple in that order."""
    if countOf(map(type, records), dict) == len(records):
        return records

    def convert_record(record: Any) -> dict[Any, Any]:
        if (fields := to_dict(record)) is not None:
            return dict(fields)
        if names and isinstance(record, (list, *TUPLE_TYPES)):
            for values in record, flatten_record(record):
                if len(values) == len(names):
                    return dict(zip(names, values, strict=True))
        tuple_hint = f", or a tuple of the schema's {len(names)} fields" if names else ""
        raise make_unsupported_value_error(
            format, record, f"Make every record a dict, named tuple or dataclass{tuple_hint}."
        )

    return list(map(convert_record, records))


def transpose_to_columns(rows: list[dict[Any, Any]], known_names: list[str], format: str) -> dict[str, list[Any]]:
    """Transpose `rows` to columns: `known_names`, then new names in order of appearance. A missing value is None."""
    names = dict.fromkeys(known_names or (rows[0] if rows else ()))
    columns: dict[Any, list[Any]] = {}
    with suppress(KeyError):
        if countOf(map(len, rows), len(names)) == len(rows):  # Fast path: every row has exactly these keys.
            columns = {name: [row[name] for row in rows] for name in names}
    for row in () if columns else rows:
        names.update(dict.fromkeys(row))
    for name in names:
        if not isinstance(name, str):
            raise make_unsupported_value_error(
                format, name, "It is used as a column name, and column names must be strings."
            )
    return columns or {name: [row.get(name) for row in rows] for name in names}


def transpose_to_dicts(names: list[Any], columns: list[list[Any]], row_count: int) -> list[dict[Any, Any]]:
    """Transpose `columns` to `row_count` dicts keyed by `names`."""
    # Copying a template dict and filling it column by column takes half the time of `dict(zip(...))`.
    rows = list(map(dict.copy, repeat(dict.fromkeys(names), row_count)))
    for name, column in zip(names, columns, strict=True):
        for row, value in zip(rows, column, strict=True):
            row[name] = value
    return rows
