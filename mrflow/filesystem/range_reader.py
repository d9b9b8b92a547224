"""A stream over a remote file, implemented with range requests that can be retried individually."""

import io
from collections.abc import Callable
from typing import Any


class RangeReader(io.RawIOBase):
    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range, self._size, self._offset = read_range, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: self._size}[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._read_next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._read_next(self._size)

    def _read_next(self, max_bytes: int) -> bytes:
        start, stop = self._offset, min(self._size, self._offset + max_bytes)
        data = self._read_range(start, stop) if start < stop else b""
        if len(data) != max(0, stop - start):
            raise OSError(f"a range request returned {len(data):,} bytes, expected {stop - start:,}")
        self._offset += len(data)
        return data
