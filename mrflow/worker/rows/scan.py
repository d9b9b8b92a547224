"""Scan operators, which read the records of a partition from input files or from the driver."""

from __future__ import annotations

from collections.abc import Iterator

from mrflow.batch.row_batch import RowBatch
from mrflow.formats import create_reader
from mrflow.plan.physical import ReadFiles, ReadItems
from mrflow.worker.operator import Operator, implements
from mrflow.worker.partition_spec import ItemsInput, SplitsInput
from mrflow.worker.rows.range_bounds import select_probe_splits


@implements(ReadFiles)
def read_files(operator: Operator[ReadFiles]) -> Iterator[RowBatch]:
    attempt, partition_input = operator.attempt, operator.input
    assert isinstance(partition_input, SplitsInput)
    reader = create_reader(operator.operation.format, operator.function)
    for split in select_probe_splits(partition_input.splits) if attempt.is_probing else partition_input.splits:
        attempt.files_read.append(split.file)
        path = split.file.location.url
        for batch in operator.count_records("MAP_INPUT_RECORDS", reader.read_records(split, attempt.read_options)):
            yield (
                RowBatch(batch.to_records(), [path] * len(batch), batch.origin)
                if operator.operation.include_path
                else batch
            )


@implements(ReadItems)
def read_items(operator: Operator[ReadItems]) -> Iterator[RowBatch]:
    assert isinstance(operator.input, ItemsInput)
    items = operator.attempt.load_items(operator.input.items)
    return operator.count_records("MAP_INPUT_RECORDS", operator.batch_sizer.iter_batches(items))
