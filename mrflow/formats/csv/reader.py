"""The CSV reader, which can start at any split even though a quoted field can span lines."""

from __future__ import annotations

import csv
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Generic, TypeVar

from mrflow.batch.base import SourceLocation
from mrflow.batch.row_batch import RowBatch
from mrflow.errors import InputError, UsageError, is_transient_error
from mrflow.formats.base import ReadOptions
from mrflow.formats.csv.projection import ColumnProjection
from mrflow.formats.csv.sniffer import Dialect, FileHeader, sniff_header
from mrflow.formats.csv.tokenizer import Tokenizer
from mrflow.formats.file_listing import InputFile
from mrflow.formats.line_reader import LineReader, count_lines
from mrflow.formats.splits import Split
from mrflow.formats.text import TextReader
from mrflow.storage.manifest import PART_NAME_PATTERN

T = TypeVar("T")
_QUOTING_HINT = "Double each quote inside a quoted field, or pass escape= or quoted=False."


class CsvReader(TextReader):
    def __init__(
        self,
        delimiter: str | None = None,
        quoted: bool = True,
        escape: str | None = None,
        header: bool = True,
        names: Sequence[str] | None = None,
        skip_rows: int = 0,
        columns: Sequence[Any] | None = None,
        types: Mapping[Any, Any] | Sequence[Any] | None = None,
        defaults: Any = None,
        null_values: str | Sequence[str] = (),
        **options: Any,
    ) -> None:
        super().__init__(**options)
        escape = None if escape == '"' else escape  # A doubled quote is always parsed as one quote.
        for parameter, character in ("delimiter", delimiter), ("escape", escape):
            if character is not None and (len(character.encode()) != 1 or character in '"\r\n' or delimiter == escape):
                raise UsageError(
                    f"{parameter}={character!r} must be one ASCII character other than a quote or a line terminator, "
                    "and delimiter= and escape= must differ."
                )
        if names is not None and len(set(names)) < len(names):
            raise UsageError(f"names={names!r} contains a duplicate name.")
        self.dialect = Dialect(delimiter, quoted, escape, header, names, skip_rows, self.exact)
        self.has_multiline_records = quoted
        self.null_values = frozenset([null_values] if isinstance(null_values, str) else null_values)
        self._set_columns(columns, dict(enumerate(types)) if isinstance(types, list | tuple) else types, defaults)

    def _open_split(self, split: Split, read_options: ReadOptions) -> tuple[LineReader, FileHeader | None]:
        line_reader = self.create_line_reader(split.file, read_options)
        optional_names = self._get_optional_columns(split.file)
        names = [name for name in [*(self.columns or ()), *self.types] if isinstance(name, str)]
        required_names = [name for name in names if name not in optional_names]
        dialect = replace(self.dialect, keeps_empty_rows=bool(PART_NAME_PATTERN.fullmatch(split.file.location.name)))
        header = sniff_header(line_reader, dialect, required_names, reads_all_columns=self.columns is None)
        return line_reader, None if header and split.stop is not None and split.stop <= header.data_start else header

    def _get_optional_columns(self, file: InputFile) -> list[str]:
        return [*self.defaults, *self.get_raw_partition_values(file)]

    def _get_file_schemas(self, files: list[InputFile]) -> list[Mapping[str, Any]] | None:
        """Return the schema of the first of `files` with a header. Additional columns in other files are strings."""
        row_parser = next(filter(None, (self.create_row_parser(Split(file), ReadOptions()) for file in files)), None)
        if row_parser is None or not row_parser.header.has_names:
            return None
        return [{name: self.types.get(index, str) for name, index in row_parser.projection.column_indices.items()}]

    def scan_quote_state(self, split: Split, read_options: ReadOptions) -> list[bool]:
        line_reader, header = self._open_split(split, read_options)
        states = [False, True]
        if header:
            for _, block in line_reader.iter_blocks(max(split.start, header.data_start), split.stop):
                if b'"' not in block:
                    continue
                inputs = {in_quotes: b'"' * in_quotes + block for in_quotes in states}
                transitions = {
                    in_quotes: header.tokenizer.find_last_record_end(data) < len(data)
                    for in_quotes, data in inputs.items()
                }
                states = [transitions[in_quotes] for in_quotes in states]
        return states

    def create_row_parser(self, split: Split, read_options: ReadOptions) -> RowParser | None:
        """Return a parser for `split`, or None if it has no rows."""
        line_reader, header = self._open_split(split, read_options)
        if header is None:
            return None
        projection = ColumnProjection(
            line_reader, header, self.columns, self.types, self._get_optional_columns(split.file), self.null_values
        )
        return RowParser(line_reader, header, projection, allow_ragged_rows=self.exact and not header.has_names)

    def read(self, split: Split, read_options: ReadOptions) -> Iterator[RowBatch]:
        if row_parser := self.create_row_parser(split, read_options):
            yield from row_parser.read(split)


