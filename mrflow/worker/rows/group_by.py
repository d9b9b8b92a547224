"""Grouping of values by key, in memory or on disk."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, count, islice
from typing import Any

import numpy as np

from mrflow.batch.base import Indices
from mrflow.batch.columnar_batch import ColumnarBatch
from mrflow.batch.kernels import argsort_group_ids, compute_grouping
from mrflow.batch.primitive_columns import Column
from mrflow.batch.row_batch import RowBatch
from mrflow.batch.size_estimator import estimate_column_size
from mrflow.batch.spill import DiskGroup, SpilledBatches

# The records of one input in a key range: a batch in memory, a single key on disk, or None if there are none.
KeyRange = RowBatch | SpilledBatches[RowBatch] | None
# Grouped values are scattered in memory. A batch this small is built, consumed and freed within the CPU cache.
GROUPS_PER_BATCH = 512
_GROUP_ENTRY_BYTES = 188  # The worst-case size of one dict slot as the dict grows, plus a list.


def append_to_groups(groups: dict[Any, Any], batch: RowBatch) -> None:
    """Append each value in `batch` to the list of its key in `groups`, which is a `defaultdict(list)`."""
    # Both maps and the deque run in C, so there is no bytecode per record.
    deque(map(list.append, map(groups.__getitem__, batch.get_keys()), batch.values), maxlen=0)


def build_group_dict(key_range: KeyRange) -> dict[Any, Any]:
    """Return a dict from each key in `key_range` to its list of values, or from a spilled key to its `DiskGroup`."""
    if isinstance(key_range, SpilledBatches):
        return {batch.get_keys()[0]: DiskGroup(key_range) for batch in islice(key_range, 1)}
    if grouped := _group_columns(key_range):
        return dict(zip(grouped.keys.to_list(), grouped.iter_value_lists(), strict=True))
    groups: defaultdict[Any, list[Any]] = defaultdict(list)
    if key_range is not None:
        append_to_groups(groups, key_range)
    return groups


def iter_group_batches(key_range: KeyRange, sort_keys: bool = False) -> Iterator[RowBatch]:
    """Yield the (key, values) pairs of `key_range` in batches of `GROUPS_PER_BATCH`."""
    if grouped := _group_columns(key_range):
        return grouped.iter_batches(sort_keys)
    groups = RowBatch.from_dict(build_group_dict(key_range))
    return split_groups(groups.sort_by_key(descending=False) if sort_keys else groups)


def split_groups(groups: RowBatch) -> Iterator[RowBatch]:
    """Yield `groups` in batches of `GROUPS_PER_BATCH`, releasing each batch once it is consumed."""
    keys, value_lists = groups.get_keys()[::-1], groups.values[::-1]
    del groups
    while keys:
        yield RowBatch(value_lists[: -GROUPS_PER_BATCH - 1 : -1], keys[: -GROUPS_PER_BATCH - 1 : -1])
        del keys[-GROUPS_PER_BATCH:], value_lists[-GROUPS_PER_BATCH:]


@dataclass
class GroupedColumns:
    keys: Column  # One per group.
    group_sizes: Indices
    values: Column
    group_ids: Indices | None  # One per value. None if all values are equal, because their order is then irrelevant.

    @classmethod
    def from_chunks(cls, chunks: list[GroupedColumns]) -> GroupedColumns | None:
        keys = chunks[0].keys.concatenate([chunk.keys for chunk in chunks])
        if (groups := compute_grouping(keys)) is None:
            return None
        values = chunks[0].values.concatenate([chunk.values for chunk in chunks])
        sizes = np.bincount(groups.group_ids, np.concatenate([chunk.group_sizes for chunk in chunks])).astype(np.intp)
        starts = accumulate((chunk.keys.count for chunk in chunks), initial=0)
        group_ids = (
            chunk._remap_group_ids(groups.group_ids[start:]) for chunk, start in zip(chunks, starts, strict=False)
        )
        return cls(
            keys.take(groups.first_indices),
            sizes,
            values,
            None if values.is_constant() else np.concatenate([*group_ids]),
        )

    def _remap_group_ids(self, new_ids: Indices) -> Indices:
        """Return the new group ID of each value. `new_ids` is indexed by the current group ID."""
        if self.group_ids is None:
            return new_ids[: self.keys.count].repeat(self.group_sizes)
        return new_ids.take(self.group_ids)

    def iter_value_lists(self) -> Iterator[list[Any]]:
        return chain.from_iterable(self._iter_value_list_batches())

    def _iter_value_list_batches(self) -> Iterator[list[list[Any]]]:
        if self.group_ids is None:
            singleton = self.values.slice(0, 1).to_list()
            for first_id in range(0, len(self.group_sizes), GROUPS_PER_BATCH):
                yield [singleton * size for size in self.group_sizes[first_id : first_id + GROUPS_PER_BATCH].tolist()]
            return
        values, offset = self.values.take(argsort_group_ids(self.group_ids)), 0
        for first_id in range(0, len(self.group_sizes), GROUPS_PER_BATCH):
            stops = self.group_sizes[first_id : first_id + GROUPS_PER_BATCH].cumsum().tolist()
            batch_values, offset = values.slice(offset, offset + stops[-1]).to_list(), offset + stops[-1]
            yield [batch_values[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]

    def iter_batches(self, sort_keys: bool = False) -> Iterator[RowBatch]:
        grouped = self._sort_by_key() if sort_keys else self
        for first_id, value_lists in zip(count(0, GROUPS_PER_BATCH), grouped._iter_value_list_batches(), strict=False):
            yield RowBatch(value_lists, grouped.keys.slice(first_id, first_id + len(value_lists)).to_list())

    def _sort_by_key(self) -> GroupedColumns:
        order = np.asarray(ColumnarBatch(Column(self.keys.count), self.keys).get_sort_indices())
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        group_ids = None if self.group_ids is None else ranks.take(self.group_ids)
        return GroupedColumns(self.keys.take(order), self.group_sizes.take(order), self.values, group_ids)


def _group_columns(batch: KeyRange) -> GroupedColumns | None:
    if (
        not isinstance(batch, ColumnarBatch)
        or batch.primitive_keys is None
        or (groups := batch.compute_grouping()) is None
    ):
        return None
    keys, values = batch.primitive_keys.take(groups.first_indices), batch.primitive_values
    return GroupedColumns(
        keys, np.bincount(groups.group_ids), values, None if values.is_constant() else groups.group_ids
    )


class GroupTable:
    """A table of the values of each key across batches: columnar while they are primitive, and otherwise a dict."""

    def __init__(self) -> None:
        self._groups: dict[Any, list[Any]] = defaultdict(list)
        # Used only while `_groups` is empty: chunks of the input that are grouped, followed by batches that are not.
        # Each chunk is grouped separately, because a hash table of all keys would not fit in the CPU cache.
        self._grouped_chunks: list[GroupedColumns] = []
        self._pending_batches: list[ColumnarBatch] = []
        self._dtype: object = None

    def add_batch(self, batch: RowBatch) -> None:
        """Add the pairs in `batch`, whose keys must already be validated."""
        can_stay_columnar = batch.has_simple_keys and not self._groups
        if can_stay_columnar and isinstance(batch, ColumnarBatch) and self._dtype in (None, batch.type_signature):
            self._dtype = batch.type_signature
            self._pending_batches.append(batch)
        else:
            self._fall_back_to_dict()
            append_to_groups(self._groups, batch)

    def exceeds_key_size(self, max_bytes: int) -> bool:
        """Return True if the distinct keys exceed `max_bytes`, merging the chunks only if their upper bound does."""
        self._group_pending_batches()
        upper_bound = sum(
            chunk.keys.estimate_max_size() + _GROUP_ENTRY_BYTES * chunk.keys.count for chunk in self._grouped_chunks
        )
        if self._grouped_chunks and upper_bound <= max_bytes:
            return False
        if merged := self._merge_chunks():
            return merged.keys.estimate_size() + _GROUP_ENTRY_BYTES * merged.keys.count > max_bytes
        return estimate_column_size(list(self._groups)) + _GROUP_ENTRY_BYTES * len(self._groups) > max_bytes

    def drain_batches(self, sort_keys: bool = False) -> Iterator[RowBatch]:
        """Return batches of (key, list of values) pairs, and clear the table."""
        self._group_pending_batches()
        if merged := self._merge_chunks():
            self._grouped_chunks = []
            return merged.iter_batches(sort_keys)
        groups, self._groups = RowBatch.from_dict(self._groups), defaultdict(list)
        return split_groups(groups.sort_by_key(descending=False) if sort_keys else groups)

    def _group_pending_batches(self) -> None:
        if not self._pending_batches:
            return
        if grouped := _group_columns(ColumnarBatch.concatenate(self._pending_batches)):
            self._grouped_chunks, self._pending_batches = [*self._grouped_chunks, grouped], []
        else:
            self._fall_back_to_dict()

    def _merge_chunks(self) -> GroupedColumns | None:
        if len(self._grouped_chunks) > 1:
            if merged := GroupedColumns.from_chunks(self._grouped_chunks):
                self._grouped_chunks = [merged]
            else:
                self._fall_back_to_dict()
        return self._grouped_chunks[0] if self._grouped_chunks else None

    def _fall_back_to_dict(self) -> None:
        for chunk in self._grouped_chunks:
            for key, values in zip(chunk.keys.to_list(), chunk.iter_value_lists(), strict=True):
                self._groups[key] += values
        for batch in self._pending_batches:
            append_to_groups(self._groups, batch)
        self._grouped_chunks, self._pending_batches = [], []
