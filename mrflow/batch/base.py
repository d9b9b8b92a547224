"""The `Batch` protocol. Records are processed in batches to avoid a framework call per record."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class SourceLocation:
    """The source of a record: a line of an input file, or a row of a Parquet file."""

    file: str
    line: int
    record: object


ARROW_MAGIC = b"arrow\0\0\0"  # An Arrow stream follows. A pickled batch has a different first byte.


class Batch(Protocol):
    """An immutable sequence of records in memory. The shuffle accesses records only through this protocol."""

    @property
    def is_columnar(self) -> bool:
        """Whether the overhead is high per call and low per record, so that large batches are the most efficient."""

    def __len__(self) -> int: ...

    def estimate_size(self) -> int:
        """Return the estimated memory usage in bytes. The estimate is deterministic across runs."""

    def slice(self, start: int, stop: int) -> Self: ...

    def take(self, indices: Sequence[int]) -> Self: ...

    def partition_by(self, partition_ids: Indices) -> Iterator[tuple[int, Self]]:
        """Yield (partition id, batch) for each nonempty partition, in ascending order of id.

        `partition_ids` has one id per record. The record order within a partition is preserved.
        """

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self: ...

    def encode(self) -> bytes: ...

    def decode_like(self, payload: bytes | memoryview) -> Self:
        """Decode `payload` into a batch with the same key definition as this one."""

    def to_records(self) -> list[Any]:
        """Return the records as Python objects."""

    def get_record(self, index: int) -> Any: ...

    def get_source_location(self, index: int) -> SourceLocation | None:
        """Return the source location of the record at `index`, or None if unknown. Used only to report errors."""

    def drop_origin(self) -> Self:
        """Return the same records without references to other objects, such as the batch they were derived from."""

    # The following methods require a keyed batch, and raise `BadKeyError` for an unsupported key type.

    def select_keys(self) -> Self: ...

    def get_python_keys(self) -> list[Any]:
        """Return the keys as Python objects, canonicalized for use as dict keys."""

    def hash_keys(self) -> NDArray[np.uint64]:
        """Return the stable hash of each key. Persisted shuffles depend on these values."""

    def argsort(self) -> list[int]:
        """Return the indices that stably sort the records by key."""

    def searchsorted(self, bounds: Self, *, inclusive: bool = False) -> Indices:
        """Return, for each key, the number of sorted `bounds` less than it (or equal to it too, if `inclusive`)."""


B = TypeVar("B", bound=Batch)


def concatenate_batches(batches: Sequence[B]) -> B:
    """Concatenate `batches`, which must not be empty, into one batch."""
    return batches[0] if len(batches) == 1 else max(batches, key=len).concatenate(batches)


def collect_records(batches: Iterable[Batch]) -> list[Any]:
    return [record for batch in batches for record in batch.to_records()]


def iter_slices(batch: B, max_bytes: int) -> Iterator[B]:
    """Split `batch` into slices of approximately `max_bytes` or less."""
    step = max(1, len(batch) * max_bytes // max(1, batch.estimate_size()))
    return (batch.slice(start, start + step) for start in range(0, len(batch), step))


def iter_counted_batches(batches: Iterable[B], add_count: Callable[[int], object]) -> Iterator[B]:
    """Yield `batches`, calling `add_count` with the length of each."""
    for batch in batches:
        add_count(len(batch))
        yield batch


def get_even_span(length: int, index: int, span_count: int) -> tuple[int, int]:
    """Return (start, stop) of span `index` when `range(length)` is split into `span_count` nearly equal spans."""
    return length * index // span_count, length * (index + 1) // span_count


def argsort_partition_ids(partition_ids: Indices) -> tuple[Indices | None, list[tuple[int, int, int]]]:
    """Return the indices that stably sort `partition_ids`, and (id, start, stop) for each nonempty partition.

    The indices are None if all records are in one partition.
    """
    counts = np.bincount(partition_ids)
    nonempty_ids = np.flatnonzero(counts)
    stops = np.cumsum(counts[nonempty_ids]).tolist()
    spans = list(zip(nonempty_ids.tolist(), [0, *stops], stops, strict=False))
    if len(spans) <= 1:
        return None, spans
    # numpy uses radix sort for 16-bit integers, which is several times faster.
    return np.argsort(
        partition_ids.astype(np.uint16) if len(counts) <= 1 << 16 else partition_ids, kind="stable"
    ), spans
