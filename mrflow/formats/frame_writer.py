"""Encoding of DataFrames as the chunks of each format's `Writer`, with the bytes that it writes for the same rows."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import polars as pl

from mrflow.batch.polars_batch import PolarsBatch, build_frame_from_columns
from mrflow.batch.row_batch import RowBatch
from mrflow.errors import OutputError, UsageError
from mrflow.formats.base import Chunk, Writer
from mrflow.formats.record_conversion import format_cells
from mrflow.formats.types.series import iter_leaves, map_leaves, validate_python_compatible
from mrflow.storage.blocks import encode_segment

_TEXT_TYPES = (pl.String, pl.Categorical, pl.Enum)


def encode_frame(frame: pl.DataFrame, writer: Writer) -> Chunk:
    format = writer.options.format
    for column in frame if format in ("parquet", "records") or writer.schema_enforcer else ():
        if any(leaf.dtype in (pl.Int128, pl.UInt128) for leaf in iter_leaves(column.clear())):
            raise OutputError(
                f"{format} output cannot hold the 128-bit column {column.name!r}. Cast it to pl.Decimal(38, 0)."
            )
    try:
        if writer.schema_enforcer and format != "parquet":
            frame = pl.DataFrame(writer.schema_enforcer.conform_table(to_arrow_table(frame)))
        return _ENCODERS[format](frame, writer)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, UsageError) as error:
        message = str(error).partition("\n")[0].removesuffix(".")
        raise OutputError(
            f"{format} output cannot hold this table: {message}. Use format='parquet' or 'records'."
        ) from None


def to_arrow_table(frame: pl.DataFrame) -> Any:
    return frame.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())


def _encode_parquet(frame: pl.DataFrame, writer: Any) -> Chunk:
    from mrflow.formats.parquet.writer import encode_table  # Deferred: importing pyarrow slows start-up.

    return encode_table(to_arrow_table(frame), writer)


def _format_times(frame: pl.DataFrame, separator: str) -> pl.DataFrame:
    """Return `frame` with datetimes and times at any depth as in `isoformat`, but without losing nanoseconds."""

    def format_time(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        if dtype != pl.Time and not isinstance(dtype, pl.Datetime):
            return values
        date = "" if dtype == pl.Time else f"%Y-%m-%d{separator}"
        offset = "%:z" if getattr(dtype, "time_zone", None) else ""
        texts = values.dt.to_string(f"{date}%H:%M:%S%.9f{offset}").str.replace(".000000000", "", literal=True)
        return texts.str.replace(r"(\.\d{6})000", "$1")

    return frame.with_columns(
        map_leaves(pl.nth(index), column.dtype, format_time).alias(column.name)
        for index, column in enumerate(frame)
        if any(leaf.dtype in (pl.Time, pl.Datetime) for leaf in iter_leaves(column.clear()))
    )


def _format_column(column: pl.Series, format: str) -> pl.Series:
    """Return `column`, converted to strings unless Polars formats its values as Python's `str` does."""
    dtype = column.dtype
    if dtype.is_float():
        indices = ((column.abs() < 1e-4) & (column != 0) | column.is_nan()).arg_true()
        texts = [str(float(text)) for text in column.gather(indices).cast(pl.String)]
        return column.cast(pl.String).scatter(indices, texts) if texts else column
    if dtype == pl.Boolean:
        return column.replace_strict({True: "True", False: "False"}, return_dtype=pl.String)
    if dtype.is_numeric() or dtype in (pl.Date, pl.String):
        return column
    if dtype in (pl.Null, *_TEXT_TYPES):
        return column.cast(pl.String)
    values = validate_python_compatible(column.to_frame()).to_series().to_list()
    cells = format_cells(values, format, "Use format='jsonl', 'parquet' or 'records'.", column.name)
    return pl.Series(column.name, cells, pl.String).set(column.is_null(), None)


def _format_columns(frame: pl.DataFrame, format: str) -> pl.DataFrame:
    return build_frame_from_columns(_format_column(column, format) for column in _format_times(frame, " "))


def _encode_delimited(has_header: bool, frame: pl.DataFrame, writer: Any) -> Chunk:
    frame = _format_columns(frame, writer.options.format)
    data = frame.write_csv(include_header=False, separator=writer.delimiter).encode()
    is_blank = [
        (pl.nth(index).str.strip_chars() == "").fill_null(True) if dtype == pl.String else pl.nth(index).is_null()
        for index, dtype in enumerate(frame.dtypes)
    ]
    if "\ufeff".encode() in data or frame.select(pl.all_horizontal(is_blank).any()).item():  # These need quotes.
        data = writer.encode_columns({column.name: column.cast(pl.String).to_list() for column in frame})
    return Chunk.from_bytes(data, len(frame), json.dumps(frame.columns) if has_header else "")


def _is_json_native(leaf: pl.Series) -> bool:
    """Return True if Polars encodes `leaf` as the row writer does. It writes NaN as null, and 1e16 with a sign."""
    if leaf.dtype.is_float():
        return (leaf.abs() < 1e16).all()
    return leaf.dtype.is_integer() or leaf.dtype in (pl.Null, pl.Boolean, pl.Date, *_TEXT_TYPES)


def _encode_jsonl(frame: pl.DataFrame, writer: Any) -> Chunk:
    frame = _format_times(frame, "T")
    if "Map(" in str(frame.dtypes) or not all(
        _is_json_native(leaf) for column in frame for leaf in iter_leaves(column)
    ):
        return writer.encode_records(RowBatch(validate_python_compatible(frame).to_dicts()))  # type: ignore[no-any-return]
    return Chunk.from_bytes(frame.write_ndjson().encode(), len(frame))


def _encode_text(frame: pl.DataFrame, writer: Writer) -> Chunk:
    if frame.width != 1:
        raise OutputError(f"text output requires one column, but this table has {frame.width}. Use format='tsv'.")
    return writer.encode_batch(RowBatch(_format_columns(frame, "text").to_series().cast(pl.String).to_list()), "")


_ENCODERS: dict[str, Callable[[pl.DataFrame, Writer], Chunk]] = {
    "parquet": _encode_parquet,
    "csv": partial(_encode_delimited, True),
    "csv_file": partial(_encode_delimited, True),
    "tsv": partial(_encode_delimited, False),
    "tsv_file": partial(_encode_delimited, False),
    "jsonl": _encode_jsonl,
    "jsonl_file": _encode_jsonl,
    "text": _encode_text,
    "plain": lambda frame, writer: writer.encode_batch(RowBatch(validate_python_compatible(frame).rows()), ""),
    "records": lambda frame, writer: Chunk.from_bytes(bytes(encode_segment(PolarsBatch(frame)).data), len(frame)),
}
