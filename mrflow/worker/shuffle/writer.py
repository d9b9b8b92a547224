"""The map side of a shuffle: it combines records, partitions them into buckets, and spills at the memory limit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from mrflow.batch.base import Batch, Indices, concatenate_batches
from mrflow.batch.key_sketch import add_hashes
from mrflow.errors import BadKeyError, truncated_repr
from mrflow.plan.partitioner import DEFAULT_BUCKET_COUNT
from mrflow.plan.physical import RangeShuffle, RoundRobinShuffle, Shuffle
from mrflow.storage.artifacts import Artifact
from mrflow.storage.blocks import Segments, encode_segment, write_block
from mrflow.worker.failures import make_key_error
from mrflow.worker.gc_tuning import collect_all_generations
from mrflow.worker.operator import Operator
from mrflow.worker.shuffle.combiner import create_combiner

_MIN_RECORDS_TO_ASSIGN = 256  # Keys are hashed on arrival, unless they are too few to amortize the numpy calls.
_MAX_UNASSIGNED_BATCHES = 32
# Records are partitioned and encoded at these buffer sizes. Python objects should still be in the CPU cache.
_ROW_ENCODE_THRESHOLD_BYTES, _COLUMNAR_ENCODE_THRESHOLD_BYTES = 8 << 20, 64 << 20
_SEGMENT_OVERHEAD_BYTES = 160
_HOT_KEY_SAMPLE_SIZE = 256
MAX_HOT_KEYS = 5


def write_spills(operator: Operator[Shuffle], batches: Iterable[Batch]) -> list[Artifact]:
    attempt, max_spill_records = operator.attempt, operator.attempt.settings.spill_records
    combiner, buffer = create_combiner(operator, "SPILL"), BucketBuffer(operator)
    spills: list[Artifact] = []

    def write_spill(block_name: str) -> None:
        buffer.add_batches(combiner.drain_buffer())
        if block := buffer.flush_block(block_name):
            spills.append(block)
            attempt.counters.add_framework_count("SPILLED_RECORDS", block.record_count)

    records_since_limit = 0
    for batch in _align_batch_boundaries(batches, max_spill_records):
        has_reached_limit = records_since_limit == max_spill_records
        if has_reached_limit or combiner.buffered_bytes + buffer.buffered_bytes >= operator.memory_budget:
            write_spill("spill")
            collect_all_generations()
        if has_reached_limit:
            records_since_limit = 0
        records_since_limit += len(batch)
        attempt.counters.add_framework_count("MAP_OUTPUT_RECORDS", len(batch))
        buffer.add_batches(combiner.add_batch(batch))
    # A single spill needs no merge, so it is written under the name of the final map output.
    write_spill("spill" if spills else get_map_output_name(operator))
    if len(spills) == 1:
        attempt.counters.add_framework_count("MAP_OUTPUT_MATERIALIZED_BYTES", spills[0].size)
    attempt.metadata.hot_keys = dict(buffer.hot_keys.most_common(MAX_HOT_KEYS))
    return spills


def get_map_output_name(operator: Operator[Shuffle]) -> str:
    """Return the file name prefix of the final output block of a map. The partition and attempt numbers follow it."""
    return f"shuffle_{operator.attempt.program.code_id[:8]}"


def _align_batch_boundaries(batches: Iterable[Batch], interval: int | None) -> Iterator[Batch]:
    """Yield `batches`, sliced so that a batch ends after every `interval` records."""
    record_count = 0
    for batch in batches:
        start = 0
        while start < len(batch):
            chunk = batch.slice(start, start + interval - record_count % interval) if interval else batch
            record_count += len(chunk)
            start += len(chunk)
            yield chunk


class BucketBuffer:
    """A write buffer of records, partitioned and encoded by bucket."""

    def __init__(self, operator: Operator[Shuffle]) -> None:
        self._operator, self._partitioner = operator, operator.operation.partitioner
        self.hot_keys: Counter[str] = Counter()
        self._partition_function = (
            self._partitioner.serialized_function and self._partitioner.serialized_function.load()
        )
        self._bounds: list[Batch] = list(operator.read_broadcast_input())
        self._round_robin_offset = operator.attempt.partition.index
        self._segments: dict[int, list[Segments]] = {}
        self._encoded_bytes = 0
        self._unassigned_batches: list[Batch] = []
        self._assigned_batches: list[Batch] = []
        self._bucket_ids: list[Indices] = []  # The bucket of each record in `_assigned_batches`.
        self._unencoded_bytes = 0

    @property
    def buffered_bytes(self) -> int:
        return self._unencoded_bytes + self._encoded_bytes

    def add_batches(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            if self._unassigned_batches and batch.is_columnar != self._unassigned_batches[0].is_columnar:
                self._assign_buckets()
            self._unassigned_batches.append(batch)
            self._unencoded_bytes += batch.estimate_size()
            if not batch.is_columnar and (
                len(batch) >= _MIN_RECORDS_TO_ASSIGN or len(self._unassigned_batches) > _MAX_UNASSIGNED_BATCHES
            ):
                self._assign_buckets()
            threshold_bytes = _COLUMNAR_ENCODE_THRESHOLD_BYTES if batch.is_columnar else _ROW_ENCODE_THRESHOLD_BYTES
            threshold_bytes *= max(1, self._partitioner.bucket_count // DEFAULT_BUCKET_COUNT)
            if self._unencoded_bytes >= min(threshold_bytes, self._operator.memory_budget // 4):
                self._encode_pending_batches()

    def _assign_buckets(self) -> None:
        if not self._unassigned_batches:
            return
        batch, self._unassigned_batches = concatenate_batches(self._unassigned_batches), []
        try:
            self._bucket_ids.append(self._compute_bucket_ids(batch))
        except BadKeyError:
            raise make_key_error(self._operator.operation, batch) from None
        self._assigned_batches.append(batch.drop_origin())

    def _compute_bucket_ids(self, batch: Batch) -> Indices:
        shuffle, bucket_count = self._operator.operation, self._partitioner.bucket_count
        if isinstance(shuffle, RoundRobinShuffle):
            self._round_robin_offset += len(batch)
            return np.arange(self._round_robin_offset - len(batch), self._round_robin_offset) % bucket_count
        if isinstance(shuffle, RangeShuffle):
            range_ids = (
                batch.searchsorted(concatenate_batches(self._bounds)) if self._bounds else np.zeros(len(batch), np.intp)
            )
            return range_ids if shuffle.ascending else bucket_count - 1 - range_ids
        if self._partition_function:
            with self._operator.wrap_user_errors():
                return np.array(
                    [self._partition_function(key) % bucket_count for key in batch.get_python_keys()], np.intp
                )
        hashes, metadata = batch.hash_keys(), self._operator.attempt.metadata
        if shuffle.combiner_spec and shuffle.combiner_spec.is_incremental:
            metadata.key_sketch = add_hashes(metadata.key_sketch, hashes)
        return (hashes % np.uint64(bucket_count)).astype(np.intp)

    def _encode_pending_batches(self) -> None:
        self._assign_buckets()
        if not self._assigned_batches:
            return
        batch, bucket_ids = concatenate_batches(self._assigned_batches), np.concatenate(self._bucket_ids)
        self._assigned_batches, self._bucket_ids, self._unencoded_bytes = [], [], 0
        if self._partitioner.is_key_based:
            self._record_hot_keys(batch)
        for bucket, bucket_batch in batch.partition_by(bucket_ids):
            segments = encode_segment(bucket_batch)
            self._segments.setdefault(bucket, []).append(segments)
            self._encoded_bytes += len(segments.data) + _SEGMENT_OVERHEAD_BYTES
            for group in segments.groups:  # Each group keeps a file open until it is written.
                self._encoded_bytes += group.size

    def _record_hot_keys(self, batch: Batch) -> None:
        stride = len(batch) // _HOT_KEY_SAMPLE_SIZE | 1  # An odd stride samples both of two alternating keys.
        min_frequency = 2 if stride == 1 else 4
        sample = batch.take(range(0, len(batch), stride)).get_python_keys()
        for key, frequency in Counter(sample).most_common(MAX_HOT_KEYS):
            if frequency >= min_frequency:
                self.hot_keys[truncated_repr(key)] += frequency * stride

    def flush_block(self, block_name: str) -> Artifact | None:
        """Write all buffered records as one block named `block_name`. Return None if the buffer is empty."""
        self._encode_pending_batches()
        pending, self._segments, self._encoded_bytes = self._segments, {}, 0
        if not pending:
            return None
        with self._operator.attempt.create_file(block_name) as file:
            contents = ((bucket, segments) for bucket in sorted(pending) for segments in pending[bucket])
            write_block(file, self._partitioner.bucket_count, contents, is_shuffled=True)
        return file.artifact
