"""The CSV scanner and its type inference. Row boundaries and bad rows are those of `CsvReader`."""

from __future__ import annotations

import codecs
import csv
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, Self

import polars as pl

from mrflow.batch.base import SourceLocation
from mrflow.batch.polars_batch import Schema
from mrflow.errors import InputError
from mrflow.formats import create_reader
from mrflow.formats.base import ReadOptions
from mrflow.formats.csv.projection import ColumnProjection
from mrflow.formats.csv.reader import BlockParser, CsvReader
from mrflow.formats.csv.sniffer import normalize_column_name
from mrflow.formats.file_listing import InputFile
from mrflow.formats.scanner import IGNORE_BAD_RECORDS, Frames, Scanner, drop_bad_rows
from mrflow.formats.splits import Split
from mrflow.formats.types.series import RowErrors, parse_texts
from mrflow.formats.types.text_inference import (
    CSV_CANDIDATES,
    Candidates,
    filter_candidates,
    filter_candidates_by_sample,
    select_type,
)
from mrflow.formats.types.value_parsers import AMBIGUOUS_NUMBER, is_nullable, is_parser_function
from mrflow.tokens import fingerprint_token

_SAMPLE_BYTES = 256 << 10
_NATIVELY_PARSED_TYPES = (pl.Int64, pl.Int32, pl.Float64)


