"""Conversion of CSV fields to records: column projection and type parsing."""

from __future__ import annotations

import csv
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cached_property, partial
from itertools import chain
from typing import Any

from mrflow.errors import InputError, format_count, truncated_repr
from mrflow.formats.base import format_conversion_error
from mrflow.formats.csv.sniffer import TITLE_HINT, FileHeader, normalize_column_name
from mrflow.formats.line_reader import LineReader
from mrflow.formats.record_conversion import transpose_to_dicts
from mrflow.formats.types.value_parsers import (
    AMBIGUOUS_NUMBER,
    Parser,
    get_python_type,
    has_decimal_comma,
    make_parser,
    parse_column,
    raise_if_ambiguous,
)

_DECIMAL_COMMA_CANDIDATE = re.compile(rb"\d,\d|\.\d{3}\.")
_POINT_AND_THREE_DIGITS = re.compile(rb"\.\d{3}(?!\d)")
_NUMBER_WITH_POINT = re.compile(r"\s*[-+]?[\d,']*\.\d+([eE][-+]?\d+)?\s*")
_SAMPLE_BYTES = 1 << 16
_MAX_SEARCH_BYTES = 10**9


class ColumnProjection:
    """The selected columns of one file and their parsers, which together convert fields to records.

    A column is identified by name, or by index if the columns have no names. `optional_columns` may be missing from the
    file.
    """

    def __init__(
        self,
        line_reader: LineReader,
        header: FileHeader,
        requested_columns: Sequence[Any] | None,
        dtypes: Mapping[Any, Any],
        optional_columns: Collection[str],
        null_values: frozenset[str],
    ) -> None:
        self._line_reader, self._file_name = line_reader, line_reader.file.display_name
        self._header, self._names = header, header.names
        self.width = len(self._names)
        self.null_values = null_values
        self.ambiguous_indices: set[int] = set()  # The columns in which a number such as 1.207 is rejected.
        self._ambiguities: dict[int, str] = {}  # The result of `_find_ambiguity`, cached by column index.
        self._unnamed_indices = header.unnamed_indices  # Without `requested_columns`, these must stay empty.
        self._required_empty_indices = self._unnamed_indices if requested_columns is None else []
        self._min_width = max(index for index in range(self.width) if index not in self._unnamed_indices) + 1
        present_names = [
            name for name in [*optional_columns, *dtypes] if name not in optional_columns or self._find_indices(name)
        ]
        name_by_index = {self._get_index(name): name for name in present_names}
        if requested_columns is None:
            file_columns: Sequence[Any] = self._names if header.has_names else range(self.width)
            self.column_indices = {
                name if isinstance(name_by_index.get(index, 0), int) else name_by_index[index]: index
                for index, name in enumerate(file_columns)
                if index not in self._unnamed_indices
            }
        else:
            self.column_indices = {
                name: self._get_index(name)
                for name in requested_columns
                if name in present_names or name not in optional_columns
            }
        self._dtypes = {self._get_index(name): dtypes[name] for name in present_names if name in dtypes}
        self.parsers = {index: make_parser(dtype) for index, dtype in self._dtypes.items()}
        for index in self._dtypes:
            if get_python_type(self._dtypes[index]) in (float, Decimal):
                self._add_decimal_comma_check(index)

    @cached_property
    def _sample_rows(self) -> list[list[str]]:
        tokenizer, sample = self._header.tokenizer, self._header.sample_data[:_SAMPLE_BYTES]
        may_have_commas = (tokenizer.delimiter != "," or b'"' in sample) and _DECIMAL_COMMA_CANDIDATE.search(sample)
        if tokenizer.delimiter != ";" and not may_have_commas:
            return self._header.sample_rows
        try:
            text = sample[: tokenizer.find_last_record_end(sample)].decode(errors="replace")
            return self._header.sample_rows + tokenizer.parse_rows(text)
        except csv.Error:
            return self._header.sample_rows

    def _add_decimal_comma_check(self, index: int) -> None:
        """Make the parser of column `index` reject a number such as 1.207 if the file uses decimal commas.

        Next to numbers such as 12,50, the point in 1.207 may be a thousands separator.
        """
        fields = [row[index] for row in self._sample_rows if index < len(row)]
        point_numbers = filter(_NUMBER_WITH_POINT.fullmatch, fields)
        # A semicolon delimiter usually implies decimal commas, unless this column has an unambiguous decimal point.
        is_ambiguous = self._header.tokenizer.delimiter == ";" and all(map(AMBIGUOUS_NUMBER.fullmatch, point_numbers))
        other_fields = (field for row in self._sample_rows for field in row if "," in field) if is_ambiguous else ()
        has_commas = any(map(has_decimal_comma, chain(fields, other_fields)))
        if has_commas or is_ambiguous:
            self.ambiguous_indices.add(index)
            self._dtypes[index], self.parsers[index] = None, partial(_parse_unambiguous_number, self.parsers[index])
        if not has_commas:
            self.parsers[index] = partial(self._parse_with_comma_check, index, self.parsers[index])

    def may_be_ambiguous(self, data: bytes) -> bool:
        """Return True if `data` may contain a number such as 1.207 that a faster parser would wrongly accept."""
        return bool(self.ambiguous_indices and _POINT_AND_THREE_DIGITS.search(data))

    def _parse_with_comma_check(self, index: int, parse: Parser, text: str) -> Any:
        """Parse `text`. Raise `InputError` if it has a decimal comma and column `index` has an ambiguous number.

        The other rows, also in other splits, are parsed assuming no decimal commas, so the entire file is searched.
        """
        if ("," in text or text.count(".") > 1) and has_decimal_comma(text):
            if index not in self._ambiguities:
                self._ambiguities[index] = self._find_ambiguity(index)
            if reason := self._ambiguities[index]:
                raise InputError(
                    f"{self._file_name}: column {self._names[index]!r} has the number {text.strip()} in decimal comma "
                    f"notation after the sampled rows, and {reason}. Pass a parser function for the column in "
                    "types=, or fix the file."
                )
        return parse(text)

    def _find_ambiguity(self, index: int) -> str:
        """Return the reason why column `index` may have an ambiguous number, or "" if it has none."""
        tokenizer, remainder = self._header.tokenizer, b""
        if self._line_reader.file.info.size > _MAX_SEARCH_BYTES:
            return "the file is too large to search for ambiguous numbers such as 1.207"
        for _, block in self._line_reader.iter_blocks(self._header.data_start):
            data = remainder + block
            remainder = data[tokenizer.find_last_record_end(data) :]
            for _, record in tokenizer.iter_records(data) if _POINT_AND_THREE_DIGITS.search(data) else ():
                with suppress(csv.Error, IndexError):  # The partition that reads this row reports it.
                    if AMBIGUOUS_NUMBER.fullmatch(
                        text := tokenizer.parse_rows(record.decode(errors="replace"))[0][index]
                    ):
                        return f"therefore {text.strip()} is ambiguous"
        return ""

    @property
    def has_unnamed_columns(self) -> bool:
        return bool(self._unnamed_indices)

    @property
    def data_row_width(self) -> int:
        """The field count of the first data row. Some programs add a trailing delimiter only to the header or rows."""
        return len(self._header.sample_rows[0]) if self._header.sample_rows else self.width

    def _find_indices(self, name: Any) -> list[int]:
        """Return the indices of the columns that match `name` exactly or else ignoring case, spaces and underscores."""
        if isinstance(name, int):
            return [name] if 0 <= name < self.width else []
        fields = [(index, field) for index, field in enumerate(self._names) if index not in self._unnamed_indices]
        for normalize in (str, normalize_column_name) if self._header.has_names else ():
            if matches := [index for index, field in fields if normalize(field) == normalize(name)]:
                return matches
        return []

    def _get_index(self, name: Any) -> int:
        matches = self._find_indices(name)
        if len(matches) > 1:
            raise InputError(
                f"{self._file_name}: the header has the duplicate column {name!r}. "
                "Rename one, or pass names= and skip_rows=1."
            )
        if not matches:
            raise InputError(
                f"{self._file_name} has no column {name!r}: its first row is {truncated_repr(self._names)}. "
                "Check the name and skip_rows=. If only some files have the column, set its value in defaults=."
            )
        return matches[0]

    def conform_width(self, columns: list[list[str]]) -> list[list[str]] | None:
        """Pad or truncate `columns` to `width`. Return None if a column is missing or an extra one is not empty."""
        if len(columns) < self._min_width or any(any(map(str.strip, column)) for column in columns[self.width :]):
            return None
        columns = columns[: self.width] + [[""] * len(columns[0])] * (self.width - len(columns))
        return None if any(any(columns[index]) for index in self._required_empty_indices) else columns

    def build_records(self, columns: list[list[str]]) -> list[Any]:
        selected_columns = [self._parse_column(columns[index], index) for index in self.column_indices.values()]
        if self._header.has_names:
            return transpose_to_dicts(list(self.column_indices), selected_columns, len(columns[0]))
        return list(zip(*selected_columns, strict=True))

    def _parse_column(self, texts: list[str], index: int) -> list[Any]:
        if self.null_values and not self.null_values.isdisjoint(texts):
            parse = self.parsers.get(index, str)
            return [None if text in self.null_values else parse(text) for text in texts]
        return parse_column(texts, self._dtypes[index], self.parsers[index]) if index in self._dtypes else texts

    def format_row_error(self, row: list[str], error: Exception | None = None) -> str:
        """Return a message that names the field of `row` that raised `error`, or else reports the wrong width."""
        if error is None:
            expected_width = self.width - len(self._unnamed_indices)
            return (
                f"The row has {format_count(len(row), 'field')} where the first row has {expected_width}. "
                f"Quote fields that contain the delimiter. {TITLE_HINT}"
            )
        for name, index in self.column_indices.items():
            try:
                self._parse_column([row[index]], index)
            except Exception:
                return format_conversion_error(name, row[index], error)
        return f"{type(error).__name__}: {error}"


def _parse_unambiguous_number(parse: Parser, text: str) -> Any:
    raise_if_ambiguous(text)
    return parse(text)
