"""The CSV tokenizer. A quote is special only at the start of a field, so `5" disk` is an unquoted value."""

import csv
import io
import re
import sys
from collections.abc import Callable, Iterator
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LF, _CR, _QUOTE, _FIELD_TERMINATOR, _DELETED = b'\n\r"\x1f\x1e'


class Tokenizer:
    """A tokenizer for one CSV dialect. If `padded`, a space follows each delimiter and is not part of the field."""

    def __init__(
        self,
        delimiter: str,
        quoted: bool = True,
        padded: bool = False,
        escape: str | None = None,
        keeps_empty_rows: bool = False,
    ) -> None:
        csv.field_size_limit(sys.maxsize)  # The default is 128 KB, and only `max_record_size` should apply.
        self.delimiter = delimiter
        self.quoted, self.padded, self.escape, self.keeps_empty_rows = quoted, padded, escape, keeps_empty_rows
        self._special_bytes = delimiter.encode() + b"\r" + b'"' * quoted
        separator = re.escape(delimiter).encode()
        field_start = rb"(?<![^%b\r\n])" % separator + (rb"|(?<=%b )" % separator if padded else b"")
        field_start = field_start if quoted else rb"(?!)"
        record = rb'(?:[^"\r\n]++|(?:%b)"[^"]*+(?:""[^"]*+)*+"|(?!%b)")*+(?:\r\n?|\n|\Z)' % (field_start, field_start)
        if escape:
            substitutions = {b"escape": re.escape(escape).encode(), b"field_start": field_start}
            unquoted_text = rb'[^"\r\n%(escape)b]++|%(escape)b[^\r\n]?+|(?!%(field_start)b)"' % substitutions
            quoted_text = rb'(?:%(field_start)b)"(?:[^"%(escape)b]++|%(escape)b[\s\S]|"")*+"' % substitutions
            record = rb"(?:%b|%b)*+(?:\r\n?|\n|\Z)" % (unquoted_text, quoted_text)
        self._record_pattern = re.compile(record)
        self._records_pattern = re.compile(rb"(?:%b)*+" % record)
        self._quoted_empty_pattern = re.compile(rb'(?:%b)""(?![^%b\r\n])' % (field_start, separator))
        self._blank_pattern = re.compile(rb"[\s%b]*+" % separator)

    def find_last_record_end(self, data: bytes) -> int:
        """Return the end offset of the complete records in the lines `data`. The remainder ends inside quotes."""
        match = self._records_pattern.match(data) if b'"' in data else None
        return match.end() if match else len(data)

    def find_first_record_end(self, data: bytes) -> int | None:
        """Return the length of the first record in `data`, or None if it has an unclosed quote."""
        match = self._record_pattern.match(data)
        return match.end() if match else None

    def iter_records(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield the offset and bytes of each complete record in `data`. Skip empty rows unless `keeps_empty_rows`."""
        offset = 0
        while offset < len(data) and (match := self._record_pattern.match(data, offset)):
            if self.keeps_empty_rows or not self._blank_pattern.fullmatch(match[0]):
                yield offset, match[0]
            offset = match.end()

    def has_empty_row(self, data: bytes) -> bool:
        """Return True if a line of `data` has only whitespace and delimiters."""
        blank_bytes = self.delimiter.encode() + b" \t\r\f\v"
        return b"\n\n" in b"\n" + data.removesuffix(b"\n").translate(None, blank_bytes) + b"\n"

    def mark_quoted_empty_fields(self, data: bytes) -> bytes:
        """Return `data` with the same structure, but with content in each `""`, which `csv` parses as if unquoted."""
        return self._quoted_empty_pattern.sub(b'""""', data) if b'""' in data else data

    def is_rfc4180(self, data: bytes, width: int) -> bool:
        """Return True if `data` is RFC 4180 with LF or CRLF and rows of `width` fields, on which all parsers agree."""
        has_bare_cr = _CR in data and data.count(b"\r") != data.count(b"\r\n")
        return (
            self.has_no_escapes_or_padding(data) and not has_bare_cr and self._find_field_ends(data, width) is not None
        )

    def parse_rows(self, text: str) -> list[list[str]]:
        """Return the fields of each record in `text`. Raise `csv.Error` on invalid quoting."""
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        lines = io.StringIO(self._double_literal_escapes(text) if self.escape else text, newline="")
        options: dict[str, Any] = {"delimiter": self.delimiter, "escapechar": self.escape, "quoting": quoting}
        rows = csv.reader(lines, skipinitialspace=self.padded, strict=True, **options)
        return [row or [""] for row in rows] if self.keeps_empty_rows else list(filter(None, rows))

    def _double_literal_escapes(self, text: str) -> str:
        """Double each escape that precedes an ordinary character, as in a Windows path, which `csv` would drop."""
        assert self.escape
        escape, escapable = self.escape, re.escape(f'"{self.delimiter}{self.escape}')
        return re.sub(f"{re.escape(escape)}([{escapable}])?", lambda match: escape + (match[1] or escape), text)

    def has_no_escapes_or_padding(self, data: bytes) -> bool:
        """Return True if the only special characters in `data` are quotes, delimiters and line terminators."""
        return not self.padded and not (self.escape and self.escape.encode() in data)

    def parse_columns(self, data: bytes, decode: Callable[[bytes], str], width: int) -> list[list[str]] | None:
        """Return the fields of `data` by column, or None unless every row has `width` fields.

        Raise `csv.Error` on invalid quoting.
        """
        if self.has_no_escapes_or_padding(data) and (tokenized := self._tokenize_vectorized(data, width)):
            fields = decode(tokenized).split(chr(_FIELD_TERMINATOR))
            return [fields[column:-1:width] for column in range(width)]
        rows = self.parse_rows(decode(data))
        return list(map(list, zip(*rows, strict=True))) if set(map(len, rows)) == {width} else None

    def _tokenize_vectorized(self, data: bytes, width: int) -> bytes | None:
        """Return the unquoted fields of `data`, each followed by `_FIELD_TERMINATOR`.

        Return None if a row has a stray quote or does not have `width` fields. This takes a few vectorized operations,
        whereas `csv` iterates over the characters.
        """
        if _FIELD_TERMINATOR in data or _DELETED in data or (field_ends := self._find_field_ends(data, width)) is None:
            return None
        buffer, offsets = field_ends
        buffer[offsets] = _FIELD_TERMINATOR
        return buffer.tobytes().replace(bytes([_DELETED]), b"")

    def _find_field_ends(self, data: bytes, width: int) -> tuple[NDArray[np.uint8], NDArray[np.intp]] | None:
        """Return a copy of `data` with its syntax overwritten by `_DELETED`, and the end offset of each field."""
        buffer = np.frombuffer(data if data.endswith(b"\n") else data + b"\n", np.uint8).copy()
        offsets = np.flatnonzero(
            reduce(or_, (buffer == byte for byte in self._special_bytes if byte in data), buffer == _LF)
        )
        if self.quoted and _QUOTE in data:
            is_quote = buffer[offsets] == _QUOTE
            if not self._delete_quotes(buffer, offsets[is_quote]):
                return None
            offsets = offsets[~(np.logical_xor.accumulate(is_quote) | is_quote)]
        if _CR in data:
            is_crlf = (buffer[offsets] == _CR) & (buffer.take(offsets + 1, mode="clip") == _LF)
            buffer[offsets[is_crlf]], offsets = _DELETED, offsets[~is_crlf]
        is_row_end = buffer[offsets] != ord(self.delimiter)
        if len(offsets) != width * np.count_nonzero(is_row_end) or not is_row_end[width - 1 :: width].all():
            return None
        return buffer, offsets

    def _delete_quotes(self, buffer: NDArray[np.uint8], quote_offsets: NDArray[np.intp]) -> bool:
        """Overwrite enclosing quotes, and one of each doubled quote, with `_DELETED`. Return False on a stray quote."""
        opening, closing = quote_offsets[::2], quote_offsets[1::2]
        before, after = buffer[opening - 1], buffer[closing + 1]  # Index -1 wraps around to the final line feed.
        if len(quote_offsets) % 2 or (before.tobytes() + after.tobytes()).translate(None, self._special_bytes + b"\n"):
            return False
        buffer[closing] = buffer[opening[before != _QUOTE]] = _DELETED
        return True
