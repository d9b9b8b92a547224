"""Detection of a CSV file's delimiter, column names and data offset from a sample of its first rows."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from typing import NamedTuple

from mrflow.errors import InputError, format_count, truncated_repr
from mrflow.formats.csv.tokenizer import Tokenizer
from mrflow.formats.line_reader import LINE_END, LineReader, count_lines

_DELIMITERS = ",;\t|"
_SAMPLE_ROW_COUNT = 20
_EXCEL_SEP_DIRECTIVE = re.compile(rb'"?sep=([ -~\t])"?[,;]*(?:\r\n?|\n)', re.IGNORECASE)
_MAX_TITLE_LINES = 100
_WORD = re.compile(r"\s*[^\W\d]")
_NUMBER_OR_DATE = re.compile(r"\s*[-+]?\d[-+\d.,:/ TZ]*")
TITLE_HINT = (
    "If title lines precede the header, name the columns with columns=, or pass skip_rows= with the number of lines "
    "before the header."
)


@dataclass(frozen=True)
class Dialect:
    """The CSV options that the caller specified."""

    delimiter: str | None
    quoted: bool
    escape: str | None
    header: bool
    names: Sequence[str] | None
    skip_rows: int
    exact: bool  # Whether mrflow wrote the files, which disables the detection heuristics.
    keeps_empty_rows: bool = False  # Whether an empty row is a row of nulls, and not a spacer.

    def create_tokenizer(self, delimiter: str, padded: bool = False) -> Tokenizer:
        return Tokenizer(delimiter, self.quoted, padded, self.escape, self.keeps_empty_rows)


@dataclass
class FileHeader:
    """The detected structure of one CSV file."""

    tokenizer: Tokenizer
    names: list[str]  # The fields of the first row, if the columns have no names.
    has_names: bool
    data_start: int
    sample_rows: list[list[str]]  # The first data rows.
    sample_data: bytes  # Approximately the first block.
    unnamed_indices: Sequence[int] = ()  # The columns that have no name and are empty in `sample_rows`.


def normalize_column_name(name: object) -> str:
    return "".join(str(name).casefold().replace("_", " ").split())


def sniff_header(
    line_reader: LineReader, dialect: Dialect, required_names: Collection[str], reads_all_columns: bool
) -> FileHeader | None:
    """Detect the header, which is the first row that contains `required_names`. Return None if the file has no rows."""
    delimiter, has_header = dialect.delimiter, dialect.header and dialect.names is None
    offset, data = _read_sample(line_reader, dialect.skip_rows, dialect.create_tokenizer(delimiter or ","))
    if not dialect.exact and (match := _EXCEL_SEP_DIRECTIVE.match(data)):
        delimiter, offset, data = delimiter or match[1].decode(), offset + match.end(), data[match.end() :]
    sample = _Sample(line_reader, offset, data, dialect)
    if has_header and required_names and not dialect.exact:
        sample, delimiter = sample.skip_to_header(required_names, delimiter)
    tokenizer = dialect.create_tokenizer(delimiter or sample.detect_delimiter())
    first_record = next(tokenizer.iter_records(sample.data), None)
    if first_record is None:
        if sample.data.strip(b",;| \t\r\n"):
            raise sample.make_error("the first row opens a quote that is never closed. " + TITLE_HINT)
        return None
    rows = sample.parse_rows(tokenizer)
    if not has_header:
        has_names = dialect.names is not None
        return FileHeader(tokenizer, list(dialect.names or rows[0]), has_names, sample.offset, rows, sample.data)
    header_offset, header_bytes = first_record
    try:
        line_reader.decode(header_bytes)
    except UnicodeDecodeError as error:
        raise sample.make_error(line_reader.format_decode_error(error)) from None
    names = rows[0]
    if not dialect.exact:
        if not required_names and not dialect.skip_rows:
            sample.raise_if_second_header(rows)
        if len(names) > 1 and all(field.startswith(" ") for field in names[1:]):
            tokenizer = dialect.create_tokenizer(tokenizer.delimiter, padded=True)
            rows = sample.parse_rows(tokenizer)
        names = [name.strip() for name in rows[0]]
        sample.validate_widths(names, rows[1:])
        if reads_all_columns:
            sample.validate_names(names, rows[1:])
    data_start = sample.offset + header_offset + len(header_bytes)
    unnamed_indices = [index for index in range(1, len(names)) if not names[index] and _is_empty_column(rows, index)]
    names = _rename_duplicates(names, unnamed_indices)
    return FileHeader(tokenizer, names, True, data_start, rows[1:], sample.data, unnamed_indices)


def _is_empty_column(rows: list[list[str]], column: int) -> bool:
    return not any(row[column].strip() for row in rows if column < len(row))


def _rename_duplicates(names: list[str], skipped_indices: list[int]) -> list[str]:
    """Return `names` with each repeated name suffixed as in Polars."""
    counts: Counter[str] = Counter()
    unique_names = []
    for index, name in enumerate(names):
        is_duplicate = counts[name] and index not in skipped_indices
        unique_names.append(f"{name}_duplicated_{counts[name] - 1}" if is_duplicate else name)
        counts[name] += index not in skipped_indices
    return unique_names


def _read_sample(line_reader: LineReader, skip_rows: int, tokenizer: Tokenizer) -> tuple[int, bytes]:
    """Return the offset and bytes of the first rows after `skip_rows` lines, enough for any block size to agree."""
    start, data, lines_to_skip = 0, b"", skip_rows
    with closing(line_reader.iter_blocks()) as blocks:
        for offset, block in blocks:
            skipped_bytes = 0
            while lines_to_skip and skipped_bytes < len(block):
                skipped_bytes = match.end() if (match := LINE_END.search(block, skipped_bytes)) else len(block)
                lines_to_skip -= 1
            start, data = start if data else offset + skipped_bytes, data + block[skipped_bytes:]
            record_count = len(list(islice(tokenizer.iter_records(data), _MAX_TITLE_LINES + 1)))
            if record_count > _MAX_TITLE_LINES or len(data) > min(line_reader.read_options.max_record_size, 1 << 20):
                break
    if lines_to_skip and line_reader.file.info.size:
        raise InputError(f"{line_reader.file.display_name} has fewer lines than skip_rows={skip_rows}.")
    return start, data


def _get_trimmed_width(row: list[str]) -> int:
    """Return the number of fields in `row`, excluding trailing empty fields."""
    return max((index + 1 for index, field in enumerate(row) if field.strip()), default=0)


def _is_numeric_column(rows: list[list[str]], column: int) -> bool:
    """Return True if `column` has a non-empty field in `rows`, and all such fields are numbers or dates."""
    fields = [row[column] for row in rows if row[column].strip()]
    return bool(fields) and all(map(_NUMBER_OR_DATE.fullmatch, fields))


class _HeaderCandidate(NamedTuple):
    """A line that could be the header."""

    sample: _Sample
    delimiter: str
    row: list[str]
    is_exact_match: bool  # Whether it matches the required names without normalization.


@dataclass
class _Sample:
    """The first rows of a file, starting at byte `offset`."""

    line_reader: LineReader
    offset: int
    data: bytes
    dialect: Dialect

    def parse_rows(self, tokenizer: Tokenizer, max_rows: int = _SAMPLE_ROW_COUNT) -> list[list[str]]:
        rows = []
        for _, record in islice(tokenizer.iter_records(self.data), max_rows):
            text = record.decode(self.line_reader.encoding, "replace")
            try:
                rows += tokenizer.parse_rows(text)
            except csv.Error:
                rows.append([text])
        return rows

    def skip_to_header(self, required_names: Collection[str], delimiter: str | None) -> tuple[_Sample, str | None]:
        """Return the sample from the first line that contains `required_names`, and that line's delimiter."""
        candidates = self._iter_header_candidates(required_names, delimiter)
        first = next(candidates, None)
        if first is None or self._is_data_row(first):
            return self, delimiter
        if not first.is_exact_match and (second := next(candidates, None)) and second.is_exact_match:
            raise second.sample.make_error("both this line and an earlier one could be the header. Pass skip_rows=.")
        if self._is_followed_by_header(first, required_names):
            raise first.sample.make_error("both this line and the next could be the header. Pass skip_rows=.")
        return first.sample, first.delimiter

    def _is_followed_by_header(self, candidate: _HeaderCandidate, required_names: Collection[str]) -> bool:
        """Return True if the row after `candidate` is a different row of words that contains all `required_names`."""
        next_rows = candidate.sample.parse_rows(self.dialect.create_tokenizer(candidate.delimiter), 2)[1:]
        return any(
            row != candidate.row and set(required_names) <= set(row) and all(map(_WORD.match, row)) for row in next_rows
        )

    def _iter_header_candidates(
        self, required_names: Collection[str], delimiter: str | None
    ) -> Iterator[_HeaderCandidate]:
        normalized_names = set(map(normalize_column_name, required_names))
        line_ends = (match.end() for match in islice(LINE_END.finditer(self.data), _MAX_TITLE_LINES))
        for start, stop in pairwise(chain([0], line_ends, [len(self.data)])):
            line = normalize_column_name(self.data[start:stop].decode(self.line_reader.encoding, "replace"))
            if start and not any(name.replace('"', '""') in line for name in normalized_names):
                continue
            tail = replace(self, offset=self.offset + start, data=self.data[start:])
            row_by_delimiter = {
                candidate: row
                for candidate in delimiter or _DELIMITERS
                for padded in (False, True)
                for row in tail.parse_rows(self.dialect.create_tokenizer(candidate, padded), 1)
                if normalized_names <= set(map(normalize_column_name, row))
            }
            if not row_by_delimiter:
                continue
            with suppress(InputError):  # A single-field line that precedes wider rows is a title.
                selected = next(iter(row_by_delimiter)) if len(row_by_delimiter) == 1 else tail.detect_delimiter()
                if selected in row_by_delimiter:
                    row = row_by_delimiter[selected]
                    yield _HeaderCandidate(tail, selected, row, set(required_names) <= set(map(str.strip, row)))

    def _is_data_row(self, candidate: _HeaderCandidate) -> bool:
        """Return True if rows of the same width precede `candidate`, so its values match the names by coincidence."""
        prefix = self.data[: candidate.sample.offset - self.offset]
        tokenizer = self.dialect.create_tokenizer(candidate.delimiter)
        rows = replace(self, data=prefix).parse_rows(tokenizer, _MAX_TITLE_LINES)
        return len(rows) == count_lines(prefix) > 1 and set(map(_get_trimmed_width, rows)) == {len(candidate.row)} != {
            1
        }

    def detect_delimiter(self) -> str:
        """Return the delimiter that splits the first row and gives the most rows the same width as that row."""
        scores: dict[str, int] = {}
        body_delimiters: list[str] = []  # Delimiters that split most rows, but not the first.
        for delimiter in (candidate for candidate in _DELIMITERS if candidate.encode() in self.data):
            first_width, *widths = list(map(len, self.parse_rows(self.dialect.create_tokenizer(delimiter)))) or [1]
            if first_width > 1:
                scores[delimiter] = widths.count(first_width)
            elif sum(width > 1 for width in widths) * 2 > len(widths):
                body_delimiters.append(delimiter)
        if "\t" in scores and ".tsv" in self.line_reader.file.location.name.lower():
            return "\t"
        best = [delimiter for delimiter in scores if scores[delimiter] == max(scores.values())]
        if len(best) > 1 and "|" in best:
            best.remove("|")
        if len(best) > 1:
            raise self.make_error(f"both {best[0]!r} and {best[1]!r} are possible delimiters. Pass delimiter=.")
        if not best and body_delimiters:
            raise self.make_error(
                f"the first row has one field, but the following rows are delimited by {body_delimiters[0]!r}. "
                f"{TITLE_HINT} If the file has one column, pass a delimiter= that it does not contain."
            )
        return best[0] if best else ","

    def validate_widths(self, names: list[str], rows: list[list[str]]) -> None:
        if len(rows) > 1 and not any(
            _get_trimmed_width(row) <= len(names) and _get_trimmed_width(names) <= len(row) for row in rows
        ):
            raise self.make_error(
                f"the header {truncated_repr(names)} has {format_count(len(names), 'field')}, but the data rows have "
                f"{len(rows[-1])}. {TITLE_HINT} Otherwise check delimiter=."
            )

    def raise_if_second_header(self, rows: list[list[str]]) -> None:
        """Raise `InputError` if one of `rows` has words in numeric columns, so that the first row may be a title.

        A title can have as many fields as the data rows. A single word in a numeric column may be a value such as
        "absent", so it counts only if the first row looks like prose.
        """
        if len({len(row) for row in rows}) > 1:
            return
        for index, candidate in enumerate(rows[1:-1], 1):
            if not all(map(_WORD.match, candidate)) or len(set(candidate)) < len(candidate):
                continue
            numeric_columns = [
                column for column in range(len(candidate)) if _is_numeric_column(rows[index + 1 :], column)
            ]
            is_prose = rows[0][-1].startswith(" ") and not candidate[-1].startswith(" ")
            follows_data = any(_is_numeric_column([row], column) for column in numeric_columns for row in rows[1:index])
            if len(numeric_columns) + is_prose >= 2 and not follows_data:
                raise self.make_error(
                    f"both {truncated_repr(rows[0])} and {truncated_repr(candidate)} could be its header. {TITLE_HINT}"
                )

    def validate_names(self, names: list[str], rows: list[list[str]]) -> None:
        """Raise `InputError` if `names` has a blank or repeated name because it is a title above the header."""
        has_blank_name = any(not names[index] and not _is_empty_column(rows, index) for index in range(1, len(names)))
        has_duplicates = len(set(filter(None, names))) < len(list(filter(None, names)))
        if not rows or not names[0] or not (has_blank_name or has_duplicates):
            return
        full_rows = [row for row in rows[1:] if len(row) == len(rows[0])]
        precedes_words = all(map(_WORD.match, rows[0])) and (
            has_blank_name or any(_is_numeric_column(full_rows, column) for column in range(len(rows[0])))
        )
        if precedes_words or (len(names) > 2 and not any(names[1:])):
            raise self.make_error(
                f"the header {truncated_repr(names)} has a column with no name or a duplicate. {TITLE_HINT}"
            )

    def make_error(self, message: str) -> InputError:
        return self.line_reader.make_input_error(self.offset, message)
