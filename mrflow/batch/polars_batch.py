"""A batch backed by a Polars DataFrame."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mrflow.batch.base import ARROW_MAGIC, Indices, argsort_partition_ids
from mrflow.batch.fork_safety import mark_fork_unsafe
from mrflow.batch.keys import canonicalize_keys
from mrflow.batch.keys.polars_hashing import hash_rows, to_hashable_list

Schema = dict[str, pl.DataType]
_VIEW_BYTES = 16  # The size of a Polars string view, which `estimated_size` does not include.


def build_frame_from_columns(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """Build a DataFrame from `columns`. It uses a dict because, given a list, Polars renames a column named ""."""
    return pl.DataFrame({column.name: column for column in columns})


@dataclass(frozen=True)
class KeyColumn:
    """A grouping or sort key: a column name and its sort options."""

    column: str
    descending: bool = False
    nulls_last: bool = False


class PolarsBatch:
    __slots__ = ("frame", "keys")
    is_columnar = True

    def __init__(self, frame: pl.DataFrame, keys: tuple[KeyColumn, ...] = ()) -> None:
        self.frame, self.keys = frame, keys

    def with_keys(self, keys: tuple[KeyColumn, ...]) -> PolarsBatch:
        return PolarsBatch(self.frame, keys)

    def __len__(self) -> int:
        return self.frame.height

    def estimate_size(self) -> int:
        string_column_count = sum(dtype in (pl.String, pl.Binary) for dtype in self.frame.dtypes)
        return int(self.frame.estimated_size()) + len(self) * string_column_count * _VIEW_BYTES

    def slice(self, start: int, stop: int) -> PolarsBatch:
        return PolarsBatch(self.frame.slice(start, stop - start), self.keys)

    def take(self, indices: Sequence[int] | Indices) -> PolarsBatch:
        if isinstance(indices, range):  # `asarray` would iterate over it.
            indices = np.arange(indices.start, indices.stop, indices.step)
        return PolarsBatch(self.frame[pl.Series(np.asarray(indices, np.uint32))], self.keys)

    def partition_by(self, partition_ids: Indices) -> Iterator[tuple[int, PolarsBatch]]:
        order, spans = argsort_partition_ids(partition_ids)
        sorted_batch = self if order is None else PolarsBatch(self.frame.rechunk(), self.keys).take(order)
        return ((partition_id, sorted_batch.slice(start, stop)) for partition_id, start, stop in spans)

    @classmethod
    def concatenate(cls, batches: Sequence[PolarsBatch]) -> PolarsBatch:
        return cls(pl.concat([batch.frame for batch in batches], rechunk=False), batches[0].keys)

    def encode(self) -> bytes:
        buffer = io.BytesIO()
        buffer.write(ARROW_MAGIC)
        self.frame.rechunk().write_ipc_stream(buffer)
        return buffer.getvalue()

    @classmethod
    def decode(cls, payload: bytes | memoryview) -> PolarsBatch:
        mark_fork_unsafe()
        return cls(pl.read_ipc_stream(bytes(memoryview(payload)[len(ARROW_MAGIC) :])))

    def decode_like(self, payload: bytes | memoryview) -> PolarsBatch:
        return self.decode(payload).with_keys(self.keys)

    def to_records(self) -> list[Any]:
        return self.frame.to_dicts()

    def get_record(self, index: int) -> Any:
        return self.frame.row(index, named=True)

    def get_source_location(self, index: int) -> None:
        return None

    def drop_origin(self) -> PolarsBatch:
        return self

    def _get_key_columns(self) -> list[pl.Series]:
        return [self.frame[key.column] for key in self.keys]

    def select_keys(self) -> PolarsBatch:
        """Return only the key columns, named by index so that both inputs of a join have the same names."""
        frame = pl.DataFrame({str(index): column for index, column in enumerate(self._get_key_columns())})
        return PolarsBatch(frame, make_positional_keys(self.keys))

    def get_python_keys(self) -> list[Any]:
        columns = [to_hashable_list(column) for column in self._get_key_columns()]
        return canonicalize_keys(columns[0] if len(columns) == 1 else list(zip(*columns, strict=True)))

    def hash_keys(self) -> NDArray[np.uint64]:
        return hash_rows(self._get_key_columns())

    def sort_by_key(self) -> PolarsBatch:
        """Return the batch stably sorted by its keys."""
        frame = self.frame.sort(
            [pl.nth(self.frame.get_column_index(key.column)) for key in self.keys],
            descending=[key.descending for key in self.keys],
            nulls_last=[key.nulls_last for key in self.keys],
            maintain_order=True,
        )
        return PolarsBatch(frame, self.keys)

    def argsort(self) -> list[int]:
        return self.get_sort_indices().tolist()  # type: ignore[no-any-return]

    def get_sort_indices(self) -> Indices:
        keys = self.select_keys()
        indexed_keys = PolarsBatch(keys.frame.with_row_index("position"), keys.keys)
        return indexed_keys.sort_by_key().frame["position"].to_numpy().astype(np.intp)

    def searchsorted(self, bounds: PolarsBatch, *, inclusive: bool = False) -> Indices:
        """Binary search `bounds` by the first key column, and resolve ties in that column by sorting on all keys."""
        bounds = PolarsBatch(bounds.frame, bounds.keys or make_positional_keys(self.keys)).select_keys()
        keys, first_key = self.select_keys(), self.keys[0]
        column, bound_column = keys.frame["0"], bounds.frame["0"]
        if not (column.dtype.is_numeric() or column.dtype.is_temporal() or column.dtype == pl.String):
            return keys._searchsorted_by_sorting(bounds, inclusive)
        if len(self.keys) == 1:
            return _search_column(bound_column, column, first_key, inclusive)
        counts = _search_column(bound_column, column, first_key, inclusive=False)
        tied_indices = np.flatnonzero(counts != _search_column(bound_column, column, first_key, inclusive=True))
        if len(tied_indices):
            counts[tied_indices] = keys.take(tied_indices)._searchsorted_by_sorting(bounds, inclusive)
        return counts

    def _searchsorted_by_sorting(self, bounds: PolarsBatch, inclusive: bool) -> Indices:
        """Compute `searchsorted` by sorting the keys together with `bounds`.

        The sort is stable, so the concatenation order breaks ties: `bounds` come first if `inclusive`.
        """
        key_offset = len(bounds) if inclusive else 0
        order = PolarsBatch.concatenate([bounds, self] if inclusive else [self, bounds]).get_sort_indices()
        is_key = (order >= key_offset) & (order < key_offset + len(self))
        counts = np.empty(len(self), np.intp)
        counts[order[is_key] - key_offset] = np.cumsum(~is_key)[is_key]
        return counts


def _search_column(bound_column: pl.Series, column: pl.Series, key: KeyColumn, inclusive: bool) -> Indices:
    sorted_bounds, null_count = bound_column.drop_nulls().sort(), bound_column.null_count()
    insertion_indices = (
        sorted_bounds.search_sorted(column, "right" if inclusive != key.descending else "left")
        .to_numpy()
        .astype(np.intp)
    )
    counts = (len(sorted_bounds) - insertion_indices if key.descending else insertion_indices) + (
        0 if key.nulls_last else null_count
    )
    if column.has_nulls():
        counts[column.is_null().to_numpy()] = (len(sorted_bounds) if key.nulls_last else 0) + (
            null_count if inclusive else 0
        )
    return counts


def make_positional_keys(keys: Iterable[KeyColumn]) -> tuple[KeyColumn, ...]:
    """Return `keys` with their columns named by index, as in `PolarsBatch.select_keys`."""
    return tuple(KeyColumn(str(index), key.descending, key.nulls_last) for index, key in enumerate(keys))


def make_key_columns(columns: Iterable[str]) -> tuple[KeyColumn, ...]:
    return tuple(map(KeyColumn, columns))


def coalesce_batches(batches: Iterable[PolarsBatch], min_bytes: int) -> Iterator[PolarsBatch]:
    """Concatenate adjacent `batches` until they reach `min_bytes`, to amortize the per-call overhead of Polars."""
    buffered_batches: list[PolarsBatch] = []
    buffered_bytes = 0
    for batch in batches:
        buffered_batches.append(batch)
        buffered_bytes += batch.estimate_size()
        if buffered_bytes >= min_bytes:
            coalesced_batch, buffered_batches, buffered_bytes = PolarsBatch.concatenate(buffered_batches), [], 0
            yield coalesced_batch
    if buffered_batches:
        yield PolarsBatch.concatenate(buffered_batches)
