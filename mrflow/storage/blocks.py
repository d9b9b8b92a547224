"""Blocks: files of records that are partitioned into buckets.

A block is a sequence of buckets, a bucket is a sequence of segments, and a segment is one encoded batch prefixed with
its checksum and length. The same bucket of several blocks can therefore be concatenated without decoding.

A block's index is stored inline in its commit record. A shuffle block with more than `MAX_INLINE_INDEX_BUCKETS` buckets
is "wide" and stores its index in a footer, because one such index per map partition would not fit in driver memory.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, count
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from mrflow.batch import serialization
from mrflow.batch.base import Batch, concatenate_batches
from mrflow.batch.groups import OutOfCoreTuple
from mrflow.errors import CorruptArtifactError
from mrflow.filesystem.local import LocalLocation
from mrflow.filesystem.path import Location
from mrflow.storage.artifacts import Artifact, ArtifactWriter

_HEADER = struct.Struct("<QQ")
_UINT64_MASK = (1 << 64) - 1
MAX_INLINE_INDEX_BUCKETS = 256
# A wide block's index has a row per bucket: offset, size, record count, checksum, and a checksum of those four.
_INDEX_ROW_BYTES = 40
_ROW_CHECKSUM_FACTORS = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93], np.uint64
)


class Segments(NamedTuple):
    """One or more encoded segments, with their record count and the sum of their checksums."""

    data: bytes | bytearray | memoryview
    record_count: int
    checksum: int
    groups: Sequence[OutOfCoreTuple] = ()  # The groups in its records that are spilled to the worker's disk.

    @property
    def payload(self) -> memoryview:
        """The bytes after the header. This is valid only for a single segment."""
        return memoryview(self.data)[_HEADER.size :]

    def prepend_group_chunks(self) -> Iterable[Segments]:
        """Return the segments to write: one for each chunk of `groups`, followed by this one."""
        return (
            chain(map(_build_segment, serialization.iter_group_chunks(self.groups)), [self]) if self.groups else [self]
        )


def _build_segment(payload: bytes, record_count: int = 0, groups: Sequence[OutOfCoreTuple] = ()) -> Segments:
    checksum = xxh3_64_intdigest(payload)
    return Segments(_HEADER.pack(checksum, len(payload)) + payload, record_count, checksum, groups)


def encode_segment(batch: Batch) -> Segments:
    payload, groups = serialization.encode_batch(batch)
    return _build_segment(payload, len(batch), groups)


def read_segments(file: IO[bytes], path: str) -> Iterator[Batch]:
    """Yield the batches from the current offset to the end of `file`, without an index. Errors name `path`."""
    decoder = serialization.Decoder()
    is_group_incomplete = False
    while header := file.read(_HEADER.size):
        checksum, length = _HEADER.unpack(header.ljust(_HEADER.size))
        payload = file.read(length) if length < 1 << 34 else b""
        if xxh3_64_intdigest(payload) != checksum:
            raise CorruptArtifactError(path)
        is_group_incomplete = (batch := decoder.feed_payload(payload)) is None
        if batch is not None:
            yield batch
    if is_group_incomplete:
        raise CorruptArtifactError(path)


class BlockIndex:
    """The size in bytes, the record count and the sum of the segment checksums of each bucket of a block."""

    def __init__(self, sizes: list[int], record_counts: list[int], checksums: list[int]) -> None:
        self.sizes, self.record_counts, self.checksums = sizes, record_counts, checksums

    @classmethod
    def create_empty(cls, bucket_count: int) -> BlockIndex:
        return cls([0] * bucket_count, [0] * bucket_count, [0] * bucket_count)

    @classmethod
    def from_artifact(cls, block: Artifact) -> BlockIndex:
        return cls(*np.frombuffer(zlib.decompress(block.index), "<u8").reshape(3, -1).tolist())

    def add_segments(self, bucket: int, segments: Segments) -> None:
        self.sizes[bucket] += len(segments.data)
        self.record_counts[bucket] += segments.record_count
        self.checksums[bucket] = (self.checksums[bucket] + segments.checksum) & _UINT64_MASK

    def attach_to_artifact(self, block: Artifact) -> Artifact:
        """Store this index and its total record count in `block`, and return `block`."""
        block.index = zlib.compress(np.array([self.sizes, self.record_counts, self.checksums], "<u8").tobytes(), 1)
        block.record_count = sum(self.record_counts)
        return block


def write_block(
    file: ArtifactWriter, bucket_count: int, contents: Iterable[tuple[int, Segments]], *, is_shuffled: bool = False
) -> None:
    """Write `contents`, which are (bucket, segments) pairs in bucket order, to `file`, and store the block's index."""
    index = BlockIndex.create_empty(bucket_count)
    for bucket, segments in contents:
        for chunk in segments.prepend_group_chunks():
            file.write(chunk.data)
            index.add_segments(bucket, chunk)
    if is_shuffled and bucket_count > MAX_INLINE_INDEX_BUCKETS:
        file.write(encode_wide_index(index))
        file.artifact.bucket_count, file.artifact.record_count = bucket_count, sum(index.record_counts)
    else:
        index.attach_to_artifact(file.artifact)