@dataclass
class BlockParser(ABC, Generic[T]):
    """A parser that divides a split into blocks of complete rows, and converts each block to a `T`."""

    line_reader: LineReader
    header: FileHeader
    projection: ColumnProjection

    @property
    def tokenizer(self) -> Tokenizer:
        return self.header.tokenizer

    def read(self, split: Split) -> Iterator[T]:
        """Yield the records that start in `split`, skipping a quoted record that continues from the previous split."""
        start, stop, in_previous_record = max(split.start, self.header.data_start), split.stop, split.starts_in_quotes
        buffer = bytearray(b'"' * in_previous_record)  # The prefix of a record whose quote is still open.
        for offset, block in self.line_reader.iter_blocks(start, stop):
            if not buffer and (batch := self.try_parse_block(offset, block)) is not None:
                yield batch
                continue
            start = offset - len(buffer)
            self._append_block(buffer, block, start)
            if len(buffer) > len(block) and b'"' not in block:
                continue
            data = bytes(buffer)
            records_end = self.tokenizer.find_last_record_end(data)
            skipped_bytes = self.tokenizer.find_first_record_end(data) or 0 if in_previous_record else 0
            if records_end:
                yield self._parse_records(start + skipped_bytes, data[skipped_bytes:records_end])
                del buffer[:records_end]
                start, in_previous_record = start + records_end, False
        if buffer and not in_previous_record:
            yield self._read_last_record(start, buffer, stop)

    def _read_last_record(self, start: int, buffer: bytearray, stop: int | None) -> T:
        """Read past `stop` into the next split to complete the record in `buffer`, and parse it."""
        for _, block in () if stop is None else self.line_reader.iter_blocks(stop):
            self._append_block(buffer, block, start)
            if b'"' in block and (length := self.tokenizer.find_first_record_end(bytes(buffer))):
                return self._parse_records(start, bytes(buffer[:length]))
        raise self.line_reader.make_input_error(start, "a quote is never closed. Close it, or pass quoted=False.")

    def _append_block(self, buffer: bytearray, block: bytes, start: int) -> None:
        if len(buffer) > self.line_reader.read_options.max_record_size:
            raise self.line_reader.make_record_size_error(start)
        buffer += block

    def _parse_records(self, offset: int, data: bytes) -> T:
        block = self.try_parse_block(offset, data)
        return self.parse_row_by_row(offset, data) if block is None else block

    @abstractmethod
    def try_parse_block(self, offset: int, data: bytes) -> T | None:
        """Parse the lines `data` on the fast path. Return None if they must be parsed row by row."""

    @abstractmethod
    def parse_row_by_row(self, offset: int, data: bytes) -> T:
        """Parse the complete records in `data`, and report the bad ones."""

    def try_split_columns(self, data: bytes) -> list[list[str]] | None:
        """Return the fields of `data` by column, or None if a row is incomplete, empty or of the wrong width."""
        try:
            columns = self.tokenizer.parse_columns(data, self.line_reader.decode, self.projection.data_row_width)
        except (csv.Error, UnicodeDecodeError):
            return None
        return self.projection.conform_width(columns) if columns and not _has_empty_row(columns) else None

    def iter_valid_rows(
        self, offset: int, data: bytes, allow_ragged_rows: bool = False
    ) -> Iterator[tuple[tuple[int, bytes], list[str]]]:
        """Yield the offset and bytes, and the fields, of each well-formed row in `data`. Report the other rows."""
        for raw_record in self.tokenizer.iter_records(data):
            try:
                row = self.tokenizer.parse_rows(self.line_reader.decode(raw_record[1]))[0]
            except UnicodeDecodeError as error:
                message = self.line_reader.format_decode_error(error)
            except csv.Error as error:
                message = f"Invalid quoting ({error}). {_QUOTING_HINT}"
            else:
                if allow_ragged_rows or (columns := self.projection.conform_width([[field] for field in row])):
                    yield raw_record, row if allow_ragged_rows else [field for (field,) in columns or ()]
                    continue
                message = self.projection.format_row_error(row)
            self.line_reader.read_options.on_bad_record(self.locate_record(offset, data, *raw_record), message)

    def locate_record(self, offset: int, data: bytes, record_offset: int, raw_record: bytes) -> SourceLocation:
        text = raw_record.rstrip(b"\r\n").decode(self.line_reader.encoding, "backslashreplace")
        return self.line_reader.get_source_location(offset, count_lines(data[:record_offset]), text)


@dataclass
class RowParser(BlockParser[RowBatch]):
    allow_ragged_rows: bool  # Whether rows may differ in width.

    def try_parse_block(self, offset: int, data: bytes) -> RowBatch | None:
        try:
            if (columns := self.try_split_columns(data)) is None:
                return None
            records = self.projection.build_records(columns)
        except Exception:
            return None
        get_raw_records = cache(lambda: list(self.tokenizer.iter_records(data)))
        return RowBatch(records, origin=lambda index: self.locate_record(offset, data, *get_raw_records()[index]))

    def parse_row_by_row(self, offset: int, data: bytes) -> RowBatch:
        records, raw_records = [], []
        for raw_record, row in self.iter_valid_rows(offset, data, self.allow_ragged_rows):
            try:
                is_ragged = len(row) != self.projection.width
                records.append(tuple(row) if is_ragged else self.projection.build_records([[text] for text in row])[0])
                raw_records.append(raw_record)
            except Exception as error:
                if is_transient_error(error) or isinstance(error, InputError):
                    raise
                location = self.locate_record(offset, data, *raw_record)
                self.line_reader.read_options.on_bad_record(location, self.projection.format_row_error(row, error))
        return RowBatch(records, origin=lambda index: self.locate_record(offset, data, *raw_records[index]))


def _has_empty_row(columns: list[list[str]]) -> bool:
    if all(map(str.strip, columns[0])):
        return False
    return not all("".join(row).strip() for row in zip(*columns, strict=True))
