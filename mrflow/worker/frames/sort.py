"""Sort, limit and top-k operators on frames."""

from __future__ import annotations

from collections.abc import Iterator

import polars as pl

from mrflow.batch.base import concatenate_batches
from mrflow.batch.polars_batch import PolarsBatch, make_positional_keys
from mrflow.plan.physical import frames as tables
from mrflow.worker.frames.batching import Frames, attach_keys, coalesce_input, wrap_polars_errors
from mrflow.worker.operator import Operator, implements
from mrflow.worker.shuffle.external_partitioning import iter_key_ranges, iter_range_batches
from mrflow.worker.shuffle.range_bounds import choose_bounds, sample_evenly

_MAX_PARTITION_SAMPLE_KEYS = 2048
_MAX_TOTAL_SAMPLE_KEYS = 1 << 16
_STRIDE_COLUMN = "stride"


@implements(tables.Sort, tables.SortBuckets)
def sort_frames(operator: Operator[tables.Sort], batches: Frames) -> Iterator[PolarsBatch]:
    for (key_range,) in iter_key_ranges([attach_keys(batches, operator.operation.keys)], operator.memory_budget // 2):
        if isinstance(key_range, PolarsBatch):
            with wrap_polars_errors(operator):
                key_range = key_range.sort_by_key()
        yield from iter_range_batches(key_range)


@implements(tables.LocalLimit)
def limit_rows(operator: Operator[tables.LocalLimit], batches: Frames) -> Iterator[PolarsBatch]:
    limit, keys = operator.operation.count, operator.operation.keys
    if keys:
        yield from _select_top_k(operator, attach_keys(coalesce_input(operator, batches), keys), limit)
        return
    remaining = iter(batches)
    while limit > 0 and (batch := next(remaining, None)):
        yield batch.slice(0, limit)
        limit -= len(batch)
    if operator.attempt.has_shuffle_input:  # The counter identity requires that every shuffled row is read.
        for _ in remaining:
            pass


def _select_top_k(operator: Operator[tables.LocalLimit], batches: Frames, limit: int) -> list[PolarsBatch]:
    top_rows: list[PolarsBatch] = []
    for batch in batches:
        with wrap_polars_errors(operator):
            if top_rows and len(top_rows[0]) == limit > 0:  # Only rows that sort before the k-th row are candidates.
                last_row = top_rows[0].slice(limit - 1, limit)
                batch = PolarsBatch(batch.frame.filter(batch.searchsorted(last_row, inclusive=True) == 0), batch.keys)
            row_count = min(limit, len(batch) + sum(map(len, top_rows)))
            top_rows = [concatenate_batches([*top_rows, batch]).sort_by_key().take(range(row_count))]
    return top_rows


@implements(tables.SampleKeys, tables.ProbeKeys)
def sample_keys(operator: Operator[tables.SampleKeys], batches: Frames) -> Iterator[PolarsBatch]:
    """Yield a sample of the keys in `batches`, each with the number of input keys that it represents."""
    keys = (batch.select_keys() for batch in attach_keys(coalesce_input(operator, batches), operator.operation.keys))
    if sample := sample_evenly(keys, _MAX_PARTITION_SAMPLE_KEYS):
        yield PolarsBatch(sample.records.frame.with_columns(pl.lit(sample.stride, pl.Int64).alias(_STRIDE_COLUMN)))


@implements(tables.ComputeRangeBounds)
def compute_range_bounds(operator: Operator[tables.ComputeRangeBounds], batches: Frames) -> Iterator[PolarsBatch]:
    if sample := sample_evenly(
        attach_keys(batches, make_positional_keys(operator.operation.keys)), _MAX_TOTAL_SAMPLE_KEYS
    ):
        strides = sample.records.frame[_STRIDE_COLUMN].to_list()
        yield choose_bounds(sample.records, operator.operation.buckets - 1, strides).select_keys()