def encode_wide_index(index: BlockIndex) -> bytes:
    sizes, record_counts, checksums = np.array([index.sizes, index.record_counts, index.checksums], np.uint64)
    rows = np.column_stack([sizes.cumsum() - sizes, sizes, record_counts, checksums])
    return np.column_stack([rows, _compute_row_checksums(rows, 0)]).astype("<u8").tobytes()


def _compute_row_checksums(rows: NDArray[np.uint64], first_bucket: int) -> NDArray[np.uint64]:
    return rows @ _ROW_CHECKSUM_FACTORS + np.arange(first_bucket + 1, first_bucket + 1 + len(rows), dtype=np.uint64)


def _read_exact_range(root: Location, path: str, start: int, stop: int) -> bytes:
    location = root / path
    try:
        data = location.read(start, stop)
    except OSError:
        # An object store may reject a range beyond the end of a file. The size tells that from a transient error.
        info = location.get_info()
        if info is not None and info.size >= stop:
            raise
        data = b""
    if len(data) != stop - start:
        raise CorruptArtifactError(path)
    return data


@dataclass
class Extent:
    """A contiguous range of buckets in one block, with all the metadata required to read and verify them."""

    path: str
    first_bucket: int
    start_offset: int
    index: BlockIndex

    @classmethod
    def from_inline_index(cls, block: Artifact) -> Extent:
        """Return the extent of all buckets of `block`, which must have an inline index."""
        index = BlockIndex.from_artifact(block)
        return cls(block.path, 0, block.size - sum(index.sizes), index)

    @classmethod
    def from_block(cls, root: Location, block: Artifact, buckets: range | None = None) -> Extent:
        """Return the extent of `buckets` in `block`. For a wide block, read only the index rows of `buckets`."""
        if not block.bucket_count:
            return (
                cls.from_inline_index(block)
                if buckets is None
                else cls.from_inline_index(block).select_buckets(buckets)
            )
        buckets = range(block.bucket_count) if buckets is None else buckets
        offset = block.size - _INDEX_ROW_BYTES * (block.bucket_count - buckets.start)
        data = _read_exact_range(root, block.path, offset, offset + _INDEX_ROW_BYTES * len(buckets)) if buckets else b""
        rows = np.frombuffer(data, "<u8").reshape(-1, 5)
        if (_compute_row_checksums(rows[:, :4], buckets.start) != rows[:, 4]).any():
            raise CorruptArtifactError(block.path)
        return cls(block.path, buckets.start, int(rows[:1, 0].sum()), BlockIndex(*rows[:, 1:4].T.tolist()))

    @property
    def stop_bucket(self) -> int:
        return self.first_bucket + len(self.index.sizes)

    def select_buckets(self, buckets: range) -> Extent:
        """Return the extent of `buckets`. Buckets outside this extent are treated as empty."""
        start_index = max(0, buckets.start - self.first_bucket)
        padding = [0] * min(len(buckets), max(0, self.first_bucket - buckets.start))

        def slice_column(column: list[int]) -> list[int]:
            values = padding + column[start_index : start_index + len(buckets) - len(padding)]
            return values + [0] * (len(buckets) - len(values))

        index = BlockIndex(
            slice_column(self.index.sizes), slice_column(self.index.record_counts), slice_column(self.index.checksums)
        )
        return Extent(self.path, buckets.start, self.start_offset + sum(self.index.sizes[:start_index]), index)

    def trim_empty_buckets(self) -> Extent:
        """Return this extent without leading and trailing empty buckets, which dominate a reducer's stored blocks."""
        nonempty_buckets = list(compress(count(self.first_bucket), self.index.sizes))
        return self.select_buckets(
            range(nonempty_buckets[0], nonempty_buckets[-1] + 1) if nonempty_buckets else range(0)
        )


