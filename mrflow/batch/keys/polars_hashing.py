"""The stable key hash of `mrflow.batch.keys`, vectorized over Polars columns."""

from __future__ import annotations

import datetime as dt
from typing import Any

import numpy as np
import polars as pl

from mrflow.batch.keys.hashing import Hashes, combine_hashes, compute_stable_hashes, hash_integers, mix_hashes
from mrflow.batch.keys.types import TypeTag

_EPOCH_ORDINAL = dt.date(1970, 1, 1).toordinal()


def hash_rows(columns: list[pl.Series]) -> Hashes:
    """Return one hash per row: of the value if `columns` has one column, and otherwise of the tuple of values."""
    if len(columns) == 1:
        return _hash_column(columns[0])
    return mix_hashes(combine_hashes(map(_hash_column, columns), len(columns[0])), TypeTag.TUPLE)


def _hash_column(column: pl.Series) -> Hashes:
    hashes = _hash_values(column)
    if column.has_nulls():
        hashes[column.is_null().to_numpy()] = compute_stable_hashes([None])[0]
    return hashes


def _hash_values(column: pl.Series) -> Hashes:
    """Return the hash of each value in `column`. The hashes of nulls are arbitrary, and the caller overwrites them."""
    dtype = column.dtype
    if dtype == pl.String or isinstance(dtype, pl.Categorical | pl.Enum):
        import polars_hash  # Lazy import, to save start-up time: only string keys need it.

        hashed = column.cast(pl.String).to_frame("key").select(polars_hash.col("key").nchash.xxh3_64().fill_null(0))
        return mix_hashes(hashed.to_series().to_numpy(), TypeTag.STR)
    if dtype == pl.Date:
        return mix_hashes((_to_int64_array(column) + _EPOCH_ORDINAL).view(np.uint64), TypeTag.DATE)
    if isinstance(dtype, pl.Datetime):
        return mix_hashes(_to_int64_array(column.dt.epoch("us")).view(np.uint64), TypeTag.DATETIME)
    if dtype == pl.Boolean or (dtype.is_integer() and _fits_in_int64(column)):
        return hash_integers(_to_int64_array(column))
    return compute_stable_hashes(to_hashable_list(column))


def _fits_in_int64(column: pl.Series) -> bool:
    minimum: Any = column.min()
    maximum: Any = column.max()
    return minimum is None or -(1 << 63) <= minimum <= maximum < 1 << 63


def _to_int64_array(column: pl.Series) -> Any:
    return column.cast(pl.Int64).fill_null(0).to_numpy()


def to_hashable_list(column: pl.Series) -> list[Any]:
    """Return the values of `column` as hashable Python keys. Lists and structs are converted to tuples."""
    values = column.to_list()
    return list(map(_to_tuple, values)) if column.dtype.is_nested() else values


def _to_tuple(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple(map(_to_tuple, value.values()))
    return tuple(map(_to_tuple, value)) if isinstance(value, list) else value
