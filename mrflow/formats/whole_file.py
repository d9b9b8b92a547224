"""A reader that returns each file as a single record."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mrflow.batch.base import SourceLocation
from mrflow.batch.row_batch import RowBatch
from mrflow.errors import InputError
from mrflow.formats.base import ReadOptions
from mrflow.formats.file_listing import InputFile
from mrflow.formats.splits import Split
from mrflow.formats.text import TextReader


class WholeFileReader(TextReader):
    def __init__(self, binary: bool, **options: Any) -> None:
        super().__init__(**options)
        self._binary = binary

    def can_split(self, file: InputFile) -> bool:
        return False

    def read(self, split: Split, read_options: ReadOptions) -> Iterator[RowBatch]:
        line_reader, max_size = self.create_line_reader(split.file, read_options), read_options.max_record_size
        with (
            split.file.location.open(seekable=False)
            if self._binary and not self.compression
            else line_reader.file.open() as stream
        ):
            chunks: list[bytes] = []
            size = 0
            while size <= max_size and (chunk := stream.read(1 << 20)):
                chunks.append(chunk)
                size += len(chunk)
        if len(content := b"".join(chunks)) > max_size:
            raise InputError(
                f"{split.file.display_name} exceeds max_record_size={max_size:,} bytes. "
                "Read it line by line, or increase --mrflow-max-record-size."
            )
        try:
            record = content if self._binary else content.decode(self.encoding, self.errors).removeprefix("\ufeff")
        except UnicodeError as error:
            read_options.on_bad_record(
                SourceLocation(split.file.display_name, 1, content[:200]), line_reader.format_decode_error(error)
            )
        else:
            yield RowBatch([record], origin=lambda _: SourceLocation(split.file.display_name, 1, record))
