"""Join output flags, and the skew join that divides a hot bucket among several partitions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from mrflow.batch.base import Batch
from mrflow.plan.physical import JoinType, Leaf
from mrflow.worker.block_reader import BucketReader
from mrflow.worker.operator import Operator
from mrflow.worker.partition_spec import BucketsInput


@dataclass(frozen=True)
class JoinOutputFlags:
    """The categories of rows that a join emits."""

    matched: bool = False
    left_unmatched: bool = False
    right_unmatched: bool = False
    omit_right_values: bool = False  # Left records are emitted unchanged.


JOIN_OUTPUT_FLAGS: dict[JoinType, JoinOutputFlags] = {
    "inner": JoinOutputFlags(matched=True),
    "left": JoinOutputFlags(matched=True, left_unmatched=True),
    "right": JoinOutputFlags(matched=True, right_unmatched=True),
    "full": JoinOutputFlags(matched=True, left_unmatched=True, right_unmatched=True),
    "semi": JoinOutputFlags(matched=True, omit_right_values=True),
    "anti": JoinOutputFlags(left_unmatched=True, omit_right_values=True),
}


def join_hot_slice(operator: Operator[Any], reader: BucketReader, input: BucketsInput, bucket: int) -> Iterator[Batch]:
    """Join one slice of the skewed join input with the other join input's entire `bucket`.

    A single slice cannot determine that a record of the other input is unmatched, so the first slice also scans the
    entire bucket for unmatched records.
    """
    assert input.hot_slice
    hot_slice, flags = input.hot_slice, JOIN_OUTPUT_FLAGS[operator.operation.how]
    is_first_slice = hot_slice.slice_index == 0
    left: Leaf
    right: Leaf
    left, right = operator.operation.inputs
    if hot_slice.input_index == 0:
        join_inputs = (
            reader.read(left, input, bucket, hot_slice),
            reader.read(right, input, bucket, update_counters=is_first_slice),
        )
        slice_flags, bucket_flags = (
            replace(flags, right_unmatched=False),
            JoinOutputFlags(right_unmatched=flags.right_unmatched),
        )
    else:
        join_inputs = (
            reader.read(left, input, bucket, update_counters=is_first_slice),
            reader.read(right, input, bucket, hot_slice),
        )
        slice_flags, bucket_flags = (
            replace(flags, left_unmatched=False),
            JoinOutputFlags(left_unmatched=flags.left_unmatched),
        )
    yield from operator.run(*join_inputs, output_flags=slice_flags)
    if is_first_slice and bucket_flags != JoinOutputFlags():
        join_inputs = (
            reader.read(left, input, bucket, update_counters=False),
            reader.read(right, input, bucket, update_counters=False),
        )
        yield from operator.run(*join_inputs, output_flags=bucket_flags)
