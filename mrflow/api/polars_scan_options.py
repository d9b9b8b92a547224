"""Polars' names for the options of the scan functions."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import polars as pl

from mrflow.api.table import Table
from mrflow.api.validation import make_usage_error
from mrflow.formats.scanner import PATH_COLUMN

_SAMPLE_ROW_COUNT = 100
_RENAMED_OPTIONS = {
    "separator": "delimiter",
    "has_header": "header",
    "skip_lines": "skip_rows",
    "schema_overrides": "types",
}
_ENCODINGS = {"utf8": {"encoding": "utf-8"}, "utf8-lossy": {"encoding": "utf-8", "errors": "replace"}}
_UNUSED_OPTIONS = "batch_size cache infer_schema_files low_memory parallel raise_if_empty use_statistics".split()
# For each option that has no counterpart: the values that describe what mrflow does, and the hint for any other.
_FIXED_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "comment_prefix": ((None,), "Use skip_rows for leading comments, or filter the lines of scan_text."),
    "decimal_comma": ((False,), "Decimal commas are detected, so omit it."),
    "eol_char": (("\n",), "Lines end with LF, CRLF or CR."),
    "extra_columns": ((None,), "The schema is the union of the files' columns. Use select."),
    "glob": ((True,), "Escape the pattern's special characters with glob.escape."),
    "ignore_errors": ((False,), "Set max_bad_records, which also stores the skipped rows."),
    "missing_columns": ((None, "insert"), "A column that a file lacks is null."),
    "quote_char": (('"', None), "Fields can only be quoted with '\"'."),
    "skip_rows_after_header": ((0,), "Skip the header too with skip_rows, and pass has_header=False and new_columns."),
    "truncate_ragged_lines": ((None, False), "Set max_bad_records, which also stores the skipped rows."),
    "try_parse_hive_dates": ((True,), "Pass infer_schema=False or types= for strings."),
}


class PolarsScanOptions(TypedDict, total=False):
    """The options that the scan functions accept under Polars' names, with Polars' meanings."""

    schema: Mapping[str, Any] | None
    schema_overrides: Any
    infer_schema_length: int | None
    n_rows: int | None
    row_index_name: str | None
    row_index_offset: int
    include_file_paths: str | None
    low_memory: bool


class PolarsCsvOptions(PolarsScanOptions, total=False):
    """The additional options of `scan_csv` under Polars' names."""

    separator: str
    has_header: bool
    quote_char: str | None
    skip_lines: int
    new_columns: list[str] | None
    with_column_names: Callable[[list[str]], list[str]] | None
    try_parse_dates: bool


def _translate_reader_options(options: dict[str, Any]) -> dict[str, Any]:
    for name, (values, hint) in _FIXED_OPTIONS.items():
        if name in options and options[name] not in values:
            raise make_usage_error(f"{name}={options[name]!r} is not supported. {hint}")
    translated = {name: value for name, value in options.items() if name not in [*_FIXED_OPTIONS, *_UNUSED_OPTIONS]}
    for polars_name, name in _RENAMED_OPTIONS.items():
        if polars_name in translated:
            if name in translated:
                raise make_usage_error(f"{polars_name}= and {name}= are the same option. Pass only one.")
            translated[name] = translated.pop(polars_name)
    if options.get("quote_char", '"') is None:
        translated["quoted"] = False
    if translated.pop("infer_schema_length", None) == 0:  # Otherwise all rows are used.
        translated["infer_schema"] = False
    return translated | _ENCODINGS.get(options.get("encoding", ""), {})


def scan_with_polars_options(format: str, scan: Callable[..., Table], options: dict[str, Any]) -> Table:
    """Return the table for `options`, given the function `scan`, which only accepts mrflow's own."""
    has_overrides, is_headerless = options.get("schema_overrides") is not None, options.get("has_header") is False
    options = _translate_reader_options(options)
    schema, row_count, path_column = (options.pop(name, None) for name in ("schema", "n_rows", "include_file_paths"))
    index_name, index_offset = options.pop("row_index_name", None), options.pop("row_index_offset", 0)
    new_names = _resolve_csv_columns(scan, schema, is_headerless, options) if format == "csv" else {}
    if format != "csv" and schema is not None:
        options |= {"types": dict(schema)} | ({"columns": list(schema)} if format == "parquet" else {})
    elif format == "jsonl" and has_overrides:
        options["types"] = dict(scan(**options | {"types": None}).collect_schema()) | dict(options["types"])
    if path_column:
        options["include_path"], new_names[PATH_COLUMN] = True, path_column
    table = scan(**options)
    table = (table.rename(new_names) if new_names else table).head(row_count)
    return table.with_row_index(index_name, index_offset) if index_name else table


def _resolve_csv_columns(
    scan: Callable[..., Table], schema: Any, is_headerless: bool, options: dict[str, Any]
) -> dict[str, str]:
    """Replace the options that refer to a CSV file's columns by mrflow's, and return the columns' new names."""
    names, rename = options.pop("new_columns", None), options.pop("with_column_names", None)
    should_parse_dates = options.pop("try_parse_dates", False)
    if not (schema or names or rename or should_parse_dates or is_headerless):
        return {}
    texts = scan(**options | {"types": None, "infer_schema": False, "include_path": False, "hive_partitioning": False})
    columns, types = texts.columns, options.get("types") or {}
    if options.get("header") is False and not options.get("names"):
        columns = options["names"] = list(schema or (f"column_{index}" for index in range(len(columns))))
    names = rename(columns) if rename else list(names or columns)
    if len(names) != texts.width or (schema and set(schema) != set(names)):
        raise make_usage_error(
            f"the files have the columns {texts.columns}, which do not match {list(schema or names)}."
        )
    old_names = dict(zip(names, columns, strict=True))
    types = schema or (types if isinstance(types, Mapping) else dict(zip(names, types, strict=False)))
    types = {old_names.get(name, name): dtype for name, dtype in types.items()}
    if should_parse_dates:
        sample = texts.head(_SAMPLE_ROW_COUNT).collect().write_csv()
        dtypes = pl.read_csv(io.StringIO(sample), try_parse_dates=True).dtypes
        types = {name: dtype for name, dtype in zip(columns, dtypes, strict=True) if dtype.is_temporal()} | types
    options |= {"types": types or None} | ({"columns": [old_names[name] for name in schema]} if schema else {})
    return {old_name: name for name, old_name in old_names.items() if old_name != name}
