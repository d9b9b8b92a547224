"""The text format, with one record per line, and helpers for the other line-based formats."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any

from mrflow.batch.base import SourceLocation
from mrflow.batch.columnar_batch import ColumnarBatch
from mrflow.batch.groups import TUPLE_TYPES
from mrflow.batch.primitive_columns import StringColumn
from mrflow.batch.row_batch import RowBatch
from mrflow.errors import UsageError
from mrflow.formats.base import Chunk, Reader, ReadOptions, Writer, encode_utf8
from mrflow.formats.compression import EXTENSION_BY_CODEC
from mrflow.formats.file_listing import InputFile
from mrflow.formats.line_reader import LineReader, can_seek_lines, normalize_encoding, split_lines
from mrflow.formats.record_conversion import (
    flatten_record,
    format_cells,
    has_large_group,
    iter_line_fragments,
    make_unsupported_value_error,
)
from mrflow.formats.splits import Split

_UNQUOTED_HINT = "Remove the tab or newline, or write to a DatasetTarget, whose 'tsv' format quotes them."


class TextReader(Reader):
    is_line_based = True

    def __init__(
        self, encoding: str = "utf-8", exact: bool = False, compression: str | None = None, errors: str = "strict"
    ) -> None:
        self.encoding, self.exact, self.compression, self.errors = (
            normalize_encoding(encoding),
            exact,
            compression,
            errors,
        )
        if compression not in (None, "none", *EXTENSION_BY_CODEC):
            raise UsageError(f"compression={compression!r} is not one of {', '.join(EXTENSION_BY_CODEC)} or none.")
        try:
            codecs.lookup_error(errors)
        except (LookupError, TypeError):
            raise UsageError(f"errors={errors!r} is not a codec error handler. Use 'replace' or 'ignore'.") from None

    def _override_compression(self, file: InputFile) -> InputFile:
        return replace(file, compression=self.compression) if self.compression else file

    def create_line_reader(self, file: InputFile, read_options: ReadOptions) -> LineReader:
        file = self._override_compression(file)
        return LineReader(file, self.encoding, read_options, keep_bom=self.exact, errors=self.errors)

    def can_split(self, file: InputFile) -> bool:
        return can_seek_lines(self._override_compression(file), self.encoding)

    def read(self, split: Split, read_options: ReadOptions) -> Iterator[RowBatch]:
        line_reader = self.create_line_reader(split.file, read_options)
        for offset, block in line_reader.iter_blocks(split.start, split.stop):
            try:
                records = split_lines(line_reader.decode(block))
            except UnicodeDecodeError:
                yield _decode_line_by_line(line_reader, offset, block)
            else:
                yield RowBatch(records, origin=partial(_locate_record, line_reader, offset, records))


def _locate_record(line_reader: LineReader, offset: int, records: list[Any], index: int) -> SourceLocation:
    return line_reader.get_source_location(offset, index, records[index])


def _decode_line_by_line(line_reader: LineReader, offset: int, block: bytes) -> RowBatch:
    records: list[Any] = block.splitlines()
    for index, line in enumerate(records):
        try:
            records[index] = line_reader.decode(line)
        except UnicodeDecodeError as error:
            line_reader.read_options.on_bad_record(
                line_reader.get_source_location(offset, index, line), line_reader.format_decode_error(error)
            )
    batch = RowBatch(records, origin=partial(_locate_record, line_reader, offset, records))
    return batch.take([index for index, line in enumerate(records) if type(line) is str])


class TextWriter(Writer):
    extension = ".txt"

    def encode_batch(self, batch: RowBatch, columns: str) -> Chunk:
        column = batch.primitive_values if isinstance(batch, ColumnarBatch) and not batch.has_keys else None
        if isinstance(column, StringColumn) and b"\n" not in column.data and b"\r" not in column.data:
            return Chunk.from_bytes(column.data.replace(b"\0", b"\n"), len(batch))
        hint = "Convert each record to a single line, or use format='tsv', 'jsonl' or 'records'."
        return Chunk.from_bytes(
            _encode_lines(format_cells(batch.to_records(), "text", hint, allow_none=False), hint), len(batch)
        )


class UnquotedTsvWriter(Writer):
    """A writer for the output format of Luigi's `JobTask`: the `str` of each field, tab-separated and unquoted."""

    extension = ".tsv"

    def encode_batch(self, batch: RowBatch, columns: str) -> Chunk:
        return encode_delimited_rows(batch, self._encode_rows, self._encode_fields, "\t", (*TUPLE_TYPES, list))

    def _encode_rows(self, rows: list[list[Any]]) -> bytes:
        lines = ["\t".join(map(str, row)) for row in rows]
        for row, line in zip(rows, lines, strict=True):
            if len(row) > 1 and line.count("\t") >= len(row):
                raise make_unsupported_value_error("Unquoted TSV", list(map(str, row)), _UNQUOTED_HINT)
        return _encode_lines(lines, _UNQUOTED_HINT)

    def _encode_fields(self, fields: list[Any]) -> bytes:
        """Encode `fields` as a fragment of a line."""
        # A single-field row may contain tabs, so append an empty field to force the check, and then strip it.
        return self._encode_rows([[*fields, ""]])[:-2]


def encode_delimited_rows(
    batch: RowBatch,
    encode_rows: Callable[[list[list[Any]]], bytes],
    encode_fields: Callable[[list[Any]], bytes],
    delimiter: str,
    container_types: tuple[type, ...],
    columns: str = "",
) -> Chunk:
    """Encode `batch` as lines with any number of fields, flattening instances of `container_types`."""
    runs = [(is_large, list(run)) for is_large, run in groupby(batch, has_large_group)]

    def iter_fragments() -> Iterator[bytes]:
        for is_large, records in runs:
            if is_large:
                for record in records:
                    yield from iter_line_fragments(record, encode_fields, delimiter, container_types)
            else:
                yield encode_rows([flatten_record(record, container_types) for record in records])

    if any(is_large for is_large, _ in runs):
        return Chunk.from_stream(iter_fragments(), batch, columns)
    return Chunk.from_bytes(b"".join(iter_fragments()), len(batch), columns)


class LinePassthroughMixin(Writer):
    """A mixin that writes a `str` record as an already formatted line, for a format inferred from the file name."""

    def encode_batch(self, batch: RowBatch, columns: str) -> Chunk:
        runs = [
            (is_line, RowBatch(list(run))) for is_line, run in groupby(batch, lambda record: isinstance(record, str))
        ]
        chunks = []
        for is_line, run in runs:
            if is_line:
                chunk = UnquotedTsvWriter(self.options).encode_batch(run, columns)
            else:
                chunk = super().encode_batch(run, columns)  # type: ignore[safe-super]
            columns = chunk.columns or columns
            chunks.append(chunk)
        data = chain.from_iterable(chunk.data for chunk in chunks)
        return Chunk(columns, data, len(batch), sum(chunk.size for chunk in chunks))


def _encode_lines(lines: list[str], hint: str) -> bytes:
    text = "\n".join([*lines, ""])
    if text.count("\n") != len(lines) or "\r" in text:
        raise make_unsupported_value_error(
            "Line-based", next(line for line in lines if "\n" in line or "\r" in line), hint
        )
    return encode_utf8(text)
