"""Writing of a stage's output as part files, and rewriting of parts to conform to the output's final schema."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import IO, Any, Generic, NamedTuple, cast

from mrflow.batch.base import B, concatenate_batches, iter_slices
from mrflow.formats import create_writer, hive_partitioning
from mrflow.formats.base import Chunk, Writer
from mrflow.formats.records import HEADER
from mrflow.plan.physical import Write
from mrflow.storage.artifacts import Artifact, verify_artifact
from mrflow.worker.attempt import Attempt
from mrflow.worker.block_writer import BucketedBatches, write_as_block
from mrflow.worker.operator import Operator
from mrflow.worker.partition_spec import ConformSpec
from mrflow.worker.registry import Registry

_MIN_CHUNKS_PER_PART = 8  # A part can end only at a chunk boundary.
_ENCODE_THRESHOLD_RECORDS = 1024  # Buffered for one directory.
_CHUNK_SPLIT_THRESHOLD_RECORDS = 64  # The mean per directory in one batch.
_BATCH_OVERHEAD_BYTES = 512


class HivePartitionGroup(NamedTuple):
    partition_values: tuple[Any, ...]  # The values of the `partition_by` columns.
    indices: Sequence[int]  # The records that have those values.


class PartEncoder(Generic[B]):
    """The base class for the steps of writing parts that depend on the batch type."""

    def __init__(self, operator: Operator[Write], writer: Writer) -> None:
        self.operator, self.writer = operator, writer

    @property
    def chunk_bytes(self) -> int:
        return self.operator.batch_sizer.max_bytes

    def get_initial_columns(self) -> str:
        return self.writer.initial_columns

    def coalesce_batches(self, batches: Iterable[B]) -> Iterable[B]:
        return batches

    def group_by_partition_values(self, batch: B) -> list[HivePartitionGroup]:
        raise NotImplementedError

    def encode_chunk(self, batch: B, columns: str) -> Chunk:
        raise NotImplementedError


_part_encoders = Registry[PartEncoder[Any]]()
register_part_encoder = _part_encoders.register_types


def write_parts(operator: Operator[Write], batches_with_buckets: BucketedBatches) -> list[Artifact]:
    """Write `batches_with_buckets` as part files, usually one per directory.

    A new part starts when the schema widens, and `conform_parts` merges the parts later.
    """
    operation, attempt = operator.operation, operator.attempt
    writer = create_writer(operation.write_options)
    if operation.partitioner:
        return [write_as_block(operator, batches_with_buckets, "part", writer.suffix, HEADER)]
    encoder = _part_encoders[type(operation)](operator, writer)
    batches = encoder.coalesce_batches(batch for _, batch in batches_with_buckets)
    if operation.write_options.partition_by:
        return _PartitionedWriter(encoder).write_batches(batches)
    columns = encoder.get_initial_columns()
    parts = _write_chunks(
        attempt, writer, [], _encode_chunks(encoder, batches, columns), operation.write_options.part_size
    )
    return parts or [_write_part(attempt, writer, [], columns, ())]


def _encode_chunks(encoder: PartEncoder[B], batches: Iterable[B], columns: str) -> Iterator[Chunk]:
    max_bytes, part_size = encoder.chunk_bytes, encoder.writer.options.part_size
    if part_size:
        max_bytes = min(max_bytes, part_size // _MIN_CHUNKS_PER_PART + 1)
    for batch in batches:
        for batch_slice in iter_slices(batch, max_bytes):
            chunk = encoder.encode_chunk(batch_slice, columns)
            columns = chunk.columns
            yield chunk


@dataclass
class _DirectoryBuffer(Generic[B]):
    """The unwritten batches and encoded chunks of one Hive partition directory."""

    columns: str
    batches: list[B] = field(default_factory=list)
    record_count: int = 0  # In `batches`.
    batch_bytes: int = 0
    chunks: list[Chunk] = field(default_factory=list)


class _PartitionedWriter(Generic[B]):
    """A writer for `partition_by` that buffers each directory's records as chunks, to keep only one file open."""

    def __init__(self, encoder: PartEncoder[B]) -> None:
        self._encoder, self._writer = encoder, encoder.writer
        self._initial_columns = encoder.get_initial_columns()
        self._buffers: dict[tuple[tuple[str, str, str], ...], _DirectoryBuffer[B]] = {}
        self._buffered_bytes = 0

    def write_batches(self, batches: Iterable[B]) -> list[Artifact]:
        parts: list[Artifact] = []
        for batch in batches:
            groups = self._encoder.group_by_partition_values(batch)
            can_split_chunks = self._writer.can_split_chunks and not self._writer.options.part_size
            if can_split_chunks and len(groups) * _CHUNK_SPLIT_THRESHOLD_RECORDS <= len(batch):
                self._distribute_chunk(self._encoder.encode_chunk(batch, self._initial_columns), groups)
            else:
                record_bytes = batch.estimate_size() // len(batch)
                for partition_values, indices in groups:
                    group_bytes = len(indices) * record_bytes + _BATCH_OVERHEAD_BYTES
                    self._append_batch(
                        self._get_buffer(partition_values), batch.take(indices).drop_origin(), group_bytes
                    )
            if self._buffered_bytes > self._encoder.operator.memory_budget // 2:
                parts += self._flush_buffers()
        return parts + self._flush_buffers()

    def _get_buffer(self, values: tuple[Any, ...]) -> _DirectoryBuffer[B]:
        names, schema = self._writer.options.partition_by, self._writer.schema_enforcer
        levels = tuple(
            map(
                hive_partitioning.encode_partition_value,
                names,
                map(schema.cast_partition_value, names, values) if schema else values,
            )
        )
        if levels not in self._buffers:
            hive_partitioning.format_partition_path(list(levels))  # Raises if a directory name is too long.
            self._buffers[levels] = _DirectoryBuffer(self._initial_columns)
        return self._buffers[levels]

    def _distribute_chunk(self, chunk: Chunk, groups: list[HivePartitionGroup]) -> None:
        """Split the encoded `chunk` among the buffers of `groups`.

        Encoding a batch in one call is faster than encoding each group, because its records are still in the CPU cache.
        """
        for partition_values, indices in groups:
            self._encode_batches(buffer := self._get_buffer(partition_values))
            buffer.columns = (
                self._writer.merge_columns(buffer.columns, chunk.columns) if buffer.chunks else chunk.columns
            )
            buffer.chunks.append(self._writer.take_records(chunk, indices)._replace(columns=buffer.columns))
        self._buffered_bytes += chunk.size

    def _append_batch(self, buffer: _DirectoryBuffer[B], batch: B, batch_bytes: int) -> None:
        buffer.batches.append(batch)
        buffer.record_count += len(batch)
        buffer.batch_bytes += batch_bytes
        self._buffered_bytes += batch_bytes
        if buffer.record_count >= _ENCODE_THRESHOLD_RECORDS:
            self._encode_batches(buffer)

    def _encode_batches(self, buffer: _DirectoryBuffer[B]) -> None:
        batches = [concatenate_batches(buffer.batches)] if buffer.batches else []
        for chunk in _encode_chunks(self._encoder, batches, buffer.columns):
            buffer.chunks.append(chunk)
            buffer.columns = chunk.columns
            self._buffered_bytes += chunk.size
        self._buffered_bytes -= buffer.batch_bytes
        buffer.batches, buffer.record_count, buffer.batch_bytes = [], 0, 0

    def _flush_buffers(self) -> list[Artifact]:
        attempt, writer, parts = self._encoder.operator.attempt, self._writer, []
        for levels in list(self._buffers):
            self._encode_batches(buffer := self._buffers.pop(levels))
            parts += _write_chunks(attempt, writer, list(levels), buffer.chunks, writer.options.part_size)
        self._buffered_bytes = 0
        return parts


