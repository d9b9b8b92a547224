"""Assignment of buckets to reduce partitions. It depends only on the data, never on the cluster."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from mrflow.batch.base import get_even_span
from mrflow.formats.splits import choose_partition_count
from mrflow.plan.partitioner import Partitioner
from mrflow.storage.blocks import Extent
from mrflow.worker.partition_spec import HotSlice

_RECORD_COST_BYTES = 32  # Processing one record takes about as long as processing this many bytes.


class BucketAssignment(NamedTuple):
    buckets: range
    hot_slice: HotSlice | None = None


def compute_bucket_costs(extents: Iterable[Extent], bucket_count: int) -> list[int]:
    costs = np.zeros(bucket_count, np.int64)
    for extent in extents:
        sizes, record_counts = np.array([extent.index.sizes, extent.index.record_counts], np.int64)
        costs[extent.first_bucket : extent.stop_bucket] += sizes + _RECORD_COST_BYTES * record_counts
    return costs.tolist()


def assign_buckets(
    partitioner: Partitioner, input_costs: list[list[int]], sliceable_inputs: tuple[int, ...] = ()
) -> list[BucketAssignment]:
    """Return the buckets of each partition. `input_costs` has the cost of each bucket, for each input."""
    costs = list(map(sum, zip(*input_costs, strict=True)))
    requested_count, total_cost = partitioner.partition_count, max(1, sum(costs))
    if requested_count is not None and partitioner.scheme != "range":
        # The ranges are fixed, so that a key has the same partition index in every dataset with this partition count.
        return [
            BucketAssignment(range(*get_even_span(len(costs), index, requested_count)))
            for index in range(requested_count)
        ]
    partition_count = requested_count or choose_partition_count(total_cost, None)
    # A bucket is assigned to the partition that contains the midpoint of its cumulative cost range.
    partition_indices = [
        min(partition_count - 1, (2 * cumulative_cost - cost) * partition_count // (2 * total_cost))
        for cumulative_cost, cost in zip(accumulate(costs), costs, strict=True)
    ]
    if requested_count is not None:
        boundaries = [bisect_left(partition_indices, index) for index in range(requested_count + 1)]
        return [BucketAssignment(range(start, stop)) for start, stop in pairwise(boundaries)]
    # A bucket is hot if one of its sliceable inputs costs more than one partition's fraction of the total.
    max_input_costs = [
        max((input_costs[input_index][bucket] for input_index in sliceable_inputs), default=0)
        for bucket in range(len(costs))
    ]
    slice_counts = [round(cost * partition_count / total_cost) for cost in max_input_costs]
    hot_buckets = {bucket for bucket, slice_count in enumerate(slice_counts) if slice_count > 1}
    assignments = []
    for buckets in _iter_bucket_ranges(partition_indices, hot_buckets):
        first_bucket = buckets.start
        if (slice_count := slice_counts[first_bucket]) > 1:
            sliced_input = max(sliceable_inputs, key=lambda input_index: input_costs[input_index][first_bucket])
            assignments += [
                BucketAssignment(buckets, HotSlice(sliced_input, index, slice_count)) for index in range(slice_count)
            ]
        elif any(costs[bucket] for bucket in buckets) or len(buckets) == len(costs):
            assignments.append(BucketAssignment(buckets))
    return assignments


def _iter_bucket_ranges(partition_indices: list[int], hot_buckets: set[int]) -> Iterator[range]:
    """Yield the ranges of adjacent buckets with equal `partition_indices`. Each of `hot_buckets` is its own range."""
    start, bucket_count = 0, len(partition_indices)
    for stop in range(1, bucket_count + 1):
        if (
            stop == bucket_count
            or partition_indices[stop] != partition_indices[start]
            or start in hot_buckets
            or stop in hot_buckets
        ):
            yield range(start, stop)
            start = stop
