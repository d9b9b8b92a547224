"""Operators on all values of a key. Each processes a bucket in the memory-bounded ranges of `iter_key_ranges`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

from mrflow.batch.base import iter_slices
from mrflow.batch.groups import Group
from mrflow.batch.keys import make_sort_keys
from mrflow.batch.pickling import take_snapshot
from mrflow.batch.row_batch import RowBatch
from mrflow.batch.spill import DiskGroup, SpilledBatches, SpillFile
from mrflow.errors import BadKeyError
from mrflow.plan import physical as ops
from mrflow.worker.operator import Operator, implements
from mrflow.worker.rows.flat_map import run_with_hooks
from mrflow.worker.rows.group_by import GROUPS_PER_BATCH, KeyRange, build_group_dict, iter_group_batches, split_groups
from mrflow.worker.rows.hash_aggregate import FoldTable
from mrflow.worker.rows.pair_validation import Batches, iter_validated_pairs, make_unsortable_key_error
from mrflow.worker.shuffle.external_partitioning import iter_key_ranges, iter_range_batches

_EMPTY_GROUP = Group()
_GROUP_COUNTER = "REDUCE_INPUT_GROUPS"
Function = Callable[..., Any]


def fold_key_ranges(
    operator: Operator[Any], batches: Batches, create: Function | None, merge: Function, copy: Function | None = None
) -> Iterator[RowBatch]:
    for (key_range,) in iter_key_ranges([iter_validated_pairs(operator, batches)], operator.memory_budget // 2):
        table = FoldTable(operator, create, merge, copy)
        for batch in iter_range_batches(key_range):
            table.add_batch(table.convert_batch(batch))
            if isinstance(key_range, SpilledBatches):
                table.to_rows()  # Fold the pending batch now, because the complete range does not fit in memory.
        yield table.to_rows()


@implements(ops.Fold)
def fold_by_key(operator: Operator[ops.Fold], batches: Batches) -> Iterator[RowBatch]:
    """Run the final phase of `combine_by_key`, on map-side accumulators or on values that needed no shuffle."""
    create, merge_value, merge_combiners = operator.function
    # Unshuffled values can alias one object, which the user function is allowed to mutate.
    functions = (None, merge_combiners) if operator.operation.is_combined else (create, merge_value, take_snapshot)
    return operator.count_records(_GROUP_COUNTER, fold_key_ranges(operator, batches, *functions))


def _pop_groups(keys: list[Any], table: dict[Any, Any], key_range: KeyRange) -> list[Any]:
    groups = map(table.pop, keys, repeat(_EMPTY_GROUP))
    return list(groups if isinstance(key_range, SpilledBatches) else map(Group, groups))


@implements(ops.GroupByKey)
def group_by_key(operator: Operator[ops.GroupByKey], batches: Batches) -> Iterator[RowBatch]:
    for (key_range,) in iter_key_ranges([iter_validated_pairs(operator, batches)], operator.memory_budget // 2):
        if operator.operation.sorts_values:
            group_batches: Batches = split_groups(RowBatch.from_dict(_build_sorted_groups(operator, key_range)))
        else:
            group_batches = iter_group_batches(key_range)
        for groups in operator.count_records(_GROUP_COUNTER, group_batches):
            yield (
                groups
                if isinstance(key_range, SpilledBatches)
                else RowBatch(list(map(Group, groups.values)), groups.keys)
            )


@implements(ops.Cogroup)
def cogroup_inputs(operator: Operator[ops.Cogroup], *inputs: Batches) -> Iterator[RowBatch]:
    pair_inputs = [iter_validated_pairs(operator, batches) for batches in inputs]
    for input_ranges in iter_key_ranges(pair_inputs, operator.memory_budget // 2):
        tables = list(map(build_group_dict, input_ranges))
        all_keys = list(dict.fromkeys(chain.from_iterable(tables)))
        for start in range(0, len(all_keys), GROUPS_PER_BATCH):
            keys = all_keys[start : start + GROUPS_PER_BATCH]
            columns = map(_pop_groups, repeat(keys), tables, input_ranges)
            yield from operator.count_records(_GROUP_COUNTER, [RowBatch(list(zip(*columns, strict=True)), keys)])


def _build_sorted_groups(operator: Operator[Any], key_range: KeyRange) -> dict[Any, Any]:
    """Return `build_group_dict(key_range)` with each group sorted, by `operator.function` if there is one."""

    def attach_sort_keys(batch: RowBatch) -> RowBatch:
        with operator.wrap_user_errors():
            return RowBatch(
                batch.values,
                [operator.function(value) for value in batch.values] if operator.function else batch.values,
            )

    if isinstance(key_range, SpilledBatches):
        sorted_values = SpilledBatches[RowBatch](SpillFile())
        for batch in sort_pairs(operator, map(attach_sort_keys, key_range), descending=False):
            for values in iter_slices(RowBatch(batch.values), operator.batch_sizer.max_bytes):
                sorted_values.append(values)
        return dict.fromkeys(build_group_dict(key_range), DiskGroup(sorted_values))
    assert key_range
    sort_keys = _normalize_sort_keys(operator, attach_sort_keys(key_range).get_keys())
    if sort_keys is key_range.values:
        groups = build_group_dict(key_range)
        for values in groups.values():
            values.sort()
        return groups
    groups = build_group_dict(RowBatch(list(zip(sort_keys, key_range.values, strict=True)), key_range.keys))
    get_first = itemgetter(0)
    return {key: [value for _, value in sorted(pairs, key=get_first)] for key, pairs in groups.items()}


def _normalize_sort_keys(operator: Operator[Any], keys: list[Any]) -> list[Any]:
    try:
        return make_sort_keys(keys)
    except BadKeyError as error:
        raise make_unsortable_key_error(operator, error) from None


def _sort_batch(operator: Operator[Any], batch: RowBatch, descending: bool) -> RowBatch:
    try:
        return batch.sort_by_key(descending)
    except BadKeyError as error:
        raise make_unsortable_key_error(operator, error) from None


def sort_pairs(operator: Operator[Any], batches: Batches, descending: bool) -> Iterator[RowBatch]:
    """Sort the pairs in `batches` by key. The sort is stable, and spills if they exceed the memory budget."""
    for (key_range,) in iter_key_ranges([batches], operator.memory_budget // 2, descending):
        if isinstance(key_range, RowBatch):
            yield _sort_batch(operator, key_range, descending)
        else:
            yield from iter_range_batches(key_range)


@implements(ops.Sort)
def sort_by_key(operator: Operator[ops.Sort], batches: Batches) -> Iterator[RowBatch]:
    return sort_pairs(operator, batches, descending=not operator.operation.ascending)


@implements(ops.Reducer)
def run_reducer(operator: Operator[ops.Reducer], batches: Batches) -> Iterator[RowBatch]:
    """Run a MapReduce reducer on an entire partition, in ascending key order."""

    def iter_sorted_groups() -> Iterator[RowBatch]:
        for (key_range,) in iter_key_ranges([iter_validated_pairs(operator, batches)], operator.memory_budget):
            yield from iter_group_batches(key_range, sort_keys=True)

    _, function, _ = operator.function
    return run_with_hooks(
        operator,
        operator.count_records(_GROUP_COUNTER, iter_sorted_groups()),
        lambda pair: function(pair[0], iter(pair[1])),
        can_skip_records=False,
    )
