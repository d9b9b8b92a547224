"""Narrow operators, which need no shuffle. Each consumes and yields batches, so a chain of them is fused."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import chain, compress, islice
from numbers import Real
from operator import length_hint
from typing import Any

from mrflow.batch.columnar_batch import to_columnar_batch
from mrflow.batch.keys import canonicalize_keys
from mrflow.batch.row_batch import RowBatch
from mrflow.errors import UsageError
from mrflow.plan import physical as ops
from mrflow.worker.batch_sizer import SIZE_CHECK_INTERVAL
from mrflow.worker.failures import RecordError
from mrflow.worker.operator import Operator, implements
from mrflow.worker.rows.flat_map import copy_mutable_container
from mrflow.worker.rows.pair_validation import Batches, iter_pair_batches, iter_validated_pairs, validate_pair
from mrflow.worker.rows.udf_fast_paths import is_constant_pair_function


def _apply_function(
    operator: Operator[Any], batch: RowBatch, arguments: Iterable[Any], keys: list[Any] | None = None
) -> tuple[RowBatch, list[Any]]:
    """Call `operator.function` on each of `arguments`. Return `batch` without its skipped records, and the results.

    If `keys` is not None, each result is a pair, which is unpacked while it is in the CPU cache, and its key is
    appended to `keys`. `batch` must be the latest slice from the operator's `BatchSizer`. After an oversized result,
    the unprocessed records are pushed back to it.
    """
    function, remaining = operator.function, iter(arguments)
    results: list[Any] = []
    skipped_indices: set[int] = set()
    while (processed_count := len(results) + len(skipped_indices)) < len(batch):
        if processed_count and operator.batch_sizer.is_last_record_oversized(results, keys):
            operator.batch_sizer.push_back_records(len(batch) - processed_count)
            batch = batch.slice(0, processed_count)
            break
        try:
            # Explicit loops, because builtin `map` would treat a StopIteration from `function` as the end of the input.
            if keys is None:
                for argument in islice(remaining, SIZE_CHECK_INTERVAL):
                    results.append(function(argument))
                continue
            for argument in islice(remaining, SIZE_CHECK_INTERVAL):
                pair = function(argument)
                try:
                    key, value = pair if type(pair) is tuple else validate_pair(pair)
                except ValueError:  # This is cheaper than checking the length of every tuple.
                    key, value = validate_pair(pair)
                keys.append(key)
                results.append(value)
        except Exception as error:
            failed_index = len(results) + len(skipped_indices)
            operator.handle_record_error(batch, failed_index, error)
            skipped_indices.add(failed_index)
    if skipped_indices:
        batch = batch.take([index for index in range(len(batch)) if index not in skipped_indices])
    return batch, results


@implements(ops.Map)
def map_records(operator: Operator[ops.Map], batches: Batches) -> Iterator[RowBatch]:
    if is_constant_pair_function(operator.function):
        _, constant = operator.function(None)
        yield from _pair_with_constant(constant, batches)
        return
    for batch in operator.batch_sizer.iter_slices(batches):
        keys: list[Any] | None = [] if operator.pair_consumer else None
        processed, results = _apply_function(operator, batch, batch, keys)
        yield operator.batch_sizer.record_output(len(batch), RowBatch(results, keys, processed.origin))


@implements(ops.MapValues)
def map_values(operator: Operator[ops.MapValues], batches: Batches) -> Iterator[RowBatch]:
    for batch in operator.batch_sizer.iter_slices(iter_pair_batches(operator, batches)):
        processed, results = _apply_function(operator, batch, batch.values)
        yield operator.batch_sizer.record_output(len(batch), RowBatch(results, processed.keys, processed.origin))


@implements(ops.KeyBy)
def run_key_by(operator: Operator[ops.KeyBy], batches: Batches) -> Iterator[RowBatch]:
    for batch in operator.batch_sizer.iter_slices(batches):
        processed, keys = _apply_function(operator, batch, batch)
        yield operator.batch_sizer.record_output(len(batch), RowBatch(processed.to_records(), keys, processed.origin))


@implements(ops.Filter)
def filter_records(operator: Operator[ops.Filter], batches: Batches) -> Iterator[RowBatch]:
    for batch in operator.batch_sizer.iter_slices(batches):
        processed, mask = _apply_function(operator, batch, batch)
        with operator.wrap_user_errors():
            indices = list(compress(range(len(processed)), mask))
        yield operator.batch_sizer.record_output(len(batch), processed.take(indices))


class _InputCursor:
    """A cursor over the records of `batches` for user code to iterate. It tracks progress and any upstream error."""

    def __init__(self, batches: Batches) -> None:
        self.batches = iter(batches)
        self.current_batch: RowBatch | None = None
        self.upstream_error: Exception | None = None
        self._records: Iterator[Any] = iter(())

    def iter_record_iterators(self) -> Iterator[Iterator[Any]]:
        try:
            for batch in self.batches:
                self.current_batch, self._records = batch, iter(batch.to_records())
                yield self._records
        except Exception as error:
            self.upstream_error = error
            raise
        self.current_batch = None

    def get_current_index(self) -> int:
        return max(0, len(self.current_batch or ()) - length_hint(self._records) - 1)


@implements(ops.MapPartitions, ops.ForeachPartition)
def map_partitions(operator: Operator[ops.MapPartitions], batches: Batches) -> Iterator[RowBatch]:
    cursor = _InputCursor(batches)
    records = chain.from_iterable(cursor.iter_record_iterators())
    try:
        results = (
            operator.function(operator.input.index, records)
            if operator.operation.with_index
            else operator.function(records)
        )
        if results is None and not operator.operation.has_side_effects:
            raise UsageError(
                f"{operator.operation.call}: the function returned None, but must return or yield records. "
                "For side effects only, use foreach_partition."
            )
        if operator.operation.has_side_effects and not isinstance(results, Iterator):
            results = ()
        for batch in operator.batch_sizer.iter_batches(map(copy_mutable_container, results)):
            yield operator.batch_sizer.record_output(0, batch)
    except Exception as error:
        # `__cause__` is already set.
        raise cursor.upstream_error or operator.wrap_error(error, cursor.current_batch, cursor.get_current_index())  # noqa: B904
    if cursor.upstream_error:  # The user function suppressed it, so its input was truncated.
        raise cursor.upstream_error
    if operator.attempt.has_shuffle_input:  # The counter identity requires that every shuffled record is read.
        for _ in cursor.batches:
            pass


@implements(ops.Keys)
def select_keys(operator: Operator[ops.Keys], batches: Batches) -> Iterator[RowBatch]:
    return (RowBatch(batch.get_keys(), origin=batch.origin) for batch in iter_pair_batches(operator, batches))


@implements(ops.Values)
def select_values(operator: Operator[ops.Values], batches: Batches) -> Iterator[RowBatch]:
    return (batch.drop_keys() for batch in iter_pair_batches(operator, batches))


@implements(ops.PairWithConstant)
def convert_records_to_keys(operator: Operator[ops.PairWithConstant], batches: Batches) -> Iterator[RowBatch]:
    return _pair_with_constant(operator.operation.value, batches)


def _pair_with_constant(constant: object, batches: Batches) -> Iterator[RowBatch]:
    return (RowBatch.from_constant(constant, batch.to_records(), batch.origin) for batch in batches)


@implements(ops.DropValues)
def drop_values(operator: Operator[ops.DropValues], batches: Batches) -> Iterator[RowBatch]:
    return (RowBatch([None] * len(batch), batch.keys, batch.origin) for batch in iter_pair_batches(operator, batches))


@implements(ops.CountRecords)
def run_count(operator: Operator[ops.CountRecords], batches: Batches) -> Iterator[RowBatch]:
    yield RowBatch([sum(map(len, batches))])


@implements(ops.Lookup)
def look_up_key(operator: Operator[ops.Lookup], batches: Batches) -> Iterator[RowBatch]:
    (requested_key,) = canonicalize_keys([operator.function])
    for batch in iter_validated_pairs(operator, batches):
        if requested_key in batch.get_keys():
            yield RowBatch([value for key, value in batch if key is requested_key or key == requested_key])


@implements(ops.SummarizePartition)
def summarize_records(operator: Operator[ops.SummarizePartition], batches: Batches) -> Iterator[RowBatch]:
    summary = operator.function
    for batch in batches:
        try:
            summary.add(batch.to_records())
        except (TypeError, OverflowError) as error:
            index = next((index for index, record in enumerate(batch) if not isinstance(record, Real | Decimal)), 0)
            message = f"{operator.operation.call} cannot aggregate this record ({error}). Convert it, or filter it out."
            raise RecordError.from_batch(batch, index, message) from None
    yield RowBatch([summary])


@implements(ops.RoundRobinShuffle)
def prepare_round_robin_input(operator: Operator[ops.RoundRobinShuffle], batches: Batches) -> Batches:
    return map(to_columnar_batch, batches)


@implements(ops.PartitionBy)
def forward_batches(operator: Operator[Any], batches: Batches) -> Batches:
    return batches
