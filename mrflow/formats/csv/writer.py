"""The CSV and TSV writers. They encode column by column, with quoting that the `csv` module and pandas can read."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterator
from itertools import chain, islice, tee
from operator import itemgetter
from typing import IO, Any

from mrflow.batch.groups import TUPLE_TYPES
from mrflow.batch.row_batch import MAX_BATCH_RECORDS, RowBatch
from mrflow.errors import OutputError
from mrflow.formats.base import Chunk, Writer, encode_utf8
from mrflow.formats.compression import open_decompressor
from mrflow.formats.csv.tokenizer import Tokenizer
from mrflow.formats.record_conversion import format_cells, make_unsupported_value_error, to_dict, transpose_to_columns
from mrflow.formats.text import LinePassthroughMixin, encode_delimited_rows

_FLAT_ROW_HINT = "Make each row a flat tuple of strings and numbers, or use format='jsonl', 'parquet' or 'records'."
_EMPTY_ROW_HINT = "A row needs at least one field."
_NO_HEADER = "[]"


class TsvWriter(Writer):
    """A writer of rows without a header. Nested tuples are flattened, so `(key, (a, b))` has three fields."""

    extension = ".tsv"
    delimiter = "\t"
    quotes_null_rows = False  # Readers keep the empty rows of a part, and skip those of any other file.

    def encode_batch(self, batch: RowBatch, columns: str) -> Chunk:
        return self._encode_positional_records(batch, "")

    def _encode_positional_records(self, batch: RowBatch, columns: str) -> Chunk:
        fields = _flatten_columns([batch.values]) if batch.keys is None else [batch.keys, batch.values]
        fields = fields and _flatten_columns(fields)
        if fields and (batch.keys is not None or type(batch.values[0]) is not list):
            return Chunk.from_bytes(self.encode_columns(dict(enumerate(fields))), len(batch), columns)
        return encode_delimited_rows(
            batch, self._encode_ragged_rows, self._encode_fields, self.delimiter, TUPLE_TYPES, columns
        )

    def _encode_ragged_rows(self, rows: list[list[Any]]) -> bytes:
        format = self.extension[1:]
        if not all(rows):
            raise make_unsupported_value_error(format, (), _EMPTY_ROW_HINT)
        values = list(chain.from_iterable(rows))
        cells = iter(self._quote_cells(values, format_cells(values, format, _FLAT_ROW_HINT)))
        return self._encode_lines([self.delimiter.join(islice(cells, len(row))) for row in rows])

    def _encode_fields(self, fields: list[Any]) -> bytes:
        return self._encode_ragged_rows([fields])[:-1]

    def encode_columns(self, columns: dict[Any, list[Any]], nan_is_missing: bool = False) -> bytes:
        format = self.extension[1:]
        if not columns:
            raise make_unsupported_value_error(format, (), _EMPTY_ROW_HINT)
        cells = [format_cells(values, format, _FLAT_ROW_HINT, name) for name, values in columns.items()]
        if nan_is_missing:
            cells = list(map(_replace_nan_cells, columns.values(), cells))
        cells = list(map(self._quote_cells, columns.values(), cells))
        lines = list(map(self.delimiter.join, zip(*cells, strict=True)))
        return encode_utf8("\n".join([*lines, ""])) if all(map(str.strip, cells[0])) else self._encode_lines(lines)

    def _encode_lines(self, lines: list[str]) -> bytes:
        """Encode `lines`, quoting any that has only whitespace and delimiters, which readers would otherwise skip."""
        blanks = self.delimiter + " \t\f\v"
        return encode_utf8("\n".join([*(line if line.strip(blanks) else self._quote_line(line) for line in lines), ""]))

    def _quote_line(self, line: str) -> str:
        cells = line.split(self.delimiter)
        quotes_nulls = self.quotes_null_rows and not any(cells)
        return self.delimiter.join(f'"{cell}"' if cell or quotes_nulls else "" for cell in cells)

    def _quote_cells(self, values: list[Any], cells: list[str]) -> list[str]:
        """Quote the `cells` of `values` that need it. That includes an empty string, to distinguish it from None."""
        delimiter, all_text = self.delimiter, "".join(cells)
        if any(character in all_text for character in (delimiter, '"', "\n", "\r", "\ufeff")):
            cells = [
                '"' + cell.replace('"', '""') + '"'
                if delimiter in cell or '"' in cell or "\n" in cell or "\r" in cell or "\ufeff" in cell
                else cell
                for cell in cells
            ]
        if all(cells):
            return cells
        return [cell or ('""' if isinstance(value, str) else "") for value, cell in zip(values, cells, strict=True)]


def _flatten_columns(columns: list[list[Any]]) -> list[list[Any]] | None:
    """Expand each tuple column in `columns` to one column per field. Return None if the rows differ in shape."""
    flat_columns = []
    for column in columns:
        types = set(map(type, column))
        if not any(issubclass(cls, TUPLE_TYPES) for cls in types):
            flat_columns.append(column)
            continue
        is_in_memory = all(issubclass(cls, tuple) for cls in types)
        if not is_in_memory or len(set(map(len, column))) > 1 or len(column[0]) > MAX_BATCH_RECORDS:
            return None
        flat_columns += [list(map(itemgetter(index), column)) for index in range(len(column[0]))]
    return flat_columns


class CsvWriter(TsvWriter):
    """A writer that emits a header for records with named fields, and none for tuples and lists."""

    extension = ".csv"
    delimiter = ","

    @property
    def initial_columns(self) -> str:
        return json.dumps(self.schema_enforcer.schema.names) if self.schema_enforcer else ""

    def encode_batch(self, batch: RowBatch, columns: str) -> Chunk:
        if to_dict(batch.get_record(0)) is None and not self.schema_enforcer:
            return self._encode_positional_records(batch, self.merge_columns(columns, _NO_HEADER))
        values_by_name = self.prepare_columns(batch, json.loads(columns or "[]"))
        data = self.encode_columns(values_by_name, nan_is_missing=True)
        return Chunk.from_bytes(data, len(batch), self.merge_columns(columns, json.dumps(list(values_by_name))))

    def encode_header(self, columns: str) -> bytes:
        names = json.loads(columns or "[]")
        return self.encode_columns({name: [name] for name in names}) if names else b""

    def merge_columns(self, columns: str, other_columns: str) -> str:
        if not columns or not other_columns or columns == other_columns:
            return columns or other_columns
        if _NO_HEADER in (columns, other_columns):
            raise OutputError("csv output cannot mix records with and without named fields. Make every record a dict.")
        return json.dumps(list(dict.fromkeys(json.loads(columns) + json.loads(other_columns))))

    def read_chunks(self, file: IO[bytes], file_columns: str, columns: str) -> Iterator[Chunk]:
        if file_columns == columns or not has_header(file_columns):
            yield from super().read_chunks(file, file_columns, columns)
            return
        tokenizer = Tokenizer(self.delimiter)
        with open_decompressor(file, self.compression) as stream:
            lines, copies = tee(io.TextIOWrapper(stream, "utf-8", newline=""))
            marked_lines = (tokenizer.mark_quoted_empty_fields(line.encode()).decode() for line in copies)
            row_pairs = zip(csv.reader(lines), csv.reader(marked_lines), strict=True)
            names, _ = next(row_pairs)
            rows = (
                {name: text if mark else None for name, text, mark in zip(names, row, marks, strict=False)}
                for row, marks in row_pairs
            )
            while batch := list(islice(rows, MAX_BATCH_RECORDS)):
                yield Chunk.from_bytes(
                    self.encode_columns(transpose_to_columns(batch, json.loads(columns), "csv")), 0, columns
                )


class CsvFileWriter(LinePassthroughMixin, CsvWriter):
    quotes_null_rows = True


class TsvFileWriter(LinePassthroughMixin, TsvWriter):
    quotes_null_rows = True


def _replace_nan_cells(values: list[Any], cells: list[str]) -> list[str]:
    """Return `cells` with "" where `values` has NaN, which pandas uses for a missing string."""
    if cells is values or "nan" not in cells:
        return cells
    return ["" if cell == "nan" and value != value else cell for value, cell in zip(values, cells, strict=True)]


def has_header(columns: str) -> bool:
    return columns not in ("", _NO_HEADER)
