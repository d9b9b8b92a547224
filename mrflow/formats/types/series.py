"""Exact conversion between Python values, text and Polars series, for types of any depth."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import polars as pl

from mrflow.batch.polars_batch import Schema, build_frame_from_columns
from mrflow.errors import ConversionError, OutputError, UsageError, is_transient_error, truncated_repr
from mrflow.formats.record_conversion import to_dict, to_dicts, transpose_to_columns
from mrflow.formats.types.value_parsers import BOOLEAN_LITERALS, Parser, unwrap_optional
from mrflow.tokens import fingerprint_token

RowErrors = dict[int, Exception]  # The error of each row index whose value could not be converted.

# Polars builds these types exactly from values of exactly one class, or raises.
_NATIVE_CLASSES: dict[Any, type] = {pl.Boolean: bool, pl.Int64: int, pl.Float64: float, pl.String: str}
_DATE, _TIME = r"[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}", r"[0-9]{2}:[0-9]{2}:[0-5][0-9]"
_FRACTION_DIGITS = {"ms": 3, "us": 6, "ns": 9}


def to_polars_type(dtype: Any) -> pl.DataType:
    """Convert `dtype`: a Polars type, or a Python type such as `int` or `int | None`."""
    if unwrap_optional(dtype) is Decimal:
        return pl.Decimal(38, 18)
    with suppress(TypeError, ValueError):
        schema = pl.Schema({"column": dtype() if isinstance(dtype, pl.datatypes.DataTypeClass) else dtype})
        if schema["column"] != pl.Object:
            return schema["column"]
    raise UsageError(
        f"{dtype!r} is not a valid column type for a table. Pass a Polars type such as pl.Decimal(15, 2), or int, "
        "float, str, bool, date, datetime or time."
    )


def to_polars_schema(user_schema: Any) -> Schema:
    """Convert `user_schema`, which is a dict of column name to type or an Arrow schema."""
    if hasattr(user_schema, "__arrow_c_schema__") and not isinstance(user_schema, dict):
        return dict(pl.Schema(user_schema))
    return {name: to_polars_type(dtype) for name, dtype in user_schema.items()}


def serialize_polars_schema(schema: Schema) -> str:
    """Serialize `schema` for a manifest, in the Arrow IPC format, which is stable across Polars versions."""
    from mrflow.formats.types.schemas import serialize_schema  # Deferred: importing pyarrow slows start-up.

    return serialize_schema(pl.Schema(schema).to_arrow())


def deserialize_polars_schema(encoded_schema: str) -> Schema:
    from mrflow.formats.types.schemas import deserialize_schema  # Deferred: importing pyarrow slows start-up.

    return to_polars_schema(deserialize_schema(encoded_schema))


def build_series(name: str, values: list[Any], dtype: pl.DataType) -> pl.Series:
    """Return `values` as a series of `dtype`, by the rules of the Parquet writer. Raise `OutputError` if inexact."""
    if set(map(type, values)) <= {type(None), _NATIVE_CLASSES.get(type(dtype))}:
        with suppress(TypeError, ValueError, OverflowError):
            return pl.Series(name, values, dtype)
    from mrflow.formats.types import casting, schemas  # Deferred: importing pyarrow slows start-up.

    if dtype in (pl.Int128, pl.UInt128):  # Arrow has no 128-bit integers.
        return build_series(name, values, pl.Decimal(38, 0)).cast(dtype)
    try:
        arrow_type = schemas.map_leaf_types(schemas.to_arrow_type(dtype), schemas.remove_encoding)
        return pl.Series(name, casting.cast_values_exact(values, schemas.make_field(name, arrow_type))).cast(dtype)
    except pl.exceptions.InvalidOperationError:
        raise ConversionError(f"The column {name!r} has a value that is not a category of {dtype}.") from None


@fingerprint_token("frame_of")
def build_frame(records: list[Any], schema: Schema) -> pl.DataFrame:
    """Convert `records`, which have named fields or are tuples in `schema` order, without losing a field or digit."""
    if isinstance(records[0], tuple | list) and to_dict(records[0]) is None:
        for record in records:
            if not isinstance(record, tuple | list) or len(record) != len(schema):
                raise UsageError(
                    f"The record {truncated_repr(record)} does not have the {len(schema)} fields of the schema."
                )
        columns = dict(zip(schema, map(list, zip(*records, strict=True)), strict=True))
    else:
        columns = transpose_to_columns(to_dicts(records, "A table's"), list(schema), "A table's")
    if extra_names := columns.keys() - schema.keys():
        raise UsageError(
            f"A record has the field {min(extra_names)!r}, which is not in the schema. "
            "Add the field to schema=, or remove it from the record."
        )
    try:
        return build_frame_from_columns(build_series(name, columns[name], dtype) for name, dtype in schema.items())
    except OutputError as error:
        raise UsageError(f"{getattr(error, 'reason', error)} Convert the value, or change schema=.") from None


def infer_polars_type(name: str, values: list[Any]) -> pl.DataType:
    """Infer a Polars dtype for `values`. `build_series` reports a value that it cannot represent losslessly."""
    if Decimal in set(map(type, values)):  # Polars panics on a NaN or infinite Decimal.
        values = [Decimal() if type(value) is Decimal and not value.is_finite() else value for value in values]
    try:
        return pl.Series(name, values, strict=False).dtype
    except (TypeError, ValueError, OverflowError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"The column {name!r} cannot hold a value: {reason}. Convert it, or pass schema=.") from None


def convert_values(name: str, values: list[Any], dtype: pl.DataType, convert: Parser) -> tuple[pl.Series, RowErrors]:
    """Return `convert` of each of `values` as a series of `dtype`, with null for each value that has an error."""
    errors: RowErrors = {}

    def map_values(function: Parser, inputs: list[Any]) -> Iterator[Any]:
        for index, value in enumerate(inputs):
            try:
                yield function(value)
            except Exception as error:
                if is_transient_error(error):
                    raise
                errors[index] = ValueError(error.reason) if isinstance(error, ConversionError) else error
                yield None

    def validate_value(value: Any) -> Any:
        build_series(name, [value], dtype)
        return value

    values = list(map_values(convert, values))
    with suppress(OutputError):
        return build_series(name, values, dtype), errors
    return build_series(name, list(map_values(validate_value, values)), dtype), errors


def parse_texts(
    texts: pl.Series, dtype: pl.DataType, parse: Parser, can_vectorize: bool | pl.Series = True
) -> tuple[pl.Series, RowErrors]:
    """Like `convert_values`, but vectorized for the `texts` that are in the canonical notation of `dtype`.

    A result depends only on its own text. `can_vectorize` may be a mask, and is false where only `parse` may decide.
    """
    if isinstance(can_vectorize, pl.Series):
        values = _parse_canonical(texts.set(~can_vectorize.fill_null(True), None), dtype)
    else:
        values = _parse_canonical(texts, dtype) if can_vectorize else pl.Series([None] * len(texts), dtype=dtype)
    if values.null_count() == texts.null_count():
        return values.alias(texts.name), {}
    is_unparsed = values.is_null() & texts.is_not_null()
    distinct_texts = texts.filter(is_unparsed).unique(maintain_order=True)
    distinct_values, errors = convert_values(texts.name, distinct_texts.to_list(), dtype, parse)
    indices = texts.replace_strict(distinct_texts, range(len(distinct_texts)), default=None, return_dtype=pl.UInt32)
    bad_rows = indices.is_in(list(errors)).arg_true()
    row_errors = {row: errors[index] for row, index in zip(bad_rows, indices.gather(bad_rows), strict=True)}
    return distinct_values.gather(indices).zip_with(is_unparsed, values), row_errors


def _parse_canonical(texts: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Parse `texts` with Polars, giving null for any that Polars could round, wrap or read by other rules."""

    def nullify_non_matches(pattern: str) -> pl.Series:
        return texts.set(~texts.str.contains(f"^(?:{pattern})$").fill_null(True), None)

    if dtype == pl.Boolean:
        return texts.str.to_lowercase().replace_strict(BOOLEAN_LITERALS, default=None, return_dtype=dtype)
    if dtype == pl.Date:
        return nullify_non_matches(_DATE).str.to_date("%Y-%m-%d", strict=False)
    if dtype == pl.Time:
        return nullify_non_matches(rf"{_TIME}(\.[0-9]{{1,9}})?").str.to_time("%H:%M:%S%.f", strict=False)
    if isinstance(dtype, pl.Datetime):
        fraction = rf"(\.[0-9]{{1,{_FRACTION_DIGITS[dtype.time_unit]}}}0*)?"
        offset, offset_format = (r"(Z|[-+][0-9]{2}(:?[0-9]{2})?)", "%#z") if dtype.time_zone else ("", "")
        texts = nullify_non_matches(f"{_DATE}[T ]{_TIME}{fraction}{offset}").str.replace(" ", "T", literal=True)
        if dtype.time_unit == "ns":  # Polars wraps around outside these years.
            texts = texts.set(~((texts >= "1678") & (texts < "2262")).fill_null(True), None)
        datetime_format = "%Y-%m-%dT%H:%M:%S%.f" + offset_format
        return texts.str.to_datetime(datetime_format, time_unit=dtype.time_unit, strict=False).cast(dtype)
    if isinstance(dtype, pl.Decimal):
        return nullify_non_matches(rf"[-+]?[0-9]+(\.[0-9]{{0,{dtype.scale}}}0*)?").cast(dtype, strict=False)
    if dtype.is_float():
        values = texts.cast(dtype, strict=False)
        return values.set(values.is_infinite().fill_null(False), None)
    if dtype.is_integer() or isinstance(dtype, pl.String | pl.Categorical | pl.Enum):
        return texts.cast(dtype, strict=False)
    return pl.Series([None] * len(texts), dtype=dtype)


