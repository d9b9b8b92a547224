"""The JSON Lines scanner and its schema inference. Both use the decoder of `JsonlReader`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain, islice
from typing import Any

import polars as pl

from mrflow.batch.polars_batch import Schema
from mrflow.batch.row_batch import RowBatch
from mrflow.errors import OutputError
from mrflow.formats.base import ReadOptions
from mrflow.formats.jsonl import JsonlReader, decode_valid_lines
from mrflow.formats.record_conversion import transpose_to_columns
from mrflow.formats.scanner import Frames, Scanner, drop_bad_rows
from mrflow.formats.splits import Split
from mrflow.formats.types.converters import make_converter, needs_conversion
from mrflow.formats.types.series import RowErrors, build_series, convert_values, parse_texts
from mrflow.formats.types.value_parsers import Parser, is_parser_function
from mrflow.tokens import fingerprint_token

_INFERENCE_BATCH_LINES = 10_000
_SCALAR_TYPES: dict[type, pl.DataType] = {bool: pl.Boolean(), int: pl.Int64(), float: pl.Float64(), str: pl.String()}


@fingerprint_token("JsonlScanner", "format options in_files in_folders include_path types")
@dataclass(frozen=True, kw_only=True)
class JsonlScanner(Scanner):
    def read(self, split: Split, schema: Schema, predicates: list[pl.Expr], read_options: ReadOptions) -> Frames:
        reader = self.create_reader()
        assert isinstance(reader, JsonlReader)
        fill_values = reader.get_fill_values(split.file)
        functions = {name: function for name, function in self.declared_types.items() if is_parser_function(function)}
        dtypes = {name: dtype for name, dtype in schema.items() if name not in functions}
        for batch in reader.decode_records(split, dtypes, read_options, requires_objects=True):
            yield self._convert_records(batch, schema, fill_values, read_options)

    def _convert_records(
        self, batch: RowBatch, schema: Schema, fill_values: dict[str, Any], read_options: ReadOptions
    ) -> pl.DataFrame:
        columns, results = {}, {}
        for name, dtype in schema.items():
            fill_value, declared_type = fill_values.get(name), self.declared_types.get(name)
            columns[name] = [record.get(name, fill_value) for record in batch.values]
            if is_parser_function(declared_type):
                convert = partial(_convert_field, name, make_converter(declared_type), fill_value)
                results[name] = convert_values(name, batch.values, dtype, convert)
            else:
                results[name] = _convert_column(name, columns[name], dtype, declared_type)
        return drop_bad_rows(
            results, len(batch), lambda name, row: columns[name][row], batch.get_source_location, read_options
        )


def _convert_field(name: str, convert: Parser, fill_value: Any, record: dict[str, Any]) -> Any:
    return convert(record[name]) if name in record else fill_value


def _convert_column(name: str, values: list[Any], dtype: Any, declared_type: Any) -> tuple[pl.Series, RowErrors]:
    if not needs_conversion(values, dtype, is_for_table=True) or (declared_type is None and dtype == pl.Float64):
        with suppress(OutputError):
            return build_series(name, values, dtype), {}
    convert = make_converter(declared_type or dtype, is_for_table=True, allow_rounding=declared_type is not None)
    if set(map(type, values)) <= {str, type(None)} and not dtype.is_nested():
        with suppress(UnicodeError, TypeError):  # A lone surrogate, which `convert_values` reports.
            return parse_texts(pl.Series(name, values, pl.String), dtype, convert)
    return convert_values(name, values, dtype, convert)


@fingerprint_token("infer_json_schemas")
def infer_json_schemas(lines: Iterator[str]) -> list[Schema]:
    """Return the schema of the JSON objects in `lines`, as a list of one. The scan reports any other line."""
    schema: Schema = {}
    while batch := list(islice(lines, _INFERENCE_BATCH_LINES)):
        objects = [value for value in decode_valid_lines(batch)[0] if type(value) is dict]
        schema = merge_json_schemas([schema, _infer_fields(objects)])
    return [schema]


def _infer_fields(objects: list[dict[str, Any]]) -> Schema:
    return {name: _infer_type(values) for name, values in transpose_to_columns(objects, [], "jsonl").items()}


def _infer_type(values: list[Any]) -> pl.DataType:
    dtypes: list[pl.DataType] = []
    for cls in set(map(type, values)) - {type(None)}:
        instances: Iterator[Any] = (value for value in values if type(value) is cls)
        if cls is dict:
            dtypes.append(pl.Struct(_infer_fields(list(instances))))
        elif cls is list:
            dtypes.append(pl.List(_infer_type(list(chain.from_iterable(instances)))))
        elif cls is int and not -(1 << 63) <= min(integers := list(instances)) <= max(integers) < 1 << 63:
            dtypes.append(pl.String())
        else:
            dtypes.append(_SCALAR_TYPES[cls])
    return reduce(_merge_types, dtypes, pl.Null())


def merge_json_schemas(schemas: Iterable[Schema]) -> Schema:
    merged: Schema = {}
    for name, dtype in chain.from_iterable(schema.items() for schema in schemas):
        merged[name] = _merge_types(merged.get(name, pl.Null()), dtype)
    return merged


def _merge_types(left: Any, right: Any) -> Any:
    """Return the common type. That of different scalars is String, which holds each as its JSON literal."""
    if pl.Null in (left, right):
        return right if left == pl.Null else left
    if isinstance(left, pl.Struct) and isinstance(right, pl.Struct):
        return pl.Struct(merge_json_schemas([dict(left), dict(right)]))  # type: ignore[arg-type]
    if isinstance(left, pl.List) and isinstance(right, pl.List):
        return pl.List(_merge_types(left.inner, right.inner))
    if left == right:
        return left
    return pl.Float64() if left.is_numeric() and right.is_numeric() else pl.String()
