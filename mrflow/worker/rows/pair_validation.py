"""Validation that records are (key, value) pairs with supported key types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from mrflow.batch.columnar_batch import ColumnarBatch, to_columnar_batch
from mrflow.batch.primitive_columns import TupleColumn
from mrflow.batch.row_batch import RowBatch
from mrflow.errors import BadKeyError, UsageError
from mrflow.plan import physical as ops
from mrflow.worker.failures import NotAPairError, make_key_error, make_pair_error
from mrflow.worker.operator import Operator, implements

Batches = Iterable[RowBatch]


def is_pair(record: object) -> bool:
    return isinstance(record, tuple | list) and len(record) == 2


def validate_pair(record: Any) -> Any:
    if not is_pair(record):
        raise NotAPairError(record)
    return record


def convert_to_pairs(operator: Operator[Any], batch: RowBatch) -> RowBatch:
    """Return `batch` as key and value columns. Raise `RecordError` for the first record that is not a pair."""
    if batch.has_keys:
        return batch
    if (
        isinstance(batch, ColumnarBatch)
        and isinstance(pairs := batch.primitive_values, TupleColumn)
        and len(pairs.fields) == 2
    ):
        return ColumnarBatch(pairs.fields[1], pairs.fields[0])
    records = batch.values
    with suppress(ValueError):  # A record has a length other than 2.
        if all(issubclass(cls, tuple | list) for cls in set(map(type, records))):
            return RowBatch([value for _, value in records], [key for key, _ in records], batch.origin)
    index = next(index for index, record in enumerate(records) if not is_pair(record))
    raise make_pair_error(operator.operation, batch.get_source_location(index), records[index])


@implements(ops.KeyShuffle, ops.RangeShuffle)
def prepare_shuffle_input(operator: Operator[ops.Shuffle], batches: Batches) -> Iterator[RowBatch]:
    """Return `batches` as columnar pairs. If the shuffle has a combiner, leave the conversion to columns to it."""
    pairs = iter_pair_batches(operator, batches)
    return pairs if operator.operation.combiner_spec else map(to_columnar_batch, pairs)


def iter_pair_batches(operator: Operator[Any], batches: Batches) -> Iterator[RowBatch]:
    return (convert_to_pairs(operator, batch) for batch in batches)


def validate_keys(operator: Operator[Any], batch: RowBatch) -> RowBatch:
    """Return `batch` as pairs with keys normalized for use in a dict. Raise `RecordError` for an unsupported key."""
    batch = convert_to_pairs(operator, batch)
    try:
        if batch.has_simple_keys or (keys := batch.get_python_keys()) is batch.keys:
            return batch
        return RowBatch(batch.values, keys, batch.origin)
    except BadKeyError:
        raise make_key_error(operator.operation, batch) from None


@implements(ops.ValidatePairs)
def iter_validated_pairs(operator: Operator[Any], batches: Batches) -> Iterator[RowBatch]:
    return (validate_keys(operator, batch) for batch in batches)


def make_unsortable_key_error(operator: Operator[Any], error: BadKeyError) -> UsageError:
    return UsageError(
        f"{operator.operation.call} cannot sort by a key of type {error.key_type.__name__}. Sort by one of its fields."
    )
