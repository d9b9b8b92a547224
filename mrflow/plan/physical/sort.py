"""The operations of a total sort."""

from __future__ import annotations

from typing import Any

from mrflow.plan.physical.base import Operation, node_dataclass


@node_dataclass
class SampleKeys(Operation):
    """A weighted sample of a partition's keys. Each weight is the number of keys that a sampled key represents."""

    fingerprint_token = "draw"


@node_dataclass
class ProbeKeys(SampleKeys):
    """A key sample from small ranges of the partition's files, which does not cause its input to be materialized."""

    fingerprint_token = "probe"


@node_dataclass
class ComputeRangeBounds(Operation):
    fingerprint_token = "bounds"

    buckets: int

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (self.buckets,)


@node_dataclass
class Sort(Operation):
    """A sort of each bucket of a `RangeShuffle`."""

    fingerprint_token = "sort"
    buffers_records = True
    is_per_bucket = True

    ascending: bool

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (self.ascending,)