class ExtentReader:
    """A sequential reader of an extent that buffers `window_bytes` and verifies each segment before it yields it."""

    def __init__(self, root: Location, extent: Extent, window_bytes: int) -> None:
        self.extent = extent
        self._root = root
        self._window_bytes = window_bytes
        self._bucket_offsets = [extent.start_offset]
        for size in extent.index.sizes:
            self._bucket_offsets.append(self._bucket_offsets[-1] + size)
        self._buffer = memoryview(b"")
        self._buffer_offset = 0

    def get_bucket_size(self, bucket: int) -> int:
        return self.extent.index.sizes[bucket - self.extent.first_bucket]

    def iter_segments(self, bucket: int) -> Iterator[Segments]:
        """Yield the segments of `bucket`. The last segment carries the record count of the entire bucket."""
        bucket_index = bucket - self.extent.first_bucket
        offset, stop = self._bucket_offsets[bucket_index], self._bucket_offsets[bucket_index + 1]
        checksum_sum = 0
        while offset < stop:
            checksum, length = _HEADER.unpack(self._read_bytes(offset, _HEADER.size, stop))
            segment = self._read_bytes(offset, _HEADER.size + length, stop)
            offset += len(segment)
            checksum_sum += checksum
            is_last = offset == stop
            if xxh3_64_intdigest(segment[_HEADER.size :]) != checksum or (
                is_last and checksum_sum & _UINT64_MASK != self.extent.index.checksums[bucket_index]
            ):
                raise CorruptArtifactError(self.extent.path)
            yield Segments(segment, self.extent.index.record_counts[bucket_index] if is_last else 0, checksum)

    def _read_bytes(self, file_offset: int, byte_count: int, stop: int) -> memoryview:
        relative_offset = file_offset - self._buffer_offset
        if file_offset + byte_count > stop:
            raise CorruptArtifactError(self.extent.path)
        if relative_offset < 0 or relative_offset + byte_count > len(self._buffer):
            self._fill_buffer(
                file_offset, min(file_offset + max(byte_count, self._window_bytes), self._bucket_offsets[-1])
            )
            relative_offset = 0
        return self._buffer[relative_offset : relative_offset + byte_count]

    def _fill_buffer(self, start: int, stop: int) -> None:
        data = _read_exact_range(self._root, self.extent.path, start, stop)
        self._buffer, self._buffer_offset = memoryview(data), start


def decode_segments(segments: Iterable[Segments], target_bytes: int) -> Iterator[Batch]:
    """Decode `segments`, and concatenate small ones into batches with an encoded size of about `target_bytes`."""
    batches: list[Batch] = []
    decoder, size = serialization.Decoder(), 0
    for segment in segments:
        size += len(segment.data)
        if (batch := decoder.feed_payload(segment.payload)) is None:
            continue
        batches.append(batch)
        if size >= target_bytes:
            yield concatenate_batches(batches)
            batches, size = [], 0
    if batches:
        yield concatenate_batches(batches)


def open_extents(root: Location, extents: list[Extent], budget_bytes: int) -> list[ExtentReader]:
    """Return readers for `extents` whose buffers share `budget_bytes`.

    Local reads are cheap, so a local buffer is limited to a size that fits in the CPU cache.
    """
    max_window_bytes = 1 << 20 if isinstance(root, LocalLocation) else 16 << 20
    window_bytes = max(1 << 14, min(max_window_bytes, budget_bytes // max(1, len(extents))))
    return [ExtentReader(root, extent, window_bytes) for extent in extents]


def read_block(root: Location, block: Artifact, *, load_groups: bool = False) -> Iterator[Batch]:
    """Yield all batches of `block`, decoding one segment at a time."""
    (reader,) = open_extents(root, [Extent.from_block(root, block)], 16 << 20)
    decoder = serialization.Decoder(load_groups)
    for bucket in range(len(reader.extent.index.sizes)):
        for segment in reader.iter_segments(bucket):
            if (batch := decoder.feed_payload(segment.payload)) is not None:
                yield batch
