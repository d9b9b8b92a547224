"""Reading of a partition's buckets from block files."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain

import msgspec

from mrflow.batch.base import Batch, get_even_span
from mrflow.batch.serialization import is_group_chunk
from mrflow.filesystem.path import Location
from mrflow.plan.physical import Leaf, Operation, ReadBuckets
from mrflow.storage.artifacts import Artifact
from mrflow.storage.blocks import Extent, ExtentReader, Segments, decode_segments, open_extents, read_block
from mrflow.worker.attempt import Attempt
from mrflow.worker.partition_spec import BucketsInput, HotSlice, PartitionInput, StageSpec, UnionInput


def _collect_bucket_inputs(input: PartitionInput) -> list[BucketsInput]:
    if isinstance(input, UnionInput):
        return [bucket_input for member in input.members for bucket_input in _collect_bucket_inputs(member.input)]
    return [input] if isinstance(input, BucketsInput) else []


def has_shuffle_input(input: PartitionInput) -> bool:
    return any(
        blocks.is_shuffle
        for bucket_input in _collect_bucket_inputs(input)
        for blocks in chain(*bucket_input.blocks.values())
    )


def resolve_extents(root: Location, input: PartitionInput) -> None:
    """Read the indexes of the wide blocks in `input`, and set their extents in place."""
    for bucket_input in _collect_bucket_inputs(input):
        for blocks in chain(*bucket_input.blocks.values()):
            if blocks.wide_blocks_json:
                wide_blocks = msgspec.json.decode(blocks.wide_blocks_json, type=list[Artifact])
                blocks.extents = root.parallel_map(
                    partial(Extent.from_block, root, buckets=bucket_input.buckets), wide_blocks
                )


def get_nonempty_buckets(input: BucketsInput) -> list[int]:
    sizes = [
        extent.index.sizes
        for leaf_blocks in input.blocks.values()
        for blocks in leaf_blocks
        for extent in blocks.extents
    ]
    return [bucket for bucket, *bucket_sizes in zip(input.buckets, *sizes, strict=True) if any(bucket_sizes)]


def read_broadcast_input(attempt: Attempt[StageSpec], operation: Operation) -> Iterator[Batch]:
    """Yield all batches of the broadcast input of `operation`, if it has one."""
    if isinstance(operation.broadcast_input, Leaf):
        for block in attempt.partition.spec.broadcast_blocks[operation.broadcast_input.input_index]:
            yield from read_block(attempt.work_directory, block)


class BucketReader:
    """A reader that keeps each leaf's blocks open across buckets and updates the input counters."""

    def __init__(self, attempt: Attempt[StageSpec]) -> None:
        self._attempt = attempt
        self._operation_ids = {
            operation: str(index) for index, operation in enumerate(attempt.program.root.list_operations())
        }
        self._open_readers: dict[Leaf, tuple[BucketsInput, list[ExtentReader]]] = {}

    def read(
        self,
        leaf: Leaf,
        input: BucketsInput,
        bucket: int,
        hot_slice: HotSlice | None = None,
        update_counters: bool = True,
    ) -> Iterator[Batch]:
        """Yield the batches of `bucket`, or only those of `hot_slice`.

        If records are read twice, pass `update_counters=False` for one of the reads.
        """
        attempt = self._attempt
        readers = [reader for reader in self._get_readers(leaf, input) if reader.get_bucket_size(bucket)]
        if hot_slice:
            segments = _iter_slice_segments(readers, bucket, hot_slice)
        else:
            segments = chain.from_iterable(reader.iter_segments(bucket) for reader in readers)
        update_shuffle_counters = update_counters and any(
            blocks.is_shuffle for blocks in input.blocks[leaf.input_index]
        )
        if update_shuffle_counters and (hot_slice is None or hot_slice.slice_index == 0):
            attempt.counters.add_framework_count(
                "REDUCE_SHUFFLE_BYTES", sum(reader.get_bucket_size(bucket) for reader in readers)
            )
        for batch in decode_segments(segments, attempt.settings.batch_bytes // 4):
            if update_shuffle_counters:
                attempt.records_read[self._operation_ids[leaf]] += len(batch)
                attempt.counters.add_framework_count("REDUCE_INPUT_RECORDS", len(batch))
            elif update_counters and isinstance(leaf, ReadBuckets):
                attempt.counters.add_framework_count("MAP_INPUT_RECORDS", len(batch))
            yield batch

    def _get_readers(self, leaf: Leaf, input: BucketsInput) -> list[ExtentReader]:
        if leaf not in self._open_readers or self._open_readers[leaf][0] is not input:
            readers = []
            for blocks in input.blocks[leaf.input_index]:
                root = blocks.root or self._attempt.work_directory
                readers += open_extents(root, blocks.extents, self._attempt.settings.memory // 8)
            self._open_readers[leaf] = input, readers
        return self._open_readers[leaf][1]


def _iter_slice_segments(readers: list[ExtentReader], bucket: int, hot_slice: HotSlice) -> Iterator[Segments]:
    """Yield the segments of the batches that start in `hot_slice`, one of several equal byte ranges of `bucket`."""
    total_bytes = sum(reader.get_bucket_size(bucket) for reader in readers)
    range_start, range_end = get_even_span(total_bytes, hot_slice.slice_index, hot_slice.slice_count)
    block_end = 0
    for reader in readers:
        offset, block_end = block_end, block_end + reader.get_bucket_size(bucket)
        if offset >= range_end or block_end <= range_start:
            continue
        batch_start = offset
        for segment in reader.iter_segments(bucket):
            if range_start <= batch_start < range_end:
                yield segment
            offset += len(segment.data)
            if not is_group_chunk(segment.payload):
                batch_start = offset