def iter_leaves(column: pl.Series) -> Iterator[pl.Series]:
    """Yield the scalar values at every depth of `column`, as one series for each leaf of its type."""
    children: Iterable[pl.Series] = ()
    if column.dtype == pl.Struct:
        children = column.drop_nulls().struct.unnest()
    elif isinstance(column.dtype, pl.List | pl.Array):
        children = [column.explode(empty_as_null=False, keep_nulls=False)]
    elif isinstance(column.dtype, pl.Map):
        children = [column.map.entries()]
    else:
        yield column
    for child in children:
        yield from iter_leaves(child)


def map_leaves(expression: pl.Expr, dtype: Any, transform: Callable[[pl.Expr, pl.DataType], pl.Expr]) -> pl.Expr:
    """Return `expression`, which has the type `dtype`, with `transform` applied to the scalars at every depth."""
    if isinstance(dtype, pl.Struct):
        fields = [map_leaves(pl.field(field.name), field.dtype, transform).alias(field.name) for field in dtype.fields]
        return expression.struct.with_fields(fields) if fields else expression
    if isinstance(dtype, pl.List | pl.Array):
        lists = expression.arr.to_list() if isinstance(dtype, pl.Array) else expression
        return lists.list.eval(map_leaves(pl.element(), dtype.inner, transform))
    return transform(expression, dtype)


def has_nanoseconds(column: pl.Series) -> bool:
    return any(
        (leaf.to_physical() % 1000 != 0).any()
        for leaf in iter_leaves(column)
        if leaf.dtype == pl.Time or getattr(leaf.dtype, "time_unit", None) == "ns"
    )


def validate_python_compatible(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame`, or raise `UsageError` if converting it to Python objects would truncate a value."""
    for column in filter(has_nanoseconds, frame):
        raise UsageError(
            f"column {column.name!r} has nanoseconds, which Python's temporal types cannot represent. "
            "Cast it to pl.Int64 or pl.String, or to a dtype with microsecond precision."
        )
    return frame
