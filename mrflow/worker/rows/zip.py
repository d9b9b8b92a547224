"""Zip and Cartesian operators: they pair records with indices or with the records of another dataset, without keys."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice, product
from typing import Any

from mrflow.batch.pickling import are_immutable, take_snapshot
from mrflow.batch.row_batch import RowBatch
from mrflow.plan import physical as ops
from mrflow.storage.blocks import read_block
from mrflow.worker.operator import Operator, implements
from mrflow.worker.rows.pair_validation import Batches
from mrflow.worker.shuffle.external_partitioning import BufferedInput, buffer_batches


@implements(ops.ZipWithIndex)
def zip_with_index(operator: Operator[ops.ZipWithIndex], batches: Batches) -> Iterator[RowBatch]:
    offset = operator.input.record_offset
    for batch in batches:
        yield RowBatch(list(range(offset, offset + len(batch))), batch.to_records(), batch.origin)
        offset += len(batch)


@implements(ops.ZipWithUniqueId)
def zip_with_unique_id(operator: Operator[ops.ZipWithUniqueId], batches: Batches) -> Iterator[RowBatch]:
    start, step = operator.input.index, operator.input.partition_count
    for batch in batches:
        yield RowBatch(list(range(start, start + len(batch) * step, step)), batch.to_records(), batch.origin)
        start += len(batch) * step


@implements(ops.Zip)
def zip_records(operator: Operator[ops.Zip], batches: Batches) -> Iterator[RowBatch]:
    right_records = chain.from_iterable(_read_right_input(operator, operator.input.record_offset))
    for batch in operator.batch_sizer.iter_slices(batches):
        yield operator.batch_sizer.record_output(
            len(batch), RowBatch(list(islice(right_records, len(batch))), batch.to_records(), batch.origin)
        )


def _read_right_input(operator: Operator[ops.Zip], offset: int) -> Iterator[list[Any]]:
    """Yield lists of the records of the other dataset, skipping the first `offset` records."""
    assert isinstance(operator.operation.broadcast_input, ops.Leaf)
    for block in operator.attempt.partition.spec.broadcast_blocks[operator.operation.broadcast_input.input_index]:
        if offset >= block.record_count:
            offset -= block.record_count
            continue
        for batch in read_block(operator.attempt.work_directory, block):
            yield batch.to_records()[offset:]
            offset = max(0, offset - len(batch))


@implements(ops.Cartesian)
def run_cartesian(operator: Operator[ops.Cartesian], batches: Batches) -> Iterator[RowBatch]:
    """Yield the product of `batches` and the broadcast input, which is reread for each batch if it exceeds memory."""
    buffered = buffer_batches(operator.read_broadcast_input(), operator.memory_budget // 2)
    cached_batches = [buffered.batch] if isinstance(buffered, BufferedInput) else None
    del buffered
    for batch in batches:
        for right_batch in filter(None, operator.read_broadcast_input() if cached_batches is None else cached_batches):
            left_records, right_records = batch.to_records(), right_batch.to_records()
            pairs = product(left_records, right_records)
            is_shareable = are_immutable(left_records) and are_immutable(right_records)
            yield from operator.batch_sizer.iter_batches(pairs if is_shareable else map(take_snapshot, pairs))
