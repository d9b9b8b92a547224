"""Hash aggregation of the values of each key: in a dict, or in columns while no Python call is needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mrflow.batch.columnar_batch import ColumnarBatch, to_columnar_batch
from mrflow.batch.primitive_columns import Column, NumberColumn
from mrflow.batch.row_batch import RowBatch
from mrflow.worker.operator import Operator
from mrflow.worker.rows.pair_validation import validate_keys
from mrflow.worker.rows.udf_fast_paths import KEEP_FIRST, find_vectorized_fold

Function = Callable[..., Any]
_MISSING = object()
DICT_ENTRY_BYTES = 100  # The worst-case size of one dict slot as the dict grows.


class FoldTable:
    """A table of one accumulator per key, in order of first occurrence.

    The first value of a key is passed to `create` or, if that is None, to `copy`.
    """

    def __init__(
        self, operator: Operator[Any], create: Function | None, merge: Function, copy: Function | None = None
    ) -> None:
        self._operator, self._create, self._merge = operator, create or copy, merge
        self._vectorized_fold = find_vectorized_fold(create, merge)
        self._entries: dict[Any, Any] = {}
        # Used only while `_entries` is empty: chunks of the input that are folded, followed by batches that are not.
        # Each chunk is folded separately, because a hash table of all keys would not fit in the CPU cache.
        self._folded_chunks: list[ColumnarBatch] = []
        self._pending_batches: list[ColumnarBatch] = []

    @property
    def is_vectorizable(self) -> bool:
        """Whether the fold has an exact numpy equivalent. If so, an accumulator is no larger than its inputs."""
        return self._vectorized_fold is not None

    def convert_batch(self, batch: RowBatch) -> RowBatch:
        """Return `batch` in the representation that this table folds fastest."""
        return to_columnar_batch(batch) if self._vectorized_fold and not self._entries else batch

    def add_batch(self, batch: RowBatch) -> None:
        if isinstance(batch, ColumnarBatch) and self._can_fold_as_columns(batch):
            self._pending_batches.append(batch)
        else:
            self._fall_back_to_dict()
            self._fold_entries(validate_keys(self._operator, batch))

    def to_rows(self) -> RowBatch:
        if self._pending_batches or len(self._folded_chunks) > 1:
            self._fold_pending_batches(include_folded=True)
        return self._folded_chunks[0] if self._folded_chunks else RowBatch.from_dict(self._entries)

    def measure_size(self) -> int:
        rows = self.to_rows()
        return rows.estimate_size() + DICT_ENTRY_BYTES * len(rows)

    def exceeds_size(self, max_bytes: int) -> bool:
        """Return `measure_size() > max_bytes`, merging the chunks only if their upper bound exceeds `max_bytes`."""
        if self._pending_batches:  # Floats must be rounded as in a single running sum.
            self._fold_pending_batches(include_folded=self._pending_batches[0].primitive_values.type_signature == "f")
        upper_bound = sum(chunk.estimate_max_size() + DICT_ENTRY_BYTES * len(chunk) for chunk in self._folded_chunks)
        return not (self._folded_chunks and upper_bound <= max_bytes) and self.measure_size() > max_bytes

    def _can_fold_as_columns(self, batch: ColumnarBatch) -> bool:
        fold = self._vectorized_fold
        if fold is None or self._entries or not batch.has_simple_keys:
            return False
        is_supported = fold.ufunc is KEEP_FIRST or batch.primitive_values.type_signature in fold.dtypes
        return (
            is_supported
            and batch.type_signature == (self._folded_chunks or self._pending_batches or [batch])[0].type_signature
        )

    def _fold_pending_batches(self, include_folded: bool) -> None:
        assert self._vectorized_fold
        batch = ColumnarBatch.concatenate(
            [*self._folded_chunks, *self._pending_batches] if include_folded else self._pending_batches
        )
        assert isinstance(batch, ColumnarBatch)
        if (folded := _fold_columns(batch, self._vectorized_fold.ufunc)) is None:
            self._fall_back_to_dict()
        else:
            self._folded_chunks = [folded] if include_folded else [*self._folded_chunks, folded]
            self._pending_batches = []

    def _fall_back_to_dict(self) -> None:
        if batches := [*self._folded_chunks, *self._pending_batches]:
            self._folded_chunks, self._pending_batches = [], []
            self._fold_entries(ColumnarBatch.concatenate(batches))

    def _fold_entries(self, batch: RowBatch) -> None:
        table, create, merge = self._entries, self._create, self._merge
        get_entry, missing, values = table.get, _MISSING, iter(batch.values)
        try:
            for key, value in zip(batch.get_keys(), values, strict=False):
                accumulator = get_entry(key, missing)
                if accumulator is not missing:
                    table[key] = merge(accumulator, value)
                else:
                    table[key] = value if create is None else create(value)
        except Exception as error:
            index = len(batch) - len(list(values)) - 1
            raise self._operator.wrap_error(error, batch, index)  # noqa: B904  `__cause__` is already set.


def _fold_columns(batch: ColumnarBatch, ufunc: Any) -> ColumnarBatch | None:
    """Fold `batch` by key with `ufunc`. Return None if a sum could overflow or the keys cannot be grouped as columns.

    `ufunc.at` applies the values sequentially, so floats are rounded exactly as in Python.
    """
    values: Column = batch.primitive_values
    if ufunc is np.add and _can_overflow(values):
        return None
    if (groups := batch.compute_grouping()) is None:
        return None
    assert batch.primitive_keys
    results = values.take(groups.first_indices)
    if ufunc is not KEEP_FIRST:
        assert isinstance(values, NumberColumn) and isinstance(results, NumberColumn)
        if ufunc is np.add:
            results.array[:] = -0.0  # The additive identity that also preserves the sign of a zero.
        with np.errstate(all="ignore"):
            ufunc.at(results.array, groups.group_ids, values.array)
    return ColumnarBatch(results, batch.primitive_keys.take(groups.first_indices))


def _can_overflow(values: Column) -> bool:
    return (
        isinstance(values, NumberColumn)
        and values.type_signature == "i"
        and np.abs(values.array, dtype=float).sum() >= 2.0**62
    )
