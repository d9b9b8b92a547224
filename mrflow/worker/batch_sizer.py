"""Adaptive batch sizing for user functions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from mrflow.batch.row_batch import MAX_BATCH_RECORDS, RowBatch
from mrflow.batch.size_estimator import estimate_column_size
from mrflow.worker.gc_tuning import BatchGarbageCollector

_MEASUREMENT_INTERVAL = 8  # In batches. It applies once batches are long enough for a stable mean record size.
_STABLE_BATCH_RECORDS = 256
_WARMUP_RECORDS = 64

# Lists are faster to slice than columns, but a complete batch of Python objects does not fit in the CPU cache.
_COLUMNAR_SLICE_MIN_RECORDS = 1024
_OVERSIZE_FACTOR = 4
SIZE_CHECK_INTERVAL = (
    512  # In results. Measuring one result per interval is cheap, and ends a batch whose records have grown.
)


class BatchSizer:
    """A controller that adjusts `batch_length` so that a function's results for one batch take about `max_bytes`.

    It starts with one record, because the size of the results is unknown. With `is_lazy`, which `take` uses,
    `batch_length` stays a small fraction of the number of records consumed.
    """

    def __init__(self, max_bytes: int, is_lazy: bool = False) -> None:
        self.max_bytes = max_bytes
        self.batch_length = 1
        self._is_lazy = is_lazy
        self._consumed_count = self._unconsumed_count = 0
        self._max_records = MAX_BATCH_RECORDS
        self._batches_until_measurement = 0
        self._measured_records = self._measured_bytes = 0
        self._collector = BatchGarbageCollector()

    def iter_slices(self, batches: Iterable[RowBatch]) -> Iterator[RowBatch]:
        for batch in batches:
            start = 0
            while start < len(batch):
                if self.batch_length < _COLUMNAR_SLICE_MIN_RECORDS and batch.is_columnar:
                    batch = RowBatch(batch.values, batch.keys, batch.origin)
                # Exceed the batch length by up to 50% to avoid a very short final slice.
                stop = start + self.batch_length if len(batch) - start > self.batch_length * 3 // 2 else len(batch)
                self._unconsumed_count = 0
                yield batch.slice(start, stop)
                start = stop - self._unconsumed_count

    def push_back_records(self, record_count: int) -> None:
        """Mark the last `record_count` records of the current slice as unconsumed, so that they start the next one."""
        self._unconsumed_count = record_count

    def is_last_record_oversized(self, *columns: list[Any] | None) -> bool:
        """Return True if the last record in `columns` is far larger than `batch_length` assumes.

        The caller should then end the batch, so that it is measured.
        """
        record_bytes = sum(estimate_column_size(column[-1:]) for column in columns if column)
        if is_oversized := record_bytes * self.batch_length > _OVERSIZE_FACTOR * self.max_bytes:
            self._batches_until_measurement = 0
        return is_oversized

    def iter_batches(self, records: Iterable[Any]) -> Iterator[RowBatch]:
        iterator = iter(records)
        while values := list(islice(iterator, min(self.batch_length, SIZE_CHECK_INTERVAL))):
            while (
                len(values) % SIZE_CHECK_INTERVAL == 0
                and len(values) < self.batch_length
                and not self.is_last_record_oversized(values)
            ):
                buffered_count = len(values)
                values += islice(iterator, min(self.batch_length - buffered_count, SIZE_CHECK_INTERVAL))
                if len(values) == buffered_count:
                    break
            yield self._update_batch_length(len(values), RowBatch(values))

    def record_output(self, input_count: int, output: RowBatch) -> RowBatch:
        """Record that user code produced `output` from `input_count` records, collect garbage, and return `output`."""
        self._collector.collect_if_due(is_warming_up=self._consumed_count < _WARMUP_RECORDS)
        return self._update_batch_length(input_count, output)

    def _update_batch_length(self, input_count: int, output: RowBatch) -> RowBatch:
        self._consumed_count += input_count
        if output and (
            self._batches_until_measurement <= 0
            or self._consumed_count < _WARMUP_RECORDS
            or 1 < len(output) < _STABLE_BATCH_RECORDS
        ):
            # Large records may be rare, so the estimate includes earlier batches.
            self._measured_records += len(output)
            self._measured_bytes += output.estimate_size()
            record_bytes = max(output.estimate_size() / len(output), self._measured_bytes / self._measured_records)
            self._max_records = int(self.max_bytes / record_bytes)
            # Measure less often after a single huge record: measuring it is slow, and batches cannot get shorter.
            interval_multiplier = 1 + output.estimate_size() // self.max_bytes * (len(output) == 1)
            self._batches_until_measurement = _MEASUREMENT_INTERVAL * interval_multiplier
        self._batches_until_measurement -= 1
        growth_limit = self._consumed_count // 16 if self._is_lazy else self._consumed_count * 4
        self.batch_length = max(1, min(self._max_records, MAX_BATCH_RECORDS, growth_limit))
        return output
