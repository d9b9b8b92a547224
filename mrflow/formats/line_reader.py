"""Reading of text files in blocks of complete lines. The only line terminators are LF, CRLF and CR."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

from mrflow.batch.base import SourceLocation
from mrflow.errors import InputError, UsageError
from mrflow.formats.base import ReadOptions
from mrflow.formats.file_listing import InputFile

_GZIP_MAGIC = b"\x1f\x8b\x08"
LINE_END = re.compile(rb"\r\n?|\n")
# Encodings in which CR and LF are single bytes that never occur inside another character.
_ASCII_COMPATIBLE_ENCODINGS = re.compile(r"utf-8.*|ascii|iso8859-\d+|cp125\d|cp437|cp85\d|mac-roman|koi8-.")


def normalize_encoding(encoding: str) -> str:
    try:
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except LookupError:
        raise UsageError(
            f"encoding={encoding!r} is not a known Python encoding. Use one such as 'utf-8', 'cp1252' or 'utf-16'."
        ) from None


def can_seek_lines(file: InputFile, encoding: str) -> bool:
    """Return True if the next line terminator can be found from any byte offset of `file` in `encoding`."""
    return file.is_seekable and bool(_ASCII_COMPATIBLE_ENCODINGS.fullmatch(encoding))


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def split_lines(text: str) -> list[str]:
    lines = (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).split("\n")
    if not lines[-1]:
        lines.pop()
    return lines


class LineReader:
    """A line reader for one file.

    Offsets count decompressed bytes. An encoding such as UTF-16 is transcoded, and offsets then count UTF-8 bytes.
    """

    def __init__(
        self,
        file: InputFile,
        encoding: str,
        read_options: ReadOptions,
        *,
        keep_bom: bool = False,
        errors: str = "strict",
    ) -> None:
        self.errors = errors
        self.file = file
        self.read_options = read_options
        self._file_encoding = encoding
        self._is_transcoded = not _ASCII_COMPATIBLE_ENCODINGS.fullmatch(encoding)
        self.encoding = "utf-8" if self._is_transcoded else encoding
        self._bom = b"" if keep_bom else codecs.BOM_UTF8
        self._block_size = max(1, min(read_options.batch_bytes // 16, read_options.max_record_size))
        self._line_count_chunks: Iterator[tuple[int, bytes]] | None = None
        self._line_count_checkpoint = 0, b"", 1  # (chunk offset, chunk, line number at that offset)

    def decode(self, data: bytes) -> str:
        return data.decode(self.encoding, self.errors)

    def iter_blocks(self, start: int = 0, stop: int | None = None) -> Generator[tuple[int, bytes]]:
        """Yield (offset, block of complete lines) for the lines that begin in the byte range [`start`, `stop`)."""
        with self._open_from_offset(max(0, start - 1)) as read:
            offset, read_size = max(0, start - 1), self._block_size
            if stop is not None:
                read_size = min(read_size, stop - offset + 256)
            for block in self._iter_line_blocks(read, offset, read_size):
                # Reading begins at `start` - 1, so the first line, complete or not, belongs to the previous split.
                skip_bytes = 0
                if offset < start:
                    skip_bytes = line_end.end() if (line_end := LINE_END.search(block)) else len(block)
                elif offset == 0 and block.startswith(self._bom):
                    skip_bytes = len(self._bom)
                elif offset == 0 and block.startswith(_GZIP_MAGIC) and not self.file.compression:
                    raise InputError(
                        f"{self.file.display_name} has gzip data, but not the extension .gz, perhaps because it is "
                        "stored with a Content-Encoding. Pass compression='gzip', or rename it."
                    )
                is_last_block = stop is not None and offset + len(block) >= stop
                if stop is not None and is_last_block and (line_end := LINE_END.search(block, stop - offset - 1)):
                    block = block[: line_end.end()]
                self.read_options.on_bytes_read(self.file, offset + len(block))
                if len(block) > skip_bytes:
                    yield offset + skip_bytes, block[skip_bytes:]
                if is_last_block:
                    return
                offset += len(block)

    def _iter_line_blocks(self, read: Callable[[int], bytes], offset: int, read_size: int) -> Iterator[bytes]:
        buffer: list[bytes] = []
        buffered_bytes = 0
        while chunk := read(read_size):
            if buffer and buffer[-1].endswith(b"\r") and not chunk.startswith(b"\n"):
                yield b"".join(buffer)
                offset, buffer, buffered_bytes = offset + buffered_bytes, [], 0
            if buffered_bytes + len(chunk) > self.read_options.max_record_size:
                line_end = LINE_END.search(chunk)
                line_bytes = buffered_bytes + (line_end.start() if line_end else len(chunk))
                is_terminated = bool(buffer) and buffer[-1].endswith(b"\r")
                if not is_terminated and line_bytes > self.read_options.max_record_size:
                    raise self.make_record_size_error(offset)
            # A CR in the last byte of the chunk may be the first byte of a CRLF.
            boundary = chunk.rfind(b"\n") + 1
            boundary = max(boundary, chunk.rfind(b"\r", boundary, -1) + 1)
            if boundary:
                yield b"".join([*buffer, chunk[:boundary]])
                offset, buffer, buffered_bytes = offset + buffered_bytes + boundary, [], 0
            if boundary < len(chunk):
                buffer.append(chunk[boundary:])
                buffered_bytes += len(chunk) - boundary
            read_size = self._block_size
        if buffer:
            yield b"".join(buffer)

    @contextmanager
    def _open_from_offset(self, offset: int) -> Iterator[Callable[[int], bytes]]:
        with self.file.open() as stream:
            read = (
                self._make_transcoder(io.TextIOWrapper(stream, self._file_encoding, self.errors, newline=""))
                if self._is_transcoded
                else stream.read
            )
            if self.file.is_seekable and not self._is_transcoded:
                stream.seek(offset)
            else:
                while offset > 0 and (skipped := read(min(offset, 1 << 20))):
                    offset -= len(skipped)
            yield read

    def _make_transcoder(self, text_stream: io.TextIOWrapper) -> Callable[[int], bytes]:
        buffer = bytearray()

        def read(size: int) -> bytes:
            try:
                buffer.extend(text_stream.read(size if len(buffer) < size else 0).encode(errors=self.errors))
            except UnicodeError as error:
                raise InputError(f"{self.file.display_name}: {self.format_decode_error(error)}") from None
            chunk = bytes(buffer[:size])
            del buffer[:size]
            return chunk

        return read

    def get_source_location(self, offset: int, line_delta: int, record: object) -> SourceLocation:
        """Return the source location of `record`, which is `line_delta` lines after the line at byte `offset`."""
        return SourceLocation(self.file.display_name, self._get_line_number(offset) + line_delta, record)

    def _get_line_number(self, offset: int) -> int:
        """Return the line number at byte `offset`. Lines are counted on demand, resuming from the previous call."""
        chunk_offset, chunk, line_number = self._line_count_checkpoint
        if self._line_count_chunks is None or offset < chunk_offset:
            self._line_count_chunks, (chunk_offset, chunk, line_number) = self._iter_chunks(), (0, b"", 1)
        while offset > chunk_offset + len(chunk) and (next_entry := next(self._line_count_chunks, None)):
            line_number += count_lines(chunk) - (chunk.endswith(b"\r") and next_entry[1].startswith(b"\n"))
            chunk_offset, chunk = next_entry
        self._line_count_checkpoint = chunk_offset, chunk, line_number
        return line_number + count_lines(chunk[: offset - chunk_offset])

    def _iter_chunks(self) -> Iterator[tuple[int, bytes]]:
        offset = 0
        with self._open_from_offset(0) as read:
            while chunk := read(1 << 16):
                yield offset, chunk
                offset += len(chunk)

    def format_decode_error(self, error: UnicodeError) -> str:
        return (
            f"Not valid {self._file_encoding} ({error}). Specify the file's encoding, as in encoding='cp1252' or "
            "'utf-16', or its codec, as in compression='gzip'. errors='replace' replaces invalid bytes and continues."
        )

    def make_input_error(self, offset: int, message: str) -> InputError:
        return InputError(f"{self.file.display_name}, line {self._get_line_number(offset)}: {message}")

    def make_record_size_error(self, offset: int) -> InputError:
        hint = "Check the file's format and quoting, or increase --mrflow-max-record-size."
        return self.make_input_error(offset, f"a record is over {self.read_options.max_record_size:,} bytes. {hint}")
