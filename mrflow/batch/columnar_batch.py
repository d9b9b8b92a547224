"""A batch of primitive records stored as columns, which are converted to Python objects lazily."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mrflow.batch import kernels
from mrflow.batch.base import Indices, argsort_partition_ids
from mrflow.batch.kernels import Grouping
from mrflow.batch.primitive_columns import Column, TypeSignature
from mrflow.batch.row_batch import MIN_COLUMNAR_RECORDS, RowBatch, decode_columns, encode_columns


class ColumnarBatch(RowBatch):
    """A `RowBatch` backed by primitive columns. Every method returns the same results as in `RowBatch`."""

    is_columnar = True

    def __init__(self, value_column: Column, key_column: Column | None) -> None:
        self.primitive_values, self.primitive_keys, self.origin = value_column, key_column, None
        self._size = None

    @cached_property
    def values(self) -> list[Any]:  # type: ignore[override]
        return self.primitive_values.to_list()

    @cached_property
    def keys(self) -> list[Any] | None:  # type: ignore[override]
        return self.primitive_keys.to_list() if self.primitive_keys else None

    @property
    def has_keys(self) -> bool:
        return self.primitive_keys is not None

    @property
    def type_signature(self) -> tuple[TypeSignature, TypeSignature | None]:
        return self.primitive_values.type_signature, self.primitive_keys.type_signature if self.primitive_keys else None

    def __len__(self) -> int:
        return self.primitive_values.count

    def _compute_size(self) -> int:
        return self.primitive_values.estimate_size() + (
            self.primitive_keys.estimate_size() if self.primitive_keys else 0
        )

    def estimate_max_size(self) -> int:
        return self.primitive_values.estimate_max_size() + (
            self.primitive_keys.estimate_max_size() if self.primitive_keys else 0
        )

    def drop_origin(self) -> ColumnarBatch:
        return self

    def drop_keys(self) -> RowBatch:
        return ColumnarBatch(self.primitive_values, None)

    def slice(self, start: int, stop: int) -> ColumnarBatch:
        stop = min(stop, len(self))
        if start == 0 and stop == len(self):
            return self
        return ColumnarBatch(
            self.primitive_values.slice(start, stop), self.primitive_keys and self.primitive_keys.slice(start, stop)
        )

    def take(self, indices: Sequence[int] | Indices) -> RowBatch:
        if not len(indices) or not self.should_use_kernels():
            return super().take(indices)
        index_array = np.asarray(indices)
        return ColumnarBatch(
            self.primitive_values.take(index_array), self.primitive_keys and self.primitive_keys.take(index_array)
        )

    def partition_by(self, partition_ids: Indices) -> Iterator[tuple[int, RowBatch]]:
        order, spans = argsort_partition_ids(partition_ids)
        if not self.should_use_kernels():
            return super().partition_by(partition_ids)
        sorted_batch = self if order is None else self.take(order)
        return ((partition_id, sorted_batch.slice(start, stop)) for partition_id, start, stop in spans)

    @classmethod
    def concatenate(cls, batches: Sequence[RowBatch]) -> RowBatch:
        columnar_batches = [batch for batch in map(to_columnar_batch, batches) if isinstance(batch, ColumnarBatch)]
        if len(columnar_batches) < len(batches) or len({batch.type_signature for batch in columnar_batches}) > 1:
            return RowBatch.concatenate(batches)
        first_batch = columnar_batches[0]
        values = first_batch.primitive_values.concatenate([batch.primitive_values for batch in columnar_batches])
        return cls(
            values,
            first_batch.primitive_keys
            and first_batch.primitive_keys.concatenate([batch.primitive_keys for batch in columnar_batches]),
        )

    def encode(self) -> bytes:
        return (
            encode_columns(self.primitive_values, self.primitive_keys)
            if len(self) >= MIN_COLUMNAR_RECORDS
            else super().encode()
        )

    @classmethod
    def decode(cls, payload: bytes | memoryview) -> RowBatch:
        return cls(*decode_columns(payload))

    @cached_property
    def has_simple_keys(self) -> bool:
        """Whether the keys can be used in a dict and by the kernels without canonicalization."""
        return self.primitive_keys is not None and kernels.is_bitwise_comparable(self.primitive_keys)

    def _get_kernel_keys(self) -> Column | None:
        return self.primitive_keys if self.has_simple_keys and len(self) >= kernels.MIN_KERNEL_RECORDS else None

    def compute_grouping(self) -> Grouping | None:
        keys = self._get_kernel_keys()
        return kernels.compute_grouping(keys) if keys and self.should_use_kernels() else None

    def should_use_kernels(self) -> bool:
        return kernels.should_use_kernels(self.primitive_values, self.primitive_keys)


def to_columnar_batch(batch: RowBatch) -> RowBatch:
    """Return `batch` as a `ColumnarBatch` if its records are primitive, and unchanged otherwise."""
    if isinstance(batch, ColumnarBatch) or not batch:
        return batch
    columns = batch.to_primitive_columns()
    return ColumnarBatch(*columns) if columns else batch