def _write_chunks(
    attempt: Attempt[Any],
    writer: Writer,
    partition_values: hive_partitioning.PartitionValues,
    chunks: Iterable[Chunk],
    part_size: int | None,
) -> list[Artifact]:
    remaining_chunks = iter(writer.coalesce_chunks(chunks))
    next_chunk = next(remaining_chunks, None)

    def iter_part_data(part: Artifact) -> Iterator[Any]:
        nonlocal next_chunk
        while next_chunk and writer.is_same_physical_schema(part.columns, next_chunk.columns):
            part.columns, part.record_count = next_chunk.columns, part.record_count + next_chunk.record_count
            yield next_chunk.data
            next_chunk = next(remaining_chunks, None)
            if part_size and part.size >= part_size:
                return

    parts = []
    while next_chunk:
        with attempt.create_file("part", writer.suffix) as file:
            file.artifact.columns, file.artifact.partition_values = next_chunk.columns, partition_values
            writer.write(cast(IO[bytes], file), next_chunk.columns, iter_part_data(file.artifact))
        parts.append(file.artifact)
    return parts


def _write_part(
    attempt: Attempt[Any],
    writer: Writer,
    partition_values: hive_partitioning.PartitionValues,
    columns: str,
    chunks: Iterable[Chunk],
) -> Artifact:
    with attempt.create_file("part", writer.suffix) as file:
        writer.write(cast(IO[bytes], file), columns, (chunk.data for chunk in writer.coalesce_chunks(chunks)))
    file.artifact.columns, file.artifact.partition_values = columns, partition_values
    return file.artifact


def should_rewrite_parts(writer: Writer, group: list[Artifact], columns: str) -> bool:
    return len(group) > 1 or not writer.is_same_physical_schema(group[0].columns, columns)


def conform_parts(attempt: Attempt[ConformSpec]) -> list[Artifact]:
    """Merge each group of parts into one part with the output's final schema, which depends on all partitions."""
    operation, spec = attempt.program.root, attempt.partition.spec
    assert isinstance(operation, Write)
    writer, attempt.metadata.is_extra_pass = create_writer(operation.write_options), True

    def read_chunks(part: Artifact) -> Iterator[Chunk]:
        verify_artifact(attempt.work_directory, part)
        with (attempt.work_directory / part.path).open() as stream:
            yield from writer.read_chunks(stream, part.columns, spec.columns)

    def merge_parts(group: list[Artifact]) -> Artifact:
        chunks = chain.from_iterable(map(read_chunks, group))
        merged_part = _write_part(attempt, writer, group[0].partition_values, spec.columns, chunks)
        merged_part.record_count = sum(part.record_count for part in group)
        return merged_part

    return [
        merge_parts(group) if should_rewrite_parts(writer, group, spec.columns) else group[0] for group in spec.groups
    ]
