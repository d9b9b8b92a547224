"""Combiners for Python records: the `combiner` of a MapReduce job, and the map-side fold of `combine_by_key`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any

from mrflow.batch.base import iter_slices
from mrflow.batch.columnar_batch import to_columnar_batch
from mrflow.batch.keys import canonicalize_keys
from mrflow.batch.pickling import ATOMIC_TYPES, take_snapshot
from mrflow.batch.row_batch import MAX_BATCH_RECORDS, RowBatch
from mrflow.errors import get_definition_site, truncated_repr
from mrflow.plan import physical as ops
from mrflow.worker.failures import RecordError
from mrflow.worker.operator import Operator
from mrflow.worker.rows.flat_map import run_final_hook
from mrflow.worker.rows.group_by import GroupTable, iter_group_batches
from mrflow.worker.rows.hash_aggregate import DICT_ENTRY_BYTES, FoldTable
from mrflow.worker.rows.keyed import fold_key_ranges
from mrflow.worker.rows.pair_validation import Batches, is_pair, iter_validated_pairs, validate_keys
from mrflow.worker.shuffle.combiner import Combiner, register_combiner
from mrflow.worker.shuffle.external_partitioning import iter_key_ranges

_MEASURED_BYTES_PER_RECORD = 16  # Amortizes the cost of measuring a table over the records between measurements.
_TRIAL_RECORD_COUNT = 100_000
_MAX_DISTINCT_KEY_RATIO = 0.75


class GroupingCombiner(Combiner[RowBatch]):
    """A combiner that buffers the values of each key until a spill.

    Its size estimate assumes that every key is new. It measures the table when the estimate reaches the memory budget.
    """

    def __init__(self, operator: Operator[Any], phase: str) -> None:
        super().__init__(operator, phase)
        self._table = GroupTable()
        self._value_bytes = 0

    def add_batch(self, batch: RowBatch) -> Batches:
        self._update_counters(input_count=len(batch))
        batch = validate_keys(self.operator, to_columnar_batch(batch))
        self._table.add_batch(batch)
        self._value_bytes += batch.drop_keys().estimate_size()
        self.buffered_bytes += batch.estimate_size() + DICT_ENTRY_BYTES * len(batch)
        if self.buffered_bytes >= self.operator.memory_budget:
            remaining_bytes = _get_spill_threshold(self.operator.memory_budget) - self._value_bytes
            is_full = self._table.exceeds_key_size(remaining_bytes)
            self.buffered_bytes = _estimate_table_bytes(is_full, self.operator.memory_budget)
        return ()

    def _drain_groups(self, sort_keys: bool = False) -> Iterator[RowBatch]:
        table, self._table, self.buffered_bytes, self._value_bytes = self._table, GroupTable(), 0, 0
        return table.drain_batches(sort_keys)


def _get_spill_threshold(memory_bytes: int) -> int:
    """Return the size above which a table counts as full. Closer to `memory_bytes`, it would be measured too often."""
    return memory_bytes * 3 // 4


def _estimate_table_bytes(is_full: bool, memory_bytes: int) -> int:
    """Return the size to assume after a check. A columnar table can often determine `is_full` without an exact size."""
    return memory_bytes if is_full else memory_bytes // 3


@register_combiner(ops.HadoopCombinerSpec)
class HadoopCombiner(GroupingCombiner):
    """The `combiner` of a MapReduce job. It runs on every spill."""

    def drain_buffer(self) -> Iterator[RowBatch]:
        if self.buffered_bytes:
            self.start_merge()
            yield from self._count_output(map(to_columnar_batch, self._combine_groups(self._drain_groups())))
            yield from self.finish_merge()

    def start_merge(self) -> None:
        with self.operator.wrap_user_errors():
            self.operator.function[0]()

    def merge_bucket(self, batches: Batches) -> Iterator[RowBatch]:
        pairs = iter_validated_pairs(self.operator, self._count_input(batches))
        for (key_range,) in iter_key_ranges([pairs], self.operator.memory_budget // 2):
            yield from self._count_output(self._combine_groups(iter_group_batches(key_range)))

    def finish_merge(self) -> Batches:
        final_batches = run_final_hook(self.operator, self.operator.function[2])
        return self._count_output(iter_validated_pairs(self.operator, final_batches))

    def _combine_groups(self, groups: Batches) -> Iterator[RowBatch]:
        combiner, keys, values = self.operator.function[1], [], []
        for key, group in chain.from_iterable(groups):
            try:
                for pair in combiner(key, iter(group)):
                    if type(pair) is not tuple or len(pair) != 2 or pair[0] is not key:
                        self._validate_output(key, pair)
                    keys.append(key)
                    values.append(pair[1] if type(pair[1]) in ATOMIC_TYPES else take_snapshot(pair[1]))
                    if len(keys) == MAX_BATCH_RECORDS:
                        yield RowBatch(values, keys)
                        keys, values = [], []
            except Exception as error:
                raise self.operator.wrap_error(error, RowBatch([group], [key]))  # noqa: B904  `__cause__` is already set.
        if keys:
            yield RowBatch(values, keys)

    def _validate_output(self, key: Any, pair: Any) -> None:
        display_name = get_definition_site("The combiner", self.operator.function[1])
        if not is_pair(pair):
            raise RecordError(f"{display_name} must yield (key, value) pairs, but yielded {truncated_repr(pair)}.")
        if canonicalize_keys([pair[0]]) != [key]:
            raise RecordError(
                f"{display_name} got the key {truncated_repr(key)} and yielded {truncated_repr(pair[0])}. A combiner "
                "must preserve its "
                "key, because it may run any number of times. Change keys in the mapper or the reducer."
            )


@register_combiner(ops.FoldCombinerSpec)
class FoldCombiner(Combiner[RowBatch]):
    """The map side of `combine_by_key`. Records bypass the table while folding does not reduce their number."""

    def __init__(self, operator: Operator[Any], phase: str) -> None:
        super().__init__(operator, phase)
        self._create_combiner, self._merge_value, self._merge_combiners = operator.function
        self._remaining_bypass_count, self._next_bypass_count = 0, 8 * _TRIAL_RECORD_COUNT
        self._growth_bytes_per_record = 0.0  # The growth rate of the table at the last measurement.
        self._reset_table()

    def _reset_table(self) -> None:
        self._table = FoldTable(self.operator, self._create_combiner, self._merge_value, copy=take_snapshot)
        self.buffered_bytes = self._input_count = self._measured_bytes = self._measured_input_count = 0
        self._next_measurement_count = 0

    def add_batch(self, batch: RowBatch) -> Batches:
        if self._remaining_bypass_count > 0:
            self._remaining_bypass_count -= len(batch)
            return [to_columnar_batch(self._create_accumulators(batch))]
        self._update_counters(input_count=len(batch))
        self._table.add_batch(batch := self._table.convert_batch(batch))
        is_trial_end = self._input_count < _TRIAL_RECORD_COUNT <= self._input_count + len(batch)
        self._input_count += len(batch)
        if is_trial_end and len(self._table.to_rows()) > _MAX_DISTINCT_KEY_RATIO * self._input_count:
            self._remaining_bypass_count = self._next_bypass_count
            self._next_bypass_count *= 2
            self.operator.attempt.metadata.is_combiner_ineffective = True
            return self.drain_buffer()
        # Assume that every key is new, and that an accumulator retains every value merged into it.
        self.buffered_bytes += max(
            batch.estimate_size() + DICT_ENTRY_BYTES * len(batch), int(self._growth_bytes_per_record * len(batch))
        )
        is_measurement_due = not self._table.is_vectorizable and self._input_count >= self._next_measurement_count
        if self.buffered_bytes >= self.operator.memory_budget or is_measurement_due:
            self._measure_table()
        return ()

    def _measure_table(self) -> None:
        memory_bytes = self.operator.memory_budget
        if self._table.is_vectorizable:
            is_full = self._table.exceeds_size(_get_spill_threshold(memory_bytes))
            self.buffered_bytes = _estimate_table_bytes(is_full, memory_bytes)
            return
        # A user function can grow an accumulator by any amount, so its table is also measured periodically.
        table_bytes = self._table.measure_size()
        new_record_count = self._input_count - self._measured_input_count
        self._growth_bytes_per_record = (table_bytes - self._measured_bytes) / new_record_count
        self._measured_bytes, self._measured_input_count = table_bytes, self._input_count
        self._next_measurement_count = self._input_count + table_bytes // _MEASURED_BYTES_PER_RECORD
        self.buffered_bytes = memory_bytes if table_bytes > _get_spill_threshold(memory_bytes) else table_bytes

    def _create_accumulators(self, batch: RowBatch) -> RowBatch:
        if self._create_combiner is None:
            return batch
        with self.operator.wrap_user_errors():
            return RowBatch([self._create_combiner(value) for value in batch.values], batch.keys)

    def drain_buffer(self) -> Iterator[RowBatch]:
        rows = to_columnar_batch(self._table.to_rows())
        self._reset_table()
        return self._count_output(
            iter_slices(
                rows, self.operator.memory_budget // 16 if rows.is_columnar else self.operator.batch_sizer.max_bytes
            )
        )

    def merge_bucket(self, batches: Batches) -> Batches:
        return self._count_output(
            fold_key_ranges(self.operator, self._count_input(batches), None, self._merge_combiners)
        )
