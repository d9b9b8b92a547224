"""A batch of Python objects."""

from __future__ import annotations

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mrflow.batch import kernels, pickling
from mrflow.batch.base import Indices, SourceLocation, argsort_partition_ids
from mrflow.batch.keys import canonicalize_keys, compute_stable_hashes, make_sort_keys
from mrflow.batch.primitive_columns import (
    Column,
    decode_column,
    may_be_primitive,
    try_build_column,
    try_build_constant_column,
)
from mrflow.batch.size_estimator import estimate_column_size
from mrflow.errors import BadKeyError

MAX_BATCH_RECORDS = 4096
MIN_COLUMNAR_RECORDS = 32  # Below this count, pickling is faster than columnar encoding.
# Measuring many small objects takes longer than unpickling them. They are this many times the size of their pickle.
_MIN_SAMPLED_EXPANSION = 6
_MIN_SAMPLED_RECORDS, _SAMPLE_STRIDE = 512, 17
COLUMNAR_MAGIC = b"plain"
_COLUMNAR_HEADER = struct.Struct("<5sQ?")  # Magic bytes, record count, and whether the records have keys.
SourceLocator = Callable[[int], SourceLocation]


class RowBatch:
    """A list of records, or of key-value pairs stored as parallel lists `keys` and `values`.

    `origin`, if not None, maps a record's index to its `SourceLocation`. The lists are never mutated, so batches can
    share them.
    """

    is_columnar = False
    has_constant_value = False  # Whether every item of `values` is known to be the same object.
    pickled_bytes = 0  # The size of the pickles that its records were loaded from, or 0 if that is unknown.

    def __init__(self, values: list[Any], keys: list[Any] | None = None, origin: SourceLocator | None = None) -> None:
        self.values = values
        self.keys = keys
        self.origin = origin
        self._size: int | None = None

    @classmethod
    def from_dict(cls, mapping: dict[Any, Any]) -> RowBatch:
        return cls(list(mapping.values()), list(mapping))

    @classmethod
    def from_constant(cls, value: Any, keys: list[Any], origin: SourceLocator | None) -> RowBatch:
        batch = cls([value] * len(keys), keys, origin)
        batch.has_constant_value = True
        return batch

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values) if self.keys is None else zip(self.keys, self.values, strict=True)

    def to_records(self) -> list[Any]:
        return self.values if self.keys is None else list(self)

    def get_record(self, index: int) -> Any:
        return self.values[index] if self.keys is None else (self.keys[index], self.values[index])

    def get_keys(self) -> list[Any]:
        assert self.keys is not None
        return self.keys

    def get_source_location(self, index: int) -> SourceLocation | None:
        return self.origin(index) if self.origin else None

    def remap_origin(self, to_parent_index: Callable[[int], int]) -> SourceLocator | None:
        """Return the `origin` for a batch whose record i derives from record `to_parent_index(i)` of this batch."""
        origin = self.origin
        return origin and (lambda index: origin(to_parent_index(index)))

    def drop_origin(self) -> RowBatch:
        return RowBatch(self.values, self.keys)

    def estimate_size(self) -> int:
        if self._size is None:
            self._size = self._compute_size()
        return self._size

    def _compute_size(self) -> int:
        return self._extrapolate_size() or estimate_column_size(self.values) + estimate_column_size(self.keys or [])

    def _extrapolate_size(self) -> int:
        """Return the size according to a sample, or 0 unless `pickled_bytes` shows that it is representative."""
        if not self.pickled_bytes or len(self) < _MIN_SAMPLED_RECORDS:
            return 0
        sample = RowBatch(self.values[::_SAMPLE_STRIDE], self.keys and self.keys[::_SAMPLE_STRIDE])
        sample_bytes = len(pickling.dumps((sample.values, sample.keys)))
        is_representative = self.pickled_bytes <= 1.2 * sample_bytes * len(self) / len(sample)
        has_small_objects = sample.estimate_size() >= _MIN_SAMPLED_EXPANSION * sample_bytes
        return (
            sample.estimate_size() * self.pickled_bytes // sample_bytes
            if is_representative and has_small_objects
            else 0
        )

    @property
    def has_keys(self) -> bool:
        return self.keys is not None

    @property
    def has_simple_keys(self) -> bool:
        """Whether the keys are known, without inspecting them, to be of supported types and in canonical form."""
        return False

    def drop_keys(self) -> RowBatch:
        return RowBatch(self.values, origin=self.origin)

    def slice(self, start: int, stop: int) -> RowBatch:
        if start == 0 and stop >= len(self):
            return self
        keys = None if self.keys is None else self.keys[start:stop]
        return RowBatch(self.values[start:stop], keys, self.remap_origin(start.__add__))

    def take(self, indices: Sequence[int] | Indices) -> RowBatch:
        indices = indices.tolist() if isinstance(indices, np.ndarray) else indices
        values, keys = self.values, self.keys
        return RowBatch(
            [values[i] for i in indices],
            None if keys is None else [keys[i] for i in indices],
            self.remap_origin(indices.__getitem__),
        )

    def partition_by(self, partition_ids: Indices) -> Iterator[tuple[int, RowBatch]]:
        order, spans = argsort_partition_ids(partition_ids)
        if order is None:
            yield from ((partition_id, self) for partition_id, _, _ in spans)
            return
        # numpy moves object pointers without entering the interpreter.
        values = np.fromiter(self.values, object, len(self))[order]
        keys = None if self.keys is None else np.fromiter(self.keys, object, len(self))[order]
        for partition_id, start, stop in spans:
            yield (
                partition_id,
                RowBatch(values[start:stop].tolist(), None if keys is None else keys[start:stop].tolist()),
            )

    @classmethod
    def concatenate(cls, batches: Sequence[RowBatch]) -> RowBatch:
        """Concatenate `batches`, discarding their source locations."""
        values: list[Any] = []
        keys: list[Any] = []
        if not all(batch.has_keys for batch in batches):
            for batch in batches:
                values += batch.to_records()
            return RowBatch(values)
        for batch in batches:
            values += batch.values
            keys += batch.get_keys()
        result = RowBatch(values, keys)
        if all(batch.pickled_bytes for batch in batches):
            result.pickled_bytes = sum(batch.pickled_bytes for batch in batches)
        return result

    def encode(self) -> bytes:
        columns = self.to_primitive_columns() if len(self) >= MIN_COLUMNAR_RECORDS else None
        return encode_columns(*columns) if columns else pickling.dumps((self.values, self.keys))

    def to_primitive_columns(self) -> tuple[Column, Column | None] | None:
        """Return the value column and the key column, or None unless both values and keys are primitive."""
        keys = None
        if self.keys is not None and (
            not may_be_primitive(self.values) or (keys := try_build_column(self.keys)) is None
        ):
            return None
        is_constant = self.has_constant_value and self.values
        values = try_build_constant_column(self.values[0], len(self)) if is_constant else try_build_column(self.values)
        return (values, keys) if values else None

    @classmethod
    def decode(cls, payload: bytes | memoryview) -> RowBatch:
        if payload[: len(COLUMNAR_MAGIC)] != COLUMNAR_MAGIC:
            batch = RowBatch(*pickling.loads(payload))
            batch.pickled_bytes = len(payload)
            return batch
        values, keys = decode_columns(payload)
        return RowBatch(values.to_list(), keys.to_list() if keys else None)

    def decode_like(self, payload: bytes | memoryview) -> RowBatch:
        """Decode `payload` and canonicalize its keys, because unpickling creates a distinct object for each NaN."""
        batch = RowBatch.decode(payload)
        batch.pickled_bytes = 0  # The payload of a spill omits the groups that are on disk.
        with suppress(BadKeyError):  # A sort key does not have to be a supported grouping key.
            batch.keys = batch.keys and canonicalize_keys(batch.keys)
        return batch

    def select_keys(self) -> RowBatch:
        return RowBatch([None] * len(self), self.get_keys())

    def get_python_keys(self) -> list[Any]:
        return canonicalize_keys(self.get_keys())

    def _get_kernel_keys(self) -> Column | None:
        """Return the keys as a column for the kernels, or None if they are too few, not primitive or not comparable."""
        keys = try_build_column(self.get_keys()) if len(self) >= kernels.MIN_KERNEL_RECORDS else None
        return keys if keys and kernels.is_bitwise_comparable(keys) else None

    def hash_keys(self) -> NDArray[np.uint64]:
        keys = self._get_kernel_keys()
        return (
            kernels.hash_keys(keys)
            if keys and kernels.should_use_kernels(keys)
            else compute_stable_hashes(self.get_keys())
        )

    def argsort(self, descending: bool = False) -> list[int]:
        order = self.get_sort_indices(descending)
        return order if isinstance(order, list) else order.tolist()

    def get_sort_indices(self, descending: bool = False) -> list[int] | Indices:
        if (keys := self._get_kernel_keys()) and (order := kernels.get_sort_indices(keys, descending)) is not None:
            return order
        return sorted(range(len(self)), key=make_sort_keys(self.get_keys()).__getitem__, reverse=descending)

    def sort_by_key(self, descending: bool) -> RowBatch:
        return self.take(self.get_sort_indices(descending))

    def searchsorted(self, bounds: RowBatch, *, inclusive: bool = False) -> Indices:
        """Implement `Batch.searchsorted`. The bounds are the keys of `bounds`, or its values if it has no keys.

        The persisted bounds of a sort have no keys.
        """
        bound_keys = bounds.values if bounds.keys is None else bounds.keys
        primitive_keys, primitive_bounds = self._get_kernel_keys(), try_build_column(bound_keys)
        are_comparable = (
            primitive_keys
            and primitive_bounds
            and primitive_keys.type_signature == primitive_bounds.type_signature
            and kernels.is_bitwise_comparable(primitive_bounds)
        )
        if (
            primitive_keys
            and primitive_bounds
            and are_comparable
            and (kernel_counts := kernels.searchsorted(primitive_keys, primitive_bounds, inclusive)) is not None
        ):
            return kernel_counts
        keys = self.get_keys()
        distinct_keys = _deduplicate_if_repetitive(keys)
        sort_keys = make_sort_keys(bound_keys + distinct_keys)
        search = bisect_right if inclusive else bisect_left
        counts = map(search, repeat(sort_keys[: len(bound_keys)]), sort_keys[len(bound_keys) :])
        if distinct_keys is not keys:
            counts = map(dict(zip(distinct_keys, counts, strict=True)).__getitem__, keys)
        return np.fromiter(counts, np.intp, len(keys))


def encode_columns(values: Column, keys: Column | None) -> bytes:
    header = _COLUMNAR_HEADER.pack(COLUMNAR_MAGIC, values.count, keys is not None)
    return b"".join([header, *values.encode(), *(keys.encode() if keys else ())])


def decode_columns(payload: bytes | memoryview) -> tuple[Column, Column | None]:
    _, count, has_keys = _COLUMNAR_HEADER.unpack_from(payload)
    values, end = decode_column(memoryview(payload), _COLUMNAR_HEADER.size, count)
    return values, decode_column(memoryview(payload), end, count)[0] if has_keys else None


def _deduplicate_if_repetitive(keys: list[Any]) -> list[Any]:
    """Return the distinct `keys` if a sample contains many duplicates, and otherwise the same list object."""
    sample = keys[:64]
    try:
        return list(dict.fromkeys(keys)) if len(set(sample)) <= len(sample) * 3 // 4 else keys
    except TypeError:  # A sort key does not have to be hashable.
        return keys