@fingerprint_token("CsvScanner", "format options in_files in_folders include_path types fields")
@dataclass(frozen=True, kw_only=True)
class CsvScanner(Scanner):
    source_columns: dict[str, str | int]  # Each column's name in the header, or its index if there is no header.

    @classmethod
    def from_files(cls, files: list[InputFile], options: dict[str, Any], include_path: bool) -> Self:
        """Create a scanner of strings for the union of the columns of `files`, or for `options["columns"]`."""
        reader, selected_columns = _create_csv_reader(options), options.get("columns")
        column_indices: dict[Any, int] = {}
        has_rows = False
        for parser in filter(None, (reader.create_row_parser(Split(file), ReadOptions()) for file in files)):
            has_rows = True
            seen_names = set(map(normalize_column_name, column_indices))
            column_indices |= {
                name: index
                for name, index in parser.projection.column_indices.items()
                if normalize_column_name(name) not in seen_names
            }
            if not parser.header.has_names or (selected_columns and len(column_indices) == len(selected_columns)):
                break
        if not has_rows:
            partition_columns = reader.get_raw_partition_values(files[0])
            known_names = [name for name in selected_columns or reader.types if name not in partition_columns]
            column_indices = {name: index for index, name in enumerate(known_names)}
        if not (has_rows or column_indices or selected_columns):
            raise InputError(
                f"{files[0].display_name} has no rows, so its columns are unknown. Specify them with columns=."
            )
        names = {key: key if isinstance(key, str) else f"column_{key + 1}" for key in column_indices}
        names_by_index = {index: names[key] for key, index in column_indices.items()}
        declared_types = {
            names_by_index.get(key, key): dtype
            for key, dtype in reader.types.items()
            if key in names_by_index or (isinstance(key, str) and reader.is_column_requested(key))
        }
        return cls(
            format="csv",
            options=options,
            file_schema=dict.fromkeys(names.values(), pl.String()),
            include_path=include_path,
            declared_types=declared_types,
            source_columns={name: key for key, name in names.items()},
        )

    def infer_types(self, files: list[InputFile], collect: Callable[[Scanner], pl.DataFrame]) -> Self:
        """Return this scanner with inferred types for its undeclared columns.

        `collect` runs a stored scan. It is needed only for columns that are not text in a sample of larger input.
        """
        candidates = {name: CSV_CANDIDATES for name in self.source_columns if name not in self.declared_types}
        if not self._filter_by_sample(files, candidates) and any(candidates.values()):
            undecided = {name: candidates[name] for name in candidates if candidates[name]}
            attributes = {field.name: getattr(self, field.name) for field in fields(self)}
            attributes |= {"file_schema": dict.fromkeys(undecided, pl.List(pl.String)), "include_path": False}
            for column in collect(_CandidateScanner(**attributes)):
                candidates[column.name] = undecided[column.name].intersection(*column.drop_nulls().to_list())
        return replace(
            self, file_schema=self.file_schema | {name: select_type(candidates[name]) for name in candidates}
        )

    def _filter_by_sample(self, files: list[InputFile], candidates: dict[str, Candidates]) -> bool:
        """Filter `candidates` in place by the first rows of `files`. Return True if those were all the rows."""
        remaining_bytes, read_options = _SAMPLE_BYTES, replace(IGNORE_BAD_RECORDS, batch_bytes=_SAMPLE_BYTES // 4)
        null_values = _create_csv_reader(self.options).null_values
        for file in files if candidates else ():
            parser = self._create_parser(Split(file), dict.fromkeys(candidates, pl.String()), read_options)
            if parser is None:
                continue
            for columns, _ in _TextParser(parser.line_reader, parser.header, parser.projection).read(Split(file)):
                for name, column in zip(parser.schema, columns, strict=True):
                    texts = [text for text in column if text and text not in null_values]
                    candidates[name] = filter_candidates_by_sample(candidates[name], texts, parser.allows_decimal_comma)
                remaining_bytes -= sum(len(text or "") + 1 for column in columns for text in column)
                if remaining_bytes < 0 or not any(candidates.values()):
                    return False
        return True

    def read(self, split: Split, schema: Schema, predicates: list[pl.Expr], read_options: ReadOptions) -> Frames:
        if parser := self._create_parser(split, schema, read_options):
            yield from parser.read(split)

    def _create_parser(self, split: Split, schema: Schema, read_options: ReadOptions) -> _FrameParser | None:
        """Return a parser of the columns in `schema` that `split` has, or None if it has no rows."""
        reader = _create_csv_reader(self.options)
        if (row_parser := reader.create_row_parser(split, read_options)) is None:
            return None
        line_reader, header = row_parser.line_reader, row_parser.header
        header_names = set(map(normalize_column_name, row_parser.projection.column_indices))
        types = {
            source_column: self.declared_types.get(name, dtype)
            for name, dtype in schema.items()
            if name in self.source_columns
            and normalize_column_name(source_column := self.source_columns[name]) in header_names
        }
        projection = ColumnProjection(line_reader, header, list(types), types, (), reader.null_values)
        schema = {name: dtype for name, dtype in schema.items() if self.source_columns.get(name) in types}
        return _FrameParser(line_reader, header, projection, schema, dict(zip(schema, types.values(), strict=True)))


@fingerprint_token("CsvCandidateScanner", "format options in_files in_folders include_path types fields")
@dataclass(frozen=True, kw_only=True)
class _CandidateScanner(CsvScanner):
    """A scanner that yields one row for each split: the notations that all texts of each column match."""

    def read(self, split: Split, schema: Schema, predicates: list[pl.Expr], read_options: ReadOptions) -> Frames:
        read_options = replace(read_options, on_bad_record=IGNORE_BAD_RECORDS.on_bad_record)
        candidates = dict.fromkeys(schema, CSV_CANDIDATES)
        if parser := self._create_parser(split, dict.fromkeys(schema, pl.String()), read_options):
            for texts in (column for frame in parser.read(split) for column in frame):

                def matches_all_values(pattern: str, texts: pl.Series = texts) -> bool:
                    return texts.head(16).str.contains(pattern).all() and texts.str.contains(pattern).all()

                candidates[texts.name] = filter_candidates(
                    candidates[texts.name], matches_all_values, parser.allows_decimal_comma
                )
        yield pl.DataFrame({name: [sorted(candidates[name])] for name in schema}, schema=schema)


def _create_csv_reader(options: dict[str, Any]) -> CsvReader:
    reader = create_reader("csv", options)
    assert isinstance(reader, CsvReader)
    return reader


_TextBlock = tuple[list[list[str | None]], list[tuple[int, bytes]] | int]


@dataclass
class _TextParser(BlockParser[_TextBlock]):
    """A parser of the selected columns as text, with None for an empty field that is not quoted.

    A block's columns come with the offset and bytes of each valid row, or with the row count if all rows are valid.
    """

    def try_parse_block(self, offset: int, data: bytes) -> _TextBlock | None:
        if (columns := self.try_split_columns(data)) is None:
            return None
        marked_data = self.tokenizer.mark_quoted_empty_fields(data)
        marked_columns = columns if marked_data == data else self.try_split_columns(marked_data)
        return (self._select_columns(columns, marked_columns), len(columns[0])) if marked_columns else None

    def parse_row_by_row(self, offset: int, data: bytes) -> _TextBlock:
        rows, marked_rows, raw_records = [], [], []
        for raw_record, row in self.iter_valid_rows(offset, data):
            marked_record = self.tokenizer.mark_quoted_empty_fields(raw_record[1])
            marked_row = row
            with suppress(csv.Error):
                if marked_record != raw_record[1]:
                    marked_row = self.tokenizer.parse_rows(self.line_reader.decode(marked_record))[0] + [""] * len(row)
            rows.append(row)
            marked_rows.append(marked_row[: len(row)])
            raw_records.append(raw_record)
        columns, marked_columns = (
            list(zip(*table, strict=True)) or [()] * self.projection.width for table in (rows, marked_rows)
        )
        return self._select_columns(columns, marked_columns), raw_records

    def _select_columns(self, columns: list[Any], marked_columns: list[Any]) -> list[list[str | None]]:
        return [
            [text if mark else None for text, mark in zip(columns[index], marked_columns[index], strict=True)]
            for index in self.projection.column_indices.values()
        ]


@dataclass
class _FrameParser(BlockParser[pl.DataFrame]):
    """A parser of frames. Polars splits the blocks that the tokenizer has found to be regular."""

    schema: Schema
    types: dict[str, Any]  # The declared type of each column, or else its inferred type.
    can_parse_natively: bool = True

    @property
    def allows_decimal_comma(self) -> bool:
        return self.tokenizer.delimiter != ","

    @property
    def _text_parser(self) -> _TextParser:
        return _TextParser(self.line_reader, self.header, self.projection)

    def try_parse_block(self, offset: int, data: bytes) -> pl.DataFrame | None:
        if (frame := self._try_read_with_polars(data)) is not None:
            return self._convert_columns(offset, data, list(frame)[: len(self.schema)], frame.height)
        block = self._text_parser.try_parse_block(offset, data)
        return block and self._convert_text_block(offset, data, block)

    def parse_row_by_row(self, offset: int, data: bytes) -> pl.DataFrame:
        return self._convert_text_block(offset, data, self._text_parser.parse_row_by_row(offset, data))

    def _convert_text_block(self, offset: int, data: bytes, block: _TextBlock) -> pl.DataFrame:
        return self._convert_columns(offset, data, [pl.Series(texts, dtype=pl.String) for texts in block[0]], block[1])

    def _try_read_with_polars(self, data: bytes) -> pl.DataFrame | None:
        """Return the selected columns and then the first column, or None if `data` is not a regular block."""
        width, indices = self.projection.width, list(self.projection.column_indices.values())
        if self.projection.has_unnamed_columns or self.line_reader.encoding != "utf-8":
            return None
        if data.startswith(codecs.BOM_UTF8) or not self.tokenizer.is_rfc4180(data, width):
            return None
        native_types = {
            index: dtype
            for index, (name, dtype) in zip(indices, self.schema.items(), strict=True)
            if dtype in _NATIVELY_PARSED_TYPES and not is_parser_function(self.types[name])
        }
        if not self.can_parse_natively or self.projection.null_values or self.projection.may_be_ambiguous(data):
            native_types = {}
        try:
            frame = pl.read_csv(
                data,
                has_header=False,
                separator=self.tokenizer.delimiter,
                quote_char='"' if self.tokenizer.quoted and b'"' in data else None,
                schema={str(index): native_types.get(index, pl.String()) for index in range(width)},
                columns=sorted({0, *indices}),
            )
        except (pl.exceptions.PolarsError, OSError):
            frame = None
        typed_columns = zip(indices, self.types.values(), strict=True) if frame is not None else ()
        if native_types and (
            frame is None
            or any(not _is_valid(frame[str(index)], dtype) for index, dtype in typed_columns if index in native_types)
        ):
            self.can_parse_natively = False
            return self._try_read_with_polars(data)
        if frame is None or (_has_blank_value(frame["0"]) and self.tokenizer.has_empty_row(data)):
            return None
        return pl.DataFrame({str(position): frame[str(index)] for position, index in enumerate([*indices, 0])})

    def _convert_columns(
        self, offset: int, data: bytes, columns: list[pl.Series], rows: list[tuple[int, bytes]] | int
    ) -> pl.DataFrame:
        texts = {name: column.alias(name) for name, column in zip(self.schema, columns, strict=True)}
        indices = dict(zip(self.schema, self.projection.column_indices.values(), strict=True))
        get_raw_records = cache(lambda: list(self.tokenizer.iter_records(data)) if isinstance(rows, int) else rows)

        def locate_row(row: int) -> SourceLocation:
            return self.locate_record(offset, data, *get_raw_records()[row])

        return drop_bad_rows(
            {name: self._convert_column(texts[name], indices[name]) for name in texts},
            rows if isinstance(rows, int) else len(rows),
            lambda name, row: texts[name][row] or "",
            locate_row,
            self.line_reader.read_options,
        )

    def _convert_column(self, texts: pl.Series, index: int) -> tuple[pl.Series, RowErrors]:
        dtype, declared_type = self.schema[texts.name], self.types[texts.name]
        if texts.dtype != pl.String:
            return texts, {}
        if not is_nullable(declared_type):
            texts = texts.fill_null("")
        if self.projection.null_values:
            texts = texts.set(texts.is_in(list(self.projection.null_values)).fill_null(False), None)
        can_vectorize: bool | pl.Series = not is_parser_function(declared_type)
        if can_vectorize and index in self.projection.ambiguous_indices:
            can_vectorize = ~texts.str.contains(f"^{AMBIGUOUS_NUMBER.pattern}$")
        return parse_texts(texts, dtype, self.projection.parsers[index], can_vectorize)


def _is_valid(column: pl.Series, declared_type: Any) -> bool:
    """Return True if `column`, which Polars parsed, has no forbidden null and no float that may have overflowed."""
    return (is_nullable(declared_type) or not column.has_nulls()) and not column.is_infinite().any()


def _has_blank_value(column: pl.Series) -> bool:
    """Return True if `column` may have a null or blank value. Whitespace sorts before "!"."""
    return column.has_nulls() or (column.dtype == pl.String and str(column.min()) < "!")
