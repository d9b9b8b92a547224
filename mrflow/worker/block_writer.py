"""Writing of a stage's output as one block."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from mrflow.batch.base import Batch, iter_slices
from mrflow.plan.physical import Materialize
from mrflow.storage.artifacts import Artifact
from mrflow.storage.blocks import encode_segment, write_block
from mrflow.worker.operator import Operator

BucketedBatches = Iterable[tuple[int, Batch]]  # Pairs of (bucket, batch).


def write_materialized_block(operator: Operator[Materialize], batches: BucketedBatches) -> list[Artifact]:
    if operator.operation.limit is not None:
        batches = _limit_records(batches, operator.operation.limit)
    return [write_as_block(operator, batches, "stored", ".data")]


def _limit_records(batches: BucketedBatches, limit: int) -> Iterator[tuple[int, Batch]]:
    for bucket, batch in batches:
        yield bucket, batch.slice(0, limit)
        limit -= len(batch)
        if limit <= 0:
            return


def write_as_block(
    operator: Operator[Any], batches: BucketedBatches, name: str, suffix: str, header: bytes = b""
) -> Artifact:
    partitioner, max_bytes = operator.operation.partitioner, operator.batch_sizer.max_bytes
    with operator.attempt.create_file(name, suffix) as file:
        file.write(header)
        segments = (
            (bucket, encode_segment(batch_slice))
            for bucket, batch in batches
            for batch_slice in iter_slices(batch, max_bytes)
        )
        write_block(file, partitioner.bucket_count if partitioner else 1, segments)
    return file.artifact
